// Package simkernel plays Linux's ib_uverbs, mlx5_ib and rdma_cm inside this process,
// on top of the ConnectX model's engine. It needs nothing from the operating system.
//
// It answers the commands that package uverbs sends, and leaves to that package
// the checks that it makes beforehand. The authority for what a command does is
// drivers/infiniband/hw/mlx5. The connection manager stands behind [cmid.ID], and its
// messages do not pass through the engine.
package simkernel

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

// Fabric joins adapters. It is safe for concurrent use, and so are they.
type Fabric struct {
	infiniBand bool
	engine     engine.Fabric
	bus        bus
	// avoided are the machine's own networks.
	avoided []netip.Prefix

	// mu is held while a command runs or doorbells are delivered. It guards the
	// rest of the fabric, and its adapters and their nodes.
	mu       sync.Mutex
	adapters []*Adapter
	// byAddr also has those that were removed.
	byAddr map[netip.Addr]*Adapter
}

// NewFabric returns an empty network: InfiniBand, or else RoCE.
func NewFabric(infiniBand bool) *Fabric {
	f := &Fabric{infiniBand: infiniBand, avoided: machineNetworks(), byAddr: map[netip.Addr]*Adapter{}}
	f.bus.start = f.serveBus
	return f
}

func (f *Fabric) String() string {
	if f.infiniBand {
		return "simulated InfiniBand fabric"
	}
	return "simulated RoCE fabric"
}

// lock also delivers the doorbells rung so far, which nothing may overtake.
func (f *Fabric) lock() {
	f.mu.Lock()
	f.bus.deliver()
}

// Close removes every adapter.
func (f *Fabric) Close() {
	f.lock()
	adapters := slices.Clone(f.adapters)
	for _, a := range adapters {
		a.unplug()
	}
	for addr := range f.byAddr {
		cmid.Claim(addr, closedFabric)
	}
	f.mu.Unlock()
	for _, a := range adapters {
		a.Remove()
	}
}

// Adapter is a device with one port.
type Adapter struct {
	name     string
	index    uint32
	addr     netip.Addr
	host     host
	fabric   *Fabric
	engine   *engine.Device
	port     engine.Port
	guid     [8]byte
	routes   routes
	unname   func()
	removed  bool
	isolated bool
	// neighbours has the MAC addresses that the adapter's host has learnt.
	neighbours map[[16]byte][6]byte
	// lastHandle numbers the objects of all nodes, so a PD's handle is also its number.
	lastHandle kernel.Handle
	domains    []*domain
	// These are made when they are first needed.
	flowTable, emptyDomain uint32
	nodes                  map[*node]struct{}
}

var names atomic.Uint64

// NewAdapter adds an adapter that uverbs.Open finds by its name. It panics if the
// fabric has run out of addresses.
func (f *Fabric) NewAdapter() *Adapter {
	f.lock()
	defer f.mu.Unlock()
	if len(f.byAddr) == maxAdapters {
		panic(fmt.Sprintf("uverbstest: a fabric has addresses for only %d adapters", maxAdapters))
	}
	addr, ok := addresses.take(f.avoided)
	if !ok {
		panic(fmt.Sprintf("uverbstest: every address in %v has been used, or is on a network of this machine", reserved))
	}
	a := &Adapter{
		name: fmt.Sprint("uverbstest", names.Add(1)-1), addr: addr, fabric: f,
		host: newHost(), neighbours: map[[16]byte][6]byte{}, nodes: map[*node]struct{}{},
	}
	f.byAddr[addr] = a
	a.guid, a.port = newPort(uint16(len(f.byAddr)), addr, f.infiniBand)
	a.learn(a)
	a.engine = f.engine.Attach(engine.Config{
		Memory: processMemory{}, Ports: []engine.Port{a.port}, FirstUAR: 1, UARs: maxUARs,
		AnnouncesReceives: true, Event: a.routes.raise,
		Fault: func(err error) { panic(fmt.Sprintf("uverbstest: %s was driven wrongly: %v", a.name, err)) },
	})
	a.unname = driver.AddVirtual(a.name, driver.Virtual{
		Driver: abi.RDMA_DRIVER_MLX5, ABI: abi.MLX5_IB_UVERBS_ABI_VERSION, Ports: 1, Open: a.open, Provider: openTapped,
	})
	virtual, _ := driver.LookupVirtual(a.name)
	a.index = virtual.Index
	cmid.Claim(addr, f.NewID)
	f.adapters = append(f.adapters, a)
	return a
}

// Name returns the name by which the adapter opens.
func (a *Adapter) Name() string { return a.name }

// Addr returns the address by which the connection manager knows the adapter.
func (a *Adapter) Addr() netip.Addr { return a.addr }

// Alter lends out the engine, once it has seen all that was posted so far. It does
// nothing if the adapter has been removed.
func (a *Adapter) Alter(change func(*engine.Device)) {
	a.fabric.lock()
	defer a.fabric.mu.Unlock()
	if !a.removed {
		change(a.engine)
	}
}

// SetLink takes the port's link down or brings it up.
func (a *Adapter) SetLink(up bool) {
	a.Alter(func(d *engine.Device) {
		_ = d.SetLink(Port, up) // It fails only for a port that does not exist.
	})
}

// SetIsolated cuts the adapter off from all others, or joins it to them again.
func (a *Adapter) SetIsolated(isolated bool) {
	a.Alter(func(d *engine.Device) {
		a.isolated = isolated
		d.SetIsolated(isolated)
	})
}

// Remove unplugs the adapter, and returns once the devices that are open on it
// know. It touches no memory afterwards.
func (a *Adapter) Remove() {
	f := a.fabric
	f.lock()
	a.unplug()
	f.mu.Unlock()
	a.routes.hangUp()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.adapters = slices.DeleteFunc(f.adapters, func(other *Adapter) bool { return other == a })
}

func (a *Adapter) unplug() {
	if !a.removed {
		a.removed = true
		a.unname()
		a.engine.Close()
		for i := range a.host.ids {
			i.remove()
		}
	}
}
