package uverbs

import (
	"errors"
	"io"
	"os"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// armMode is what a CQ is armed for; a greater one includes the lesser.
type armMode uint8

const (
	armedSolicited armMode = iota + 1
	armedAny
)

// arming is the last request for an event, which holds until one more is read.
type arming struct {
	mode   armMode
	events uint32
}

// arm asks for an event. The caller is among the waiters already, so an event
// that is on its way, and makes the device ignore this request, wakes it to ask again.
func (cq *CQ) arm(mode armMode) error {
	cq.lock()
	defer cq.unlock()
	events := cq.events.Load()
	if cq.flushing.Load() != 0 {
		mode = armedAny
	}
	if cq.attention.Load()&^cqBacklog != 0 || cq.armed.events == events && cq.armed.mode >= mode {
		return nil
	}
	if err := cq.provider.Arm(events, mode == armedSolicited); err != nil {
		return cq.res.dev.fail("arm CQ", err)
	}
	cq.armed = arming{mode, events}
	return nil
}

// channel returns the completion channel that the CQs of a vector share.
func (d *Device) channel(vector int) (*kernel.Channel, error) {
	d.channelsMu.Lock()
	defer d.channelsMu.Unlock()
	if d.channels[vector] == nil {
		channel, err := d.kernel.CreateChannel()
		if err != nil {
			return nil, err
		}
		d.channels[vector] = channel
		d.background.Go(func() { d.eventsEnded(channel.Receive(d.completionEvent)) })
	}
	return d.channels[vector], nil
}

func (d *Device) completionEvent(event *abi.CompEventDesc) {
	if r := d.ledger.lookup(kernel.Token(event.CQHandle)); r != nil {
		if cq, ok := r.object.(*CQ); ok {
			cq.events.Add(1)
			cq.waiters.wake()
		}
	}
}

// readEvents passes on the events of an event file until it ends.
func readEvents[Raw any](d *Device, file io.Reader, handle func(*Raw)) {
	for event := new(Raw); ; handle(event) {
		if _, err := file.Read(abi.Bytes(event)); err != nil {
			d.eventsEnded(err)
			return
		}
	}
}

// eventsEnded takes the error that ended an event file. Unless we have closed the
// file, the kernel has taken the device away.
func (d *Device) eventsEnded(err error) {
	if !errors.Is(err, os.ErrClosed) {
		d.markRemoved()
	}
}
