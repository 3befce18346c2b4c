//go:build linux

package guest

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

func TestDriverFailsTheRun(t *testing.T) {
	testenv.Host(t)
	errRunning, errExit := errors.New("fault while running"), errors.New("fault at exit")
	var attached []string
	driver := &Driver{Prefix: "faulty", Attach: func(m *Machine, adapters []control.Adapter) error {
		for _, a := range adapters {
			attached = append(attached, a.Name)
		}
		conn, fd, err := m.Socket()
		if err != nil {
			return err
		}
		// QEMU's monitor greets whoever holds its socket.
		m.AddArgs("-chardev", fmt.Sprint("socket,id=monitor,fd=", fd), "-mon", "monitor")
		go func() {
			if _, err := io.ReadFull(conn, make([]byte, 1)); err == nil {
				m.Fail(errRunning)
			}
		}()
		m.OnExit(func() error { return errExit })
		return nil
	}}
	saved := connectxDevices
	defer func() { connectxDevices = saved }()
	connectxDevices = []Device{{Name: "faulty", Driver: driver, Link: control.InfiniBand}}

	_, err := Boot(t.Context(), Config{Devices: []string{"faulty", "rxe", "faulty"}})
	if !errors.Is(err, errRunning) || !errors.Is(err, errExit) {
		t.Errorf("got %v, want both faults", err)
	}
	if want := []string{"faulty0", "faulty1"}; !slices.Equal(attached, want) {
		t.Errorf("attached %q, want %q", attached, want)
	}
}
