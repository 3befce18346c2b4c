package conformance

import (
	"fmt"
	"os"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// simulated is the adapter behind the device, or nil if a kernel is.
var simulated *uverbstest.Adapter

// TestMain runs the suite on the device that is named. With none, outside a guest,
// it runs it on a simulated device of each kind.
func TestMain(m *testing.M) {
	if name := os.Getenv(testenv.DeviceVar); name != "" || os.Getenv(testenv.GuestVar) != "" {
		fmt.Printf("conformance: on the kernel's device %q\n", name)
		os.Exit(m.Run())
	}
	os.Exit(max(simulate(m, "RoCE", uverbstest.Config{}), simulate(m, "InfiniBand", uverbstest.Config{InfiniBand: true})))
}

func simulate(m *testing.M, kind string, config uverbstest.Config) (status int) {
	fabric := uverbstest.NewFabric(config)
	defer fabric.Close()
	simulated = fabric.NewAdapter()
	name := simulated.Name()
	fmt.Printf("conformance: on the simulated %s device %q; %s names a real one\n", kind, name, testenv.DeviceVar)
	if err := os.Setenv(testenv.DeviceVar, name); err != nil {
		fmt.Println(err)
		return 1
	}
	return m.Run()
}

// needsKernel skips a test on a simulated device.
func needsKernel(t *testing.T, why string) {
	t.Helper()
	if simulated != nil {
		need.Device.Skip(t, why)
	}
}

// needsKnownDevice skips a test unless the device is simulated or in a guest.
func needsKnownDevice(t *testing.T) {
	t.Helper()
	if simulated == nil {
		testenv.Guest(t)
	}
}
