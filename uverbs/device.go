package uverbs

import (
	"errors"
	"io"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
)

// OpenOptions adjust how a device is driven.
type OpenOptions struct {
	_ [0]func()
	// Conservative gives up speed for the most cautious way to drive an adapter:
	// on mlx5, no BlueFlame, and every memory barrier that rdma-core has. Setting
	// GOVERBS_CONSERVATIVE=1 in the environment selects it too.
	Conservative bool
}

func (o OpenOptions) withEnvironment() (OpenOptions, error) {
	const variable = "GOVERBS_CONSERVATIVE"
	if text := os.Getenv(variable); text != "" {
		on, err := strconv.ParseBool(text)
		if err != nil {
			return o, invalid.Errorf("%s is %q; set it to 1 or 0", variable, text)
		}
		o.Conservative = o.Conservative || on
	}
	return o, nil
}

// Device is an open RDMA device. It is safe for concurrent use.
type Device struct {
	info     DeviceInfo
	kernel   *kernel.Context
	provider driver.Device
	caps     driver.Capabilities
	attr     DeviceAttr
	// reported has the features that the kernel reports, whatever the provider makes of them.
	reported Features
	paging   map[QPType]paging
	// ports is as at Open, and serves for what never changes.
	ports []Port

	node      string
	home      home
	localGIDs localGIDs

	qps     indexTable[lanes]
	srqs    indexTable[SRQ]
	removed atomic.Bool
	events  eventQueue
	ledger  ledger

	waiterPool waiterPool

	// channels has a completion channel for each vector in use.
	channelsMu sync.Mutex
	channels   map[int]*kernel.Channel
	asyncFile  io.ReadCloser

	background sync.WaitGroup
	closed     chan struct{}
	closeOnce  sync.Once
}

// openDevices keeps every open Device, and so all that was made from it,
// reachable: hardware may use memory that the program has forgotten.
var openDevices sync.Map

func open(f found, options OpenOptions) (*Device, error) {
	d := &Device{info: f.DeviceInfo, node: f.node, channels: map[int]*kernel.Channel{}, closed: make(chan struct{})}
	d.ledger.init()
	d.events.init()
	if err := d.start(f, options); err != nil {
		err = d.fail("open", err)
		_ = d.Close()
		return nil, err
	}
	openDevices.Store(d, nil)
	d.background.Go(func() {
		// Closing the file tells the other end that a removal has been noticed.
		defer d.asyncFile.Close()
		readEvents(d, d.asyncFile, d.asyncEvent)
	})
	d.background.Go(d.doChores)
	return d, nil
}

func (d *Device) start(f found, options OpenOptions) error {
	provider, err := f.provider()
	if err != nil {
		return err
	}
	node, err := f.open()
	if err != nil {
		return err
	}
	d.kernel = kernel.NewContext(node, ioctl.Driver(f.Driver))
	var vectors uint32
	config := driver.Config{Context: d.kernel, ABI: f.abi, Conservative: options.Conservative}
	d.provider, err = provider(config, func(data kernel.DriverData) (_ driver.Reply, err error) {
		vectors, err = d.kernel.Start(data)
		return driver.Reply{}, err
	})
	if err != nil {
		return err
	}
	if d.asyncFile, err = d.kernel.OpenAsyncEvents(); err != nil {
		return err
	}
	var reported abi.ExQueryDeviceResp
	d.caps, err = d.provider.Query(func(data kernel.DriverData) (_ driver.Reply, err error) {
		reported, err = d.kernel.QueryDevice(data)
		d.reported = features(&reported)
		return driver.Reply{Features: driver.Features(d.reported)}, err
	})
	if err != nil {
		return err
	}
	d.attr = newDeviceAttr(&reported, d.caps, vectors)
	d.ports = make([]Port, d.info.Ports)
	for i := range d.ports {
		if d.ports[i], err = d.queryPort(i + 1); err != nil {
			return err
		}
	}
	d.paging = newPaging(&reported)
	if d.ports[0].LinkLayer != Ethernet {
		d.attr.Features &^= FeatureRawPacket | FeatureChecksum
		d.reported &^= FeatureChecksum
	}
	return nil
}

// Info identifies the device.
func (d *Device) Info() DeviceInfo { return d.info }

// Name returns the device's name as it was at Open.
func (d *Device) Name() string { return d.info.Name }

// Close closes the device and everything made from it, and wakes their waiters.
// If it has SingleOwner queues, their owners must have stopped using them.
func (d *Device) Close() (err error) {
	d.closeOnce.Do(func() { err = d.close() })
	return err
}

func (d *Device) close() error {
	leftovers, failure := d.closeResources()
	close(d.closed)
	for _, channel := range d.channels {
		_ = channel.Close()
	}
	if d.asyncFile != nil {
		_ = d.asyncFile.Close()
	}
	d.background.Wait()
	for _, r := range leftovers {
		if mr, ok := r.object.(*MR); ok {
			// What the kernel refused to destroy has its memory until the context is closed.
			defer r.announceRelease()
			defer mr.free()
		} else {
			r.object.free()
		}
	}
	if d.provider != nil {
		d.provider.Close()
	}
	if d.kernel != nil {
		if err := d.kernel.Close(); err != nil {
			failure = firstError(failure, &Error{Op: "close", Device: d.info.Name, Err: err})
		}
	}
	// The same goes for the rings of queues.
	runtime.KeepAlive(leftovers)
	openDevices.Delete(d)
	return failure
}

// isRemoval reports whether err comes from the device being gone. Firmware can
// cause EIO too, but not in a query that the kernel answers from its own cache.
func (d *Device) isRemoval(err error) bool {
	if !errors.Is(err, syscall.EIO) || d.kernel == nil {
		return false
	}
	if _, err := d.kernel.QueryGIDs(1); !errors.Is(err, syscall.EIO) {
		return false
	}
	d.markRemoved()
	return true
}

// markRemoved fails every queue and wakes its waiters. It unmaps nothing, since
// a single owner may be in the middle of a post.
func (d *Device) markRemoved() {
	known := d.removed.Swap(true)
	if known {
		return
	}
	for _, r := range d.ledger.snapshot(&d.ledger.all) {
		r.markRemoved()
	}
	d.events.push(Event{Type: EventDeviceFatal}, nil)
}

func (r *resource) markRemoved() {
	switch object := r.object.(type) {
	case *CQ:
		object.attention.Or(cqRemoved)
		object.waiters.wake()
	case *QP:
		object.send.gate.Or(gateRemoved)
		object.recv.gate.Or(gateRemoved)
		object.lastReceive.wake()
		object.failure.announce()
	case *SRQ:
		object.queue.gate.Or(gateRemoved)
	}
}
