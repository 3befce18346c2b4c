package engine

import (
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

const cqeSize = 64

// struct mlx5_cqe64 and struct mlx5_err_cqe in include/linux/mlx5/device.h.
var (
	cqeData           = ifc.Octets(0, 32) // a payload scattered to the CQE replaces these bytes
	cqeSourceLID      = ifc.Octets(22, 2)
	cqeGRH            = ifc.Bits(0xc2, 2)
	cqeSL             = ifc.Bits(0xc4, 4) // on RoCE, the kind of network header
	cqeSourceQP       = ifc.Octets(25, 3)
	cqeUserIndex      = ifc.Octets(33, 3)
	cqeImmediate      = ifc.Octets(36, 4) // or the invalidated key, or the P_Key
	cqeByteCount      = ifc.Octets(44, 4)
	cqeTimestamp      = ifc.Octets(48, 8)
	cqeVendorSyndrome = ifc.Octets(54, 1)
	cqeSyndrome       = ifc.Octets(55, 1)
	cqeSendOpcode     = ifc.Octets(56, 1)
	cqeQP             = ifc.Octets(57, 3)
	cqeCounter        = ifc.Octets(60, 2)
	cqeKind           = ifc.Bits(0x1f8, 4)
	cqeScatter64      = ifc.Bits(0x1fc, 1)
	cqeScatter32      = ifc.Bits(0x1fd, 1)
	cqeSolicited      = ifc.Bits(0x1fe, 1)
	cqeOwner          = ifc.Bits(0x1ff, 1)
)

// The codes below are those of include/linux/mlx5/cq.h.

type cqeOpcode uint8

const (
	cqeRequest        cqeOpcode = 0
	cqeWriteImmediate cqeOpcode = 1
	cqeSend           cqeOpcode = 2
	cqeSendImmediate  cqeOpcode = 3
	cqeSendInvalidate cqeOpcode = 4
	cqeResize         cqeOpcode = 5
	cqeRequestError   cqeOpcode = 13
	cqeResponseError  cqeOpcode = 14
)

type syndrome uint8

const (
	success            syndrome = 0x00
	localLength        syndrome = 0x01
	localOperation     syndrome = 0x02
	localProtection    syndrome = 0x04
	flushed            syndrome = 0x05
	bindError          syndrome = 0x06
	localAccess        syndrome = 0x11
	remoteInvalid      syndrome = 0x12
	remoteAccess       syndrome = 0x13
	remoteOperation    syndrome = 0x14
	retriesExceeded    syndrome = 0x15
	rnrRetriesExceeded syndrome = 0x16
	aborted            syndrome = 0x22

	// These never reach a CQE. All but the first make the requester try again.
	absent     syndrome = 0xfc // a page is not present
	paging     syndrome = 0xfd // a driver is fetching it
	unanswered syndrome = 0xfe
	notReady   syndrome = 0xff
)

// CQRing is a completion queue's memory.
type CQRing struct {
	Buffer    Buffer
	LogSize   int
	EntrySize int // 64 or 128
}

func (r CQRing) check() error {
	if r.LogSize > LogMaxCQSize || r.EntrySize != cqeSize && r.EntrySize != 2*cqeSize {
		return fmt.Errorf("%w: CQ of 2^%d entries of %d bytes", ErrParameter, r.LogSize, r.EntrySize)
	}
	return r.Buffer.check(r.EntrySize << r.LogSize)
}

// CQConfig describes a completion queue.
type CQConfig struct {
	CQRing
	Record        uint64 // the doorbell record's bus address
	UAR           uint32
	Vector        uint32 // returned in its completion events
	Moderation    Moderation
	IgnoreOverrun bool
	Kernel        bool // keeps it out of the log
}

type armState uint8

const (
	disarmed armState = iota
	armedForSolicited
	armedForAny
)

// indexMask covers the bits of a CQ index or a PSN.
const indexMask = 1<<24 - 1

// ahead reports whether 24-bit index a is later than b.
func ahead(a, b uint32) bool {
	distance := (a - b) & indexMask
	return distance != 0 && distance <= indexMask/2
}

type cq struct {
	CQConfig
	dev      *Device
	bus      meter
	number   uint32
	users    int
	producer uint32
	// sinceSolicited counts the entries after the last solicited one.
	sinceSolicited uint32
	armed          armState
	events         uint32
	overrun        bool
	// unreported counts the entries past the index at which it was armed.
	unreported int
	timer      *time.Timer // runs while an event is held back
	// held has the completions that are kept back.
	held []completion
}

// CreateCQ returns the new queue's number.
func (d *Device) CreateCQ(config CQConfig) (uint32, error) {
	d.lock()
	defer d.unlock()
	if err := config.check(); err != nil {
		return 0, err
	}
	if err := d.checkRecord(config.Record); err != nil {
		return 0, err
	}
	_, err := d.uars.get(config.UAR)
	if err != nil {
		return 0, err
	}
	c := &cq{CQConfig: config, dev: d, bus: d.meter(config.Kernel), sinceSolicited: indexMask}
	c.number, err = d.cqs.add(c)
	return c.number, err
}

// ResizeCQ moves a queue to new memory. It ends the old ring with a marker;
// the driver copies the entries before that one.
func (d *Device) ResizeCQ(number uint32, ring CQRing) error {
	d.lock()
	defer d.unlock()
	c, err := d.cqs.get(number)
	if err != nil {
		return err
	}
	if err := ring.check(); err != nil {
		return err
	}
	if c.overrun || c.outstanding()+uint32(len(c.held)) >= 1<<min(ring.LogSize, c.LogSize) {
		return ErrTooSmall
	}
	c.write(&completion{kind: cqeResize})
	c.CQRing = ring
	return nil
}

// DestroyCQ destroys a queue that no QP uses.
func (d *Device) DestroyCQ(number uint32) error {
	d.lock()
	defer d.unlock()
	if c := d.cqs.objects[number]; c != nil {
		if c.users > 0 {
			return ErrInUse
		}
		c.stopTimer()
	}
	return d.cqs.remove(number)
}

func (c *cq) outstanding() uint32 {
	return (c.producer - c.dev.loadRecord(c.Record+consumerIndex)) & indexMask
}

// completion is a CQE being built.
type completion struct {
	entry     [cqeSize]byte
	kind      cqeOpcode
	solicited bool
	payload   []byte // scattered to the CQE, not to the request's memory
}

func (c *cq) push(e *completion) {
	if c.overrun {
		return
	}
	if !c.IgnoreOverrun && c.outstanding()+uint32(len(c.held)) >= 1<<c.LogSize {
		c.overrun = true
		c.dev.raise(EventCQOverrun, c.number)
		return
	}
	if c.dev.holds > 0 {
		c.held = append(c.held, completion{e.entry, e.kind, e.solicited, slices.Clone(e.payload)})
		return
	}
	c.deliver(e)
}

func (c *cq) deliver(e *completion) {
	c.write(e)
	urgent := e.solicited || e.kind == cqeRequestError || e.kind == cqeResponseError
	if urgent {
		c.sinceSolicited = 0
	}
	c.unreported++
	if c.armed == armedForAny || c.armed == armedForSolicited && urgent || c.timer != nil {
		c.notify()
	}
}

func (c *cq) write(e *completion) {
	entry := e.entry[:]
	slot := int(c.producer%(1<<c.LogSize)) * c.EntrySize
	switch {
	case len(e.payload) > cqeData.End():
		address, _ := c.Buffer.locate(slot)
		copy(c.dev.dma(address, cqeSize), e.payload)
		cqeScatter64.SetBool(entry, true)
	case len(e.payload) > 0:
		clear(cqeData.Bytes(entry))
		copy(entry, e.payload)
		cqeScatter32.SetBool(entry, true)
	}
	cqeKind.Set(entry, uint64(e.kind))
	cqeSolicited.SetBool(entry, e.solicited)
	cqeOwner.Set(entry, uint64(c.producer>>c.LogSize))
	address, _ := c.Buffer.locate(slot + c.EntrySize - cqeSize)
	Publish(c.dev.dma(address, cqeSize), entry)
	c.bus.write(uint64(c.EntrySize))
	c.producer++
	c.sinceSolicited = min(c.sinceSolicited+1, indexMask)
}

func (c *cq) fire() {
	c.stopTimer()
	c.armed = disarmed
	c.events++
	c.dev.config.Event(Event{Type: EventCompletion, Object: c.number, Vector: c.Vector})
}

// The arm doorbell: mlx5_cq_arm in include/linux/mlx5/cq.h.
var (
	armSequence  = ifc.Bits(0x2, 2)
	armSolicited = ifc.Bits(0x7, 1)
	armIndex     = ifc.Octets(1, 3)
	armCQ        = ifc.Octets(5, 3)
)

func (d *Device) arm(uar uint32, doorbell []byte) {
	c := d.cqs.objects[armCQ.Uint32(doorbell)]
	if c == nil {
		if !d.cqs.destroyed(armCQ.Uint32(doorbell)) { // as for a doorbell that comes late
			d.faultf("arm doorbell %x names no CQ", doorbell)
		}
		return
	}
	c.recordArm(uar, doorbell)
	c.bus.mmioWrite()
	consumer := armIndex.Uint32(doorbell)
	unread := (c.events - armSequence.Uint32(doorbell)) % (1 << armSequence.Width)
	switch {
	case c.UAR != uar:
		d.faultf("CQ %#x belongs to UAR %#x but was armed on the wrong UAR, %#x", c.number, c.UAR, uar)
	case ahead(consumer, c.producer):
		d.faultf("CQ %#x armed at index %#x, past its producer index %#x", c.number, consumer, c.producer&indexMask)
	case unread == 1:
		// The driver has yet to read the event that answered this sequence number.
	case unread != 0:
		d.faultf("CQ %#x armed with sequence number %d after %d events", c.number, armSequence.Get(doorbell), c.events)
	default:
		waiting := (c.producer - consumer) & indexMask
		c.unreported = int(waiting)
		if armSolicited.Bool(doorbell) {
			c.armed = max(c.armed, armedForSolicited)
		} else {
			c.armed = armedForAny
		}
		if waiting > c.sinceSolicited || waiting > 0 && c.armed == armedForAny {
			c.notify()
		}
	}
}
