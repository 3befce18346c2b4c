// Package engine is the part of a ConnectX that moves data: it runs the work
// requests that a driver puts in queue pairs and writes their completions.
//
// It knows nothing of PCI or of firmware commands. Its owner creates objects
// through typed calls, forwards writes to user access regions (UARs), and lends
// it memory through [Memory]. Work runs inside the call that makes it possible;
// only retries run later, from timers. Everything is safe for concurrent use.
package engine

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

// Why a control call was refused.
var (
	ErrParameter = errors.New("bad parameter")
	ErrNoObject  = errors.New("no such object")
	ErrInUse     = errors.New("object is in use")
	ErrLimit     = errors.New("no more objects of this kind")
	ErrState     = errors.New("wrong QP state")
	ErrTooSmall  = errors.New("too small for the outstanding completions")
)

// Limits of a device.
const (
	LogMaxObjects   = 16 // QPs, CQs, SRQs and XRC domains, each
	LogMaxKeys      = 20
	LogMaxRanges    = 16 // of an indirect key
	LogMaxQueueSize = 15
	LogMaxCQSize    = 22
	LogMaxMessage   = 30
	LogMaxReads     = 4
	MaxSendWQE      = 1024 // bytes
	MaxReceiveWQE   = 512  // bytes
)

// Config describes a device.
//
// Event and Fault are called with the fabric locked, and must not call back
// into it.
type Config struct {
	Memory Memory
	Ports  []Port

	// FirstUAR and UARs give the range of UAR numbers.
	FirstUAR, UARs uint32

	// NoBlueFlame makes the kernel's write-combining probe fail, and any
	// other BlueFlame copy a fault.
	NoBlueFlame bool

	// NoAtomics makes atomic opcodes unknown.
	NoAtomics bool

	// AnnouncesReceives promises a call of [Device.ReceivesPosted] after each
	// receive is posted. Without it, the device polls wherever it would wait for ever.
	AnnouncesReceives bool

	// Event receives completion events and asynchronous events.
	Event func(Event)

	// Fault receives driver mistakes for which hardware has no error: there
	// they would lose a doorbell or corrupt a request.
	Fault func(error)
}

// EventType is an event's code in include/linux/mlx5/device.h.
type EventType uint8

// The events, each with what its Object is.
const (
	EventCompletion     EventType = 0x00 // CQ
	EventEstablished    EventType = 0x02 // QP
	EventCQOverrun      EventType = 0x04 // CQ
	EventQPFatal        EventType = 0x05 // QP
	EventPortChange     EventType = 0x09 // port
	EventPageFault      EventType = 0x0c // none
	EventInvalidRequest EventType = 0x10 // QP
	EventAccessError    EventType = 0x11 // QP
	EventLastWQE        EventType = 0x13 // QP
	EventSRQLimit       EventType = 0x14 // SRQ
	EventDCTDrained     EventType = 0x1c // DC target
)

// Event is something that the device tells its driver unasked.
type Event struct {
	Type   EventType
	Object uint32
	Vector uint32 // of a completion event: the CQ's
	Up     bool   // of a port change
	Page   PageFault
}

// Fabric joins devices. Its zero value is empty and ready.
type Fabric struct {
	mu      sync.Mutex
	devices []*Device
	failed  []*qp // QPs that still have to be flushed
	// waiting holds the QPs that wait without a limit, under the number of the QP
	// that they wait for. They try again when a QP with that number is among touched,
	// and all of them do when the fabric has changed.
	waiting map[uint32]map[*qp]struct{}
	touched []uint32
	changed bool
	manager *manager // made when it is first asked
	scratch scratch
}

// scratch holds the request being executed, so that executing allocates nothing.
type scratch struct {
	send          [MaxSendWQE]byte
	receive       [MaxReceiveWQE]byte
	header        [grhSize]byte
	small         [cqeSize]byte
	local, remote spans
	message       message
	frame         [MaxFrame]byte
	packet        packet
	key           MKey
	waiting       []*qp
}

// Device is one adapter.
type Device struct {
	// Log records what user QPs and CQs are asked to do.
	Log record.Log

	fabric   *Fabric
	config   Config
	born     time.Time
	ports    []*port
	uars     table[uar]
	cqs      table[cq]
	qps      table[qp]
	srqs     table[srq]
	keys     table[MKey]
	domains  table[domain]
	faults   table[qp] // the requesters that wait for this device's pages
	flows    table[flowTable]
	root     uint32 // the first flow table
	mischief Mischief
	traffic  Traffic
	// holds counts the reasons to keep completions back.
	holds                int
	isolated, reordering bool
	// The latest timestamps, which later ones exceed however coarse the host's clock is.
	tickStamp uint64
	realStamp int64
}

