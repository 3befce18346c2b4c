package uverbs

import (
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
)

func eventDevice() (*Device, *QP) {
	qp, _ := bareQP(RC, 1)
	d := qp.res.dev
	d.ledger.init()
	d.events.init()
	d.ledger.all[1] = &qp.res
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
