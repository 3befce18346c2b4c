//go:build linux

package guest

import (
	"errors"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/pci"
)

func TestDriverFailsTheRun(t *testing.T) {
	testenv.Host(t)
	errRunning := errors.New("fault while running")
	var attached []string
	var closed bool
	driver := &Driver{Prefix: "faulty", Attach: func(bus *pci.Bus, profiles ...string) error {
		attached = append(attached, profiles...)
		return bus.Plug("faulty model", pci.Config{Vectors: 1}, func(_ *pci.Function, fail func(error)) pci.Device {
			// QEMU resets every function as it starts.
			return pci.Device{Reset: func() { fail(errRunning) }, Close: func() { closed = true }}
		})
	}}
	saved := connectxDevices
	defer func() { connectxDevices = saved }()
	connectxDevices = []Device{{Name: "faulty", Driver: driver, Link: control.NoInterface}}

	_, err := Boot(t.Context(), Config{Devices: []string{"faulty", "rxe", "faulty"}})
	if !errors.Is(err, errRunning) || !closed {
		t.Errorf("got %v, want the fault; the device was closed: %t", err, closed)
	}
	if want := []string{"faulty", "faulty"}; !slices.Equal(attached, want) {
		t.Errorf("attached %q, want %q", attached, want)
	}
}
