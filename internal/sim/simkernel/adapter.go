// Package simkernel plays Linux's ib_uverbs, mlx5_ib, efa and rdma_cm inside this process,
// on top of the device models' engines. It needs nothing from the operating system.
//
// It answers the commands that package uverbs sends, and leaves to that package
// the checks that it makes beforehand. The authority for what a command does is
// drivers/infiniband/hw/mlx5, or hw/efa in the files named so. The connection manager stands
// behind [cmid.ID], and its messages do not pass through the engine.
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
	efa "github.com/goverbs/goverbs/internal/sim/efa/engine"
)

// A Link is a kind of network.
type Link string

// The kinds. The adapters of the first two are ConnectX.
const (
	RoCE       Link = "RoCE"
	InfiniBand Link = "InfiniBand"
	EFA        Link = "EFA"
)

// Fabric joins adapters. It is safe for concurrent use, and so are they.
type Fabric struct {
	link   Link
	engine engine.Fabric
	efa    efa.Fabric
	bus    bus
	// avoided are the machine's own networks.
	avoided []netip.Prefix

	// mu is held while a command runs or doorbells are delivered. It guards the
	// rest of the fabric, and its adapters and their nodes.
	mu       sync.Mutex
	adapters []*Adapter
	// byAddr also has those that were removed.
	byAddr map[netip.Addr]*Adapter
}

// NewFabric returns an empty network.
func NewFabric(link Link) *Fabric {
	f := &Fabric{link: link, avoided: machineNetworks(), byAddr: map[netip.Addr]*Adapter{}}
	f.bus.start = f.serveBus
	return f
}

func (f *Fabric) String() string { return fmt.Sprintf("simulated %s fabric", f.link) }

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

// Hardware is what every model's engine can be made to do.
type Hardware interface {
	Hold()
	Release()
	SetIsolated(isolated bool)
	SetReordering(on bool)
	Close()
}

// Adapter is a device with one port.
type Adapter struct {
	name   string
	index  uint32
	addr   netip.Addr
	host   host
	fabric *Fabric
	// hardware is engine or efa, of which the other is nil.
	hardware Hardware
	engine   *engine.Device
	efa      *efaDevice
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
	attach := a.attachConnectX
	if f.link == EFA {
		attach = a.attachEFA
	}
	virtual, manager := attach(uint16(len(f.byAddr)))
	a.unname = driver.AddVirtual(a.name, virtual)
	virtual, _ = driver.LookupVirtual(a.name)
	a.index = virtual.Index
	cmid.Claim(addr, manager)
	f.adapters = append(f.adapters, a)
	return a
}

// attachConnectX gives the fabric's n-th adapter its engine.
func (a *Adapter) attachConnectX(n uint16) (driver.Virtual, cmid.Manager) {
	a.guid, a.port = newPort(n, a.addr, a.fabric.link)
	a.learn(a)
	a.engine = a.fabric.engine.Attach(engine.Config{
		Memory: processMemory{}, Ports: []engine.Port{a.port}, FirstUAR: 1, UARs: maxUARs,
		AnnouncesReceives: true, Event: a.routes.raise, Fault: a.fault,
	})
	a.hardware = a.engine
	return driver.Virtual{
		Driver: abi.RDMA_DRIVER_MLX5, ABI: abi.MLX5_IB_UVERBS_ABI_VERSION, Ports: 1, Provider: tapped(abi.RDMA_DRIVER_MLX5),
		Open: func() (kernel.Node, error) { return a.newNode(), nil },
	}, a.fabric.NewID
}

func (a *Adapter) fault(err error) {
	panic(fmt.Sprintf("uverbstest: %s was driven wrongly: %v", a.name, err))
}

// Name returns the name by which the adapter opens.
func (a *Adapter) Name() string { return a.name }

// Addr returns the address by which the connection manager knows the adapter.
func (a *Adapter) Addr() netip.Addr { return a.addr }

// unlessRemoved calls f once the engine has seen all that was posted so far.
func (a *Adapter) unlessRemoved(f func()) {
	a.fabric.lock()
	defer a.fabric.mu.Unlock()
	if !a.removed {
		f()
	}
}

// Alter lends out the engine, once all that was posted so far has run as far as it
// can. It does nothing if the adapter has been removed.
func (a *Adapter) Alter(change func(Hardware)) {
	a.unlessRemoved(func() {
		a.fabric.efa.Hurry()
		change(a.hardware)
	})
}

// SetLink takes the port's link down or brings it up.
func (a *Adapter) SetLink(up bool) {
	a.Alter(func(Hardware) {
		if a.efa != nil {
			a.efa.setLink(up)
		} else {
			_ = a.engine.SetLink(Port, up) // It fails only for a port that does not exist.
		}
	})
}

// SetIsolated cuts the adapter off from all others, or joins it to them again.
func (a *Adapter) SetIsolated(isolated bool) {
	a.Alter(func(h Hardware) {
		a.isolated = isolated
		h.SetIsolated(isolated)
	})
}

// Remove unplugs the adapter, and returns once the devices that are open on it
// know. It touches no memory afterwards.
func (a *Adapter) Remove() {
	f := a.fabric
	f.lock()
	if !a.removed {
		f.efa.Hurry()
	}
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
		a.hardware.Close()
		for i := range a.host.ids {
			i.remove()
		}
	}
}
