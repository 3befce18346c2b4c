package admin

import "github.com/goverbs/goverbs/internal/sim/efa/engine"

// The adapter's three ranges of memory, by the index of their BARs. The driver takes
// the first two as given, and asks for the third.
const (
	RegisterBAR  = 0
	SendQueueBAR = 2
	DoorbellBAR  = 4

	RegisterBARSize  = 2 * pageSize
	SendQueueBARSize = engine.MaxQPs * sendQueueStride
	DoorbellBARSize  = 1024 * pageSize // a page for each QP, then one for each CQ

	// TableOffset is where the MSI-X table lies among the registers.
	TableOffset = pageSize
)

// Nothing starts at the start of its page, so that ignoring an offset shows.
const (
	pageSize = 4096

	sendQueueStride = 2 * engine.MaxSendRing
	sendQueueOffset = 0x800

	sendDoorbell    = 0x140
	receiveDoorbell = 0x280
	cqDoorbell      = 0x3c0
)

// A Range is one of the BARs. None may be read: even registers are asked for by a write.
type Range struct {
	adapter *Adapter
	name    string
	write   func(offset int, data []byte)
}

// Ranges returns the adapter's BARs by their index.
func (a *Adapter) Ranges() map[int]Range {
	return map[int]Range{
		RegisterBAR:  {a, "registers", a.words("register", a.writeRegister)},
		SendQueueBAR: {a, "send queues", a.writeSendQueue},
		DoorbellBAR:  {a, "doorbells", a.words("doorbell", a.ringDoorbell)},
	}
}

// Read is a fault.
func (r Range) Read(offset int, data []byte) {
	r.adapter.faultf("read of %d bytes at %#x of the %s", len(data), offset, r.name)
}

// Write is a store by the driver.
func (r Range) Write(offset int, data []byte) { r.write(offset, data) }

func (a *Adapter) words(kind string, write func(offset int, value uint32) bool) func(int, []byte) {
	return func(offset int, data []byte) {
		switch {
		case len(data) != registerSize || offset%registerSize != 0:
			a.faultf("write of %d bytes at %#x: a %s is an aligned 32-bit word", len(data), offset, kind)
		case !write(offset, le.Uint32(data)):
			a.faultf("write at %#x, where there is no %s", offset, kind)
		}
	}
}

// noQueue is a number that the engine never gives.
const noQueue = ^uint32(0)

func (a *Adapter) writeSendQueue(offset int, data []byte) {
	a.engine.WriteSendQueue(a.queues[offset/sendQueueStride], offset%sendQueueStride-sendQueueOffset, data)
}

func (a *Adapter) ringDoorbell(offset int, value uint32) bool {
	switch page, at := offset/pageSize, offset%pageSize; {
	case page < engine.MaxQPs && at == sendDoorbell:
		a.engine.RingSend(a.queues[page], value)
	case page < engine.MaxQPs && at == receiveDoorbell:
		a.engine.RingReceive(a.queues[page], value)
	case page >= engine.MaxQPs && page < len(a.queues) && at == cqDoorbell:
		a.engine.RingCQ(a.queues[page], value)
	default:
		return false
	}
	return true
}

// placeQP gives a QP its part of the ranges.
func (a *Adapter) placeQP(number uint32) (send, receive, ring uint32) {
	page := number % engine.MaxQPs
	a.queues[page] = number
	return page*pageSize + sendDoorbell, page*pageSize + receiveDoorbell, page*sendQueueStride + sendQueueOffset
}

func (a *Adapter) placeCQ(number uint32) (doorbell uint32) {
	page := engine.MaxQPs + number%engine.MaxCQs
	a.queues[page] = number
	return page*pageSize + cqDoorbell
}
