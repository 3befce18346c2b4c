// Package uverbstest simulates RDMA adapters inside this process, for testing
// programs that use packages uverbs, cm and rdmanet. It needs no hardware, privileges
// or locked memory, and nothing from the operating system.
//
//	fabric := uverbstest.NewFabric(uverbstest.Config{})
//	defer fabric.Close()
//	adapter := fabric.NewAdapter()
//	dev, err := uverbs.Open(adapter.Name())
//	listener, err := rdmanet.Listen(adapter.Addr().String() + ":7471")
//
// The device is driven by the mlx5 or the efa provider, which this package imports, and
// a model of the adapter runs its requests. They run after the post has returned, on
// another goroutine, so the race detector can report a program that touches posted
// memory before the completion. It does not see what a peer's writes, reads and
// atomics do at their target, which the owner may be using at the time. An idle
// fabric uses no CPU.
//
// A fabric works in a [testing/synctest] bubble, where retries take fake time, if it
// and all that uses it are made, used and closed there.
//
// An adapter is reached only by its name or its address: [uverbs.Devices] and package
// netlink do not list it, and neither uverbs.Open("") nor a wildcard listener uses it.
// Its timing says nothing about hardware.
package uverbstest

import (
	"fmt"
	"net/netip"
	"sync"

	"github.com/goverbs/goverbs/internal/sim/simkernel"
	_ "github.com/goverbs/goverbs/provider/efa"  // drives the adapters
	_ "github.com/goverbs/goverbs/provider/mlx5" // likewise
)

// Config describes a fabric.
type Config struct {
	_ [0]func()

	// InfiniBand gives each port a LID, one GID and four P_Keys. The default is RoCE,
	// with GIDs of both versions for a link-local, an IPv4 and an IPv6 address, which are
	// alike in every fabric, and for [Adapter.Addr].
	InfiniBand bool

	// EFA makes the adapters Amazon's Elastic Fabric Adapters in place of ConnectX, with
	// one GID each. They have UD, and SRD, whose requests arrive and complete out of
	// order. They have no connections, so packages cm and rdmanet refuse their addresses.
	// Like real ones they open only on amd64, arm64, ppc64le and riscv64; elsewhere
	// [uverbs.Open] fails with [errors.ErrUnsupported].
	EFA bool
}

// Fabric is a network on which every adapter reaches every other, and nothing
// else. It is safe for concurrent use.
type Fabric struct{ sim *simkernel.Fabric }

// NewFabric returns a fabric that has no adapters yet. It panics if config asks for
// both InfiniBand and EFA.
func NewFabric(config Config) *Fabric {
	link := simkernel.RoCE
	switch {
	case config.InfiniBand && config.EFA:
		panic("uverbstest: Config has both InfiniBand and EFA; make a fabric for each")
	case config.InfiniBand:
		link = simkernel.InfiniBand
	case config.EFA:
		link = simkernel.EFA
	}
	return &Fabric{simkernel.NewFabric(link)}
}

// NewAdapter adds an adapter with one active port. It panics at a fabric's
// 49,152nd, for which there is no address.
func (f *Fabric) NewAdapter() *Adapter { return &Adapter{f.sim.NewAdapter()} }

// String returns the kind of network.
func (f *Fabric) String() string { return f.sim.String() }

// Close calls [Adapter.Remove] on every adapter.
func (f *Fabric) Close() { f.sim.Close() }

// Adapter is a simulated adapter, which may be opened any number of times. It is
// safe for concurrent use.
//
// Its methods inject faults. Each takes effect before it returns, and after the
// requests posted so far have run as far as they can.
type Adapter struct{ sim *simkernel.Adapter }

// Name returns the name for [uverbs.Open], which is unique in this process.
func (a *Adapter) Name() string { return a.sim.Name() }

// Addr returns the address at which packages cm and rdmanet listen and dial. It is an
// IPv4 address from a reserved range, on none of the networks that this machine had when
// the fabric was made, and never another adapter's in this process.
//
// Each adapter has its own ports. A dial leaves from the fabric's oldest other adapter,
// or from this one if there is none, unless cm.Options.Source has another's address.
func (a *Adapter) Addr() netip.Addr { return a.sim.Addr() }

// String returns the name and the address.
func (a *Adapter) String() string { return fmt.Sprintf("%s at %v", a.Name(), a.Addr()) }

// SetLink takes the port's link down or brings it up, with the event that says so.
// A port that is down passes nothing, even between its own QPs. An RC request
// survives if the link is back before its retries run out.
//
// Linux reports an EFA's port as active whatever happens, so there this only cuts the
// adapter off, as [Adapter.SetReachable] does.
func (a *Adapter) SetLink(up bool) { a.sim.SetLink(up) }

// SetReachable cuts the adapter off from all others, or joins it to them again.
// Its port stays active and nobody is told: to its peers, it is gone as if its host
// had crashed. Connections within the adapter go on working.
//
// On RoCE, while either of two adapters is cut off or has no link, the first path
// between them cannot be made: connecting a QP or creating an AH fails with ETIMEDOUT.
// An SRD request ends at once, with [uverbs.StatusResponseTimeout].
func (a *Adapter) SetReachable(reachable bool) { a.sim.SetIsolated(!reachable) }

// HoldCompletions delays the adapter's completions until release is called, and
// any other holds are released. Requests still run, and peers see their effects.
//
// Resetting or closing a QP lets through its completions and those ahead of them
// in its CQs, and so does the failure of a QP that has an SRQ.
func (a *Adapter) HoldCompletions() (release func()) {
	a.sim.Alter(simkernel.Hardware.Hold)
	return sync.OnceFunc(func() { a.sim.Alter(simkernel.Hardware.Release) })
}

// SetRefusing has the adapter refuse all requests for connections and all datagram
// lookups, as a listener's program would, or stops that. It needs no listener, and any
// that it has see none of them.
func (a *Adapter) SetRefusing(refusing bool) { a.sim.SetRefusing(refusing) }

// HoldHandshakes delays the connection manager's messages to the adapter until release
// is called, and any other holds are released. Dials to it stall before the listener
// knows of them, and dials from it once the listener has accepted. Its connections go on
// working, but are not told of a peer's disconnection.
func (a *Adapter) HoldHandshakes() (release func()) {
	a.sim.HoldMessages()
	return sync.OnceFunc(a.sim.ReleaseMessages)
}

// SetReordering has each RDMA write or read of this adapter's memory move its second
// half a millisecond before its first, or stops that. It exposes a program that takes
// a write's last bytes as the sign that all are there, or a read for a snapshot.
// Aligned words stay whole, requests keep what order they had, and a completion still
// follows all its bytes.
func (a *Adapter) SetReordering(on bool) {
	a.sim.Alter(func(h simkernel.Hardware) { h.SetReordering(on) })
}

// Remove unplugs the adapter for good, and its name no longer opens. Devices that
// are open on it get [uverbs.EventDeviceFatal] and fail with
// [uverbs.ErrDeviceRemoved]; they must still be closed. Its listeners and connections
// end with that error, and their peers are not told. The other faults do nothing afterwards.
func (a *Adapter) Remove() { a.sim.Remove() }