// Attach adds a device to the fabric, with its links up.
func (f *Fabric) Attach(config Config) *Device {
	d := &Device{fabric: f, config: config, born: time.Now()}
	d.Reset()
	d.lock()
	defer d.unlock()
	f.devices = append(f.devices, d)
	return d
}

// Reset destroys every object and restores the ports.
func (d *Device) Reset() {
	d.lock()
	defer d.unlock()
	for _, q := range d.qps.objects {
		q.stopWaiting()
		q.endStall()
	}
	for _, c := range d.cqs.objects {
		c.stopTimer()
	}
	// The ranges start apart so that mistaking one kind of number for another
	// shows. Keys start above the one that ends a scatter list.
	d.uars = newTable[uar](d.config.FirstUAR, d.config.UARs)
	d.qps = newTable[qp](0x100, 1<<LogMaxObjects)
	d.cqs = newTable[cq](0x400, 1<<LogMaxObjects)
	d.srqs = newTable[srq](0x800, 1<<LogMaxObjects)
	d.domains = newTable[domain](0xc00, 1<<LogMaxObjects)
	d.faults = newTable[qp](1, indexMask)
	d.flows, d.root = newTable[flowTable](1, indexMask), 0
	d.keys = newTable[MKey](0x1000, 1<<LogMaxKeys)
	d.mischief = Mischief{}
	d.fabric.changed = true
	for _, p := range d.ports {
		p.leaveSubnet()
	}
	d.ports = nil
	for i, p := range d.config.Ports {
		d.ports = append(d.ports, newPort(d, i+1, p))
	}
}

// Close takes the device off the fabric. It touches no memory afterwards.
func (d *Device) Close() {
	d.Reset()
	d.lock()
	defer d.unlock()
	d.fabric.devices = slices.DeleteFunc(d.fabric.devices, func(other *Device) bool { return other == d })
}

func (d *Device) lock() { d.fabric.mu.Lock() }

// unlock first flushes the QPs that failed meanwhile. Leaving that until now
// keeps a flush out of the middle of the request that caused it. The same goes
// for resuming the QPs that wait for a change.
func (d *Device) unlock() {
	f := d.fabric
	for len(f.failed) > 0 || len(f.touched) > 0 || f.changed {
		for i := 0; i < len(f.failed); i++ { //nolint:intrange // a flush can fail more
			f.failed[i].finishFailing()
		}
		f.failed = slices.Delete(f.failed, 0, len(f.failed))
		f.resumeWaiting()
	}
	f.mu.Unlock()
}

func (d *Device) faultf(format string, args ...any) {
	d.config.Fault(fmt.Errorf(format, args...))
}

func (d *Device) raise(t EventType, object uint32) {
	d.config.Event(Event{Type: t, Object: object})
}

// ClockKHz is the rate of the free-running clock. It is not 1 GHz, so that
// taking ticks for nanoseconds shows.
const ClockKHz = 156_250

// Ticks reads the free-running clock.
func (d *Device) Ticks() uint64 {
	const nanosPerMilli = 1_000_000
	age := uint64(time.Since(d.born))
	return age/nanosPerMilli*ClockKHz + age%nanosPerMilli*ClockKHz/nanosPerMilli
}

// RealTime reads the real-time clock: seconds in the high half, nanoseconds in
// the low.
func (d *Device) RealTime() uint64 { return encodeRealTime(time.Now()) }

func encodeRealTime(t time.Time) uint64 { return uint64(t.Unix())<<32 | uint64(t.Nanosecond()) }

// table numbers objects. It goes round its range before it reuses a number.
type table[T any] struct {
	objects           map[uint32]*T
	first, size, next uint32
	// issued counts the numbers, from first, that have ever been in use.
	issued uint32
}

func newTable[T any](first, size uint32) table[T] {
	return table[T]{objects: make(map[uint32]*T), first: first, size: size}
}

func (t *table[T]) add(object *T) (uint32, error) {
	if uint32(len(t.objects)) == t.size {
		return 0, ErrLimit
	}
	for {
		number := t.first + t.next
		t.next = (t.next + 1) % t.size
		if t.objects[number] == nil {
			t.objects[number], t.issued = object, max(t.issued, number-t.first+1)
			return number, nil
		}
	}
}

func (t *table[T]) get(number uint32) (*T, error) {
	if object := t.objects[number]; object != nil {
		return object, nil
	}
	return nil, fmt.Errorf("%w: %#x", ErrNoObject, number)
}

// destroyed reports whether number is that of an object that is gone.
func (t *table[T]) destroyed(number uint32) bool {
	return number-t.first < t.issued && t.objects[number] == nil
}

func (t *table[T]) remove(number uint32) error {
	_, err := t.get(number)
	delete(t.objects, number)
	return err
}
