package uverbs

import (
	"context"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// EventType is the kind of an asynchronous event, numbered as in libibverbs.
type EventType uint32

// The kinds of event, with the field of [Event] that each sets.
const (
	// EventCQError means that the CQ has overrun. CQ.
	EventCQError EventType = 0
	// EventQPFatal means that the QP has failed, with no completion to say so. QP.
	EventQPFatal EventType = 1
	// EventQPRequestError means that an invalid request from the peer has failed the QP. QP.
	EventQPRequestError EventType = 2
	// EventQPAccessError means that a forbidden access by the peer has failed the QP. QP.
	EventQPAccessError EventType = 3
	// EventEstablished means that a packet has arrived in [StateRTR]. QP.
	EventEstablished EventType = 4
	// EventSendQueueDrained means that a QP in [StateSQD] has finished what it had begun. QP.
	EventSendQueueDrained EventType = 5
	// EventDeviceFatal means that the device has failed or was removed.
	EventDeviceFatal EventType = 8
	// EventPortActive means that the port has come up. Port.
	EventPortActive EventType = 9
	// EventPortError means that the port has gone down. Port.
	EventPortError EventType = 10
	// EventLIDChange means that the port has another LID. Port.
	EventLIDChange EventType = 11
	// EventPKeyChange means that the port's partition table has changed. Port.
	EventPKeyChange EventType = 12
	// EventManagerChange means that the subnet has another manager. Port.
	EventManagerChange EventType = 13
	// EventSRQError means that the SRQ has failed. SRQ.
	EventSRQError EventType = 14
	// EventSRQLimit means that the SRQ has fallen below the limit that was set. SRQ.
	EventSRQLimit EventType = 15
	// EventLastReceive means that a failed QP will take no more from its SRQ. QP.
	EventLastReceive EventType = 16
	// EventReregister means that the subnet manager asks clients to register again. Port.
	EventReregister EventType = 17
	// EventGIDChange means that the port's GID table has changed. Port.
	EventGIDChange EventType = 18
)

var eventNames = []string{
	EventCQError: "CQ error", EventQPFatal: "QP fatal error", EventQPRequestError: "QP request error",
	EventQPAccessError: "QP access error", EventEstablished: "communication established",
	EventSendQueueDrained: "send queue drained", EventDeviceFatal: "device fatal error",
	EventPortActive: "port active", EventPortError: "port error", EventLIDChange: "LID change",
	EventPKeyChange: "P_Key change", EventManagerChange: "subnet manager change", EventSRQError: "SRQ error",
	EventSRQLimit: "SRQ limit reached", EventLastReceive: "last receive reached", EventReregister: "client reregister",
	EventGIDChange: "GID change",
}

func (t EventType) String() string { return nameOf(eventNames, "EventType", t) }

// Event is something that happened to a device or to one of its objects. It needs
// no acknowledgement. One of a type that this package does not know sets only Type.
type Event struct {
	_    struct{}
	Type EventType
	Port int
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	// Lost is how many events before this one were dropped because 4096 were unread.
	Lost int
}

func (e Event) String() string {
	switch {
	case e.QP != nil:
		return fmt.Sprintf("%v on %s", e.Type, e.QP.res.name)
	case e.Port != 0:
		return fmt.Sprintf("%v on port %d", e.Type, e.Port)
	}
	return e.Type.String()
}

// NextEvent waits for the device's next asynchronous event. Each event goes to one
// caller; those about objects that have been closed are dropped. After
// [EventDeviceFatal] it returns [ErrDeviceRemoved]. Reading events is optional.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	const op = "wait for event"
	for {
		select {
		case <-d.closed:
			return Event{}, &Error{Op: op, Device: d.info.Name, Err: errClosed}
		default:
		}
		event, arrived, ended := d.events.pop()
		if arrived == nil {
			return event, nil
		}
		if ended {
			return Event{}, &Error{Op: op, Device: d.info.Name, Err: ErrDeviceRemoved}
		}
		select {
		case <-arrived:
		case <-d.closed:
		case <-ctx.Done():
			return Event{}, ctx.Err()
		}
	}
}

// These two concern alternate paths, which the library never sets.
const eventMigrated, eventMigrationError EventType = 6, 7

// fatalEvents has the words for each event that fails its QP.
var fatalEvents = map[EventType]error{
	EventQPFatal:        errors.New("the device failed the QP"),
	EventQPRequestError: errors.New("the peer sent an invalid request, or one that this QP does not allow"),
	EventQPAccessError:  errors.New("the peer used a wrong key, range or rights"),
}

func (d *Device) asyncEvent(raw *abi.AsyncEventDesc) {
	event := Event{Type: EventType(raw.EventType)}
	switch event.Type {
	case EventDeviceFatal:
		d.markRemoved()
	case EventPortActive, EventPortError, EventLIDChange, EventPKeyChange, EventManagerChange, EventReregister, EventGIDChange:
		d.localGIDs.forget()
		event.Port = int(uint8(raw.Element))
		d.events.push(event, nil)
	case EventCQError, EventSRQError, EventSRQLimit, EventQPFatal, EventQPRequestError, EventQPAccessError,
		EventEstablished, EventSendQueueDrained, EventLastReceive, eventMigrated, eventMigrationError:
		if r := d.ledger.lookup(kernel.Token(raw.Element)); r != nil {
			d.objectEvent(event, r)
		}
	default:
		// A newer kernel's event, whose element may be anything.
		d.events.push(event, nil)
	}
}

func (d *Device) objectEvent(event Event, r *resource) {
	switch object := r.object.(type) {
	case *CQ:
		event.CQ = object
		object.markOverrun()
	case *SRQ:
		event.SRQ = object
	case *QP:
		event.QP = object
		if cause := fatalEvents[event.Type]; cause != nil {
			object.suspect(cause)
		}
		if event.Type == EventLastReceive {
			// A QP that is being reset or closed passes through the error state unasked.
			ours := object.stopping()
			object.lastReceive.wake()
			if ours {
				return
			}
		}
	}
	d.events.push(event, r)
}
