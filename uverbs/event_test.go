package uverbs

import (
	"errors"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
)

func eventDevice() (*Device, *QP) {
	qp, _ := bareQP(RC, 1)
	d := qp.res.dev
	d.events.init()
	d.ledger.byToken[1] = &qp.res
	return d, qp
}

func TestUnreadEventsAreBoundedAndCounted(t *testing.T) {
	d, _ := eventDevice()
	for range maxUnreadEvents + 5 {
		d.asyncEvent(&abi.AsyncEventDesc{EventType: uint32(EventGIDChange), Element: 2})
	}
	if event, err := d.NextEvent(t.Context()); err != nil || event != (Event{Type: EventGIDChange, Port: 2, Lost: 5}) {
		t.Fatalf("got %+v, %v", event, err)
	}
}

func FuzzAsyncEvent(f *testing.F) {
	for _, kind := range []EventType{EventLastReceive, EventCQError, EventDeviceFatal, EventPortError, 99} {
		f.Add(uint32(kind), uint64(1))
	}
	f.Fuzz(func(t *testing.T, kind uint32, element uint64) {
		d, qp := eventDevice()
		d.asyncEvent(&abi.AsyncEventDesc{EventType: kind, Element: element})
		event, arrived, _ := d.events.pop()
		if arrived == nil && (event.Type != EventType(kind) || event.String() == "" || event.QP == qp && element != 1) {
			t.Fatalf("type %d about %d became %+v", kind, element, event)
		}
	})
}

func TestUnknownEventIsAboutNothing(t *testing.T) {
	d, _ := eventDevice()
	// The first element is also the QP's token, and the second no object's.
	for _, port := range []uint64{1, 2} {
		const speedChange = 20
		d.asyncEvent(&abi.AsyncEventDesc{EventType: speedChange, Element: port})
		if event, _, _ := d.events.pop(); event != (Event{Type: speedChange}) {
			t.Errorf("got %+v", event)
		}
	}
}

func TestClosedQPsLeaveNoEvents(t *testing.T) {
	first := simulatedQP(t)
	d := first.res.dev
	srq, err := first.pd.NewSRQ(SRQConfig{})
	if err != nil {
		t.Fatal(err)
	}
	d.asyncEvent(&abi.AsyncEventDesc{EventType: uint32(EventGIDChange), Element: 1})
	for _, end := range []func(*QP) error{(*QP).Close, (*QP).Reset} {
		qp, err := first.pd.NewQP(QPConfig{Type: UD, SendCQ: first.SendCQ(), SRQ: srq})
		if err != nil {
			t.Fatal(err)
		}
		if err := errors.Join(qp.Activate(), end(qp)); err != nil {
			t.Fatal(err)
		}
	}
	d.asyncEvent(&abi.AsyncEventDesc{EventType: uint32(EventEstablished), Element: uint64(first.res.token)})
	if err := first.Close(); err != nil {
		t.Fatal(err)
	}
	d.events.mu.Lock()
	defer d.events.mu.Unlock()
	if d.events.length != 1 || d.events.unread.front().Type != EventGIDChange {
		t.Errorf("%d events are queued, want only the port's", d.events.length)
	}
}
