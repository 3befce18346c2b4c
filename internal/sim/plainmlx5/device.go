// Package plainmlx5 is an mlx5 device in plain memory, for benchmarks and for
// tests on a machine without RDMA. It plays the kernel inside this process, so
// that packages uverbs and mlx5 run unchanged; the caller plays the adapter, by
// taking requests from a [QP] and completing them.
//
// Nothing happens by itself: no data moves, doorbells reach nobody, and commands
// are not validated. There are no windows, and XRC and DC only send. Package
// connectx is the faithful model.
package plainmlx5

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/plainkernel"
)

// Device has one active InfiniBand port. It is safe for concurrent use.
type Device struct {
	name   string
	remove func()

	mu      sync.Mutex
	numbers plainkernel.Numbers
	cqs     map[uint32]*CQ
	srqs    map[uint32]*SRQ
	qps     map[uint32]*QP
}

var devices atomic.Uint32

// New makes a device that uverbs.Open finds by its name, until it is closed.
func New() *Device {
	d := &Device{name: fmt.Sprint("plainmlx5_", devices.Add(1)), cqs: map[uint32]*CQ{}, srqs: map[uint32]*SRQ{}, qps: map[uint32]*QP{}}
	d.remove = driver.AddVirtual(d.name, driver.Virtual{
		Driver: abi.RDMA_DRIVER_MLX5, ABI: abi.MLX5_IB_UVERBS_ABI_VERSION, Ports: 1, Open: d.open,
	})
	return d
}

// Name returns the name by which the device opens.
func (d *Device) Name() string { return d.name }

// Close withdraws the name. Whoever has the device open may go on using it.
func (d *Device) Close() { d.remove() }

// QP returns the adapter's side of the queue pair with that number, or nil. It
// must not be used once the queue pair is closed.
func (d *Device) QP(number uint32) *QP {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.qps[number]
}

// Forget frees what the device knows of its queue pairs, so that the heap
// holds only the library's share. Closing them is all that works afterwards.
func (d *Device) Forget() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.qps = map[uint32]*QP{}
}

// node is one opening of the device.
type node struct {
	*plainkernel.Node
	*Device
}

func (d *Device) open() (kernel.Node, error) {
	common, err := plainkernel.Open(&d.numbers)
	return &node{common, d}, err
}

func (n *node) Close() error { return n.Node.Close() }
