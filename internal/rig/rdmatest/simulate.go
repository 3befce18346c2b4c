package rdmatest

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/simkernel"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/mmio"
)

// A Link is a kind of simulated network.
type Link = simkernel.Link

// The kinds.
const (
	RoCE       = simkernel.RoCE
	InfiniBand = simkernel.InfiniBand
	EFA        = simkernel.EFA
)

var simulated *simkernel.Adapter

// Main runs a suite on the device that is named. With none, outside a guest, it runs
// it on a simulated device of each kind, which package testenv then gives out. EFA
// has no address, as in a guest, and is left out where its provider refuses to run.
func Main(m *testing.M, links ...Link) {
	links = slices.DeleteFunc(links, func(link Link) bool { return link == EFA && !mmio.Supported() })
	if len(links) == 0 || os.Getenv(testenv.DeviceVar) != "" || os.Getenv(testenv.GuestVar) != "" {
		os.Exit(m.Run())
	}
	status := 0
	for _, link := range links {
		status = max(status, simulate(m, link))
	}
	os.Exit(status)
}

func simulate(m *testing.M, link Link) (status int) {
	fabric := simkernel.NewFabric(link)
	defer fabric.Close()
	simulated = fabric.NewAdapter()
	fmt.Printf("on the simulated %s device %q; %s names a real one\n", link, simulated.Name(), testenv.DeviceVar)
	addr := simulated.Addr().String()
	if link == EFA {
		addr = ""
	}
	err := errors.Join(os.Setenv(testenv.DeviceVar, simulated.Name()), os.Setenv(testenv.AddrVar, addr))
	if err != nil {
		fmt.Println(err)
		return 1
	}
	return m.Run()
}

// Simulated returns the adapter that [Main] has made, or nil if the device is a kernel's.
func Simulated() *simkernel.Adapter { return simulated }

// NeedsKernel skips the test on a simulated device.
func NeedsKernel(t testing.TB, why string) {
	t.Helper()
	if simulated != nil {
		need.Device.Skip(t, why)
	}
}

// NewID creates an ID of the device's connection manager, which is closed with the test.
func NewID(t testing.TB, space cmid.PortSpace) cmid.ID {
	t.Helper()
	manager, claimed := cmid.Claimant(testenv.Addr(t))
	if !claimed {
		manager = ucma.New
	}
	id := Must(manager(space))(t)
	t.Cleanup(func() { Check(t, id.Close()) })
	return id
}
