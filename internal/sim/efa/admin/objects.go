package admin

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/efa/engine"
)

// maxUARs limits how many times a device is open at once.
const maxUARs = 256

func (a *Adapter) allocUAR(struct{}) (any, error) {
	number := slices.Index(a.uars[:], false)
	if number < 0 {
		return nil, engine.ErrLimit
	}
	a.uars[number] = true
	return uint16(number), nil
}

func (a *Adapter) hasUAR(number uint16) bool { return number < maxUARs && a.uars[number] }

func (a *Adapter) freeUAR(number uint16) (any, error) {
	if !a.hasUAR(number) {
		return nil, engine.ErrNoObject
	}
	a.uars[number] = false
	return nil, nil
}

func (a *Adapter) allocPD(struct{}) (any, error) {
	number, err := a.engine.AllocPD()
	return uint16(number), err
}

func (a *Adapter) freePD(number uint16) (any, error) { return nil, a.engine.FreePD(uint32(number)) }

type createAHCommand struct {
	GID engine.GID
	PD  uint16
}

func (a *Adapter) createAH(c createAHCommand) (any, error) {
	number, err := a.engine.CreateAH(uint32(c.PD), c.GID)
	return uint16(number), err
}

func (a *Adapter) destroyAH(c struct{ AH, PD uint16 }) (any, error) {
	return nil, a.engine.DestroyAH(uint32(c.PD), uint32(c.AH))
}

type createCQCommand struct {
	Mode, Format uint8
	Depth, EQ, _ uint16
	Address      uint64
	_            uint32
	SubCQs, UAR  uint16
}

type createCQReply struct {
	Number, Depth         uint16
	Doorbell, HasDoorbell uint32
}

const (
	cqInterrupts = 0x20 // of Mode
	cqEntryWords = 0x1f // of Format
	cqSources    = 0x20
)

func (a *Adapter) createCQ(c createCQCommand) (any, error) {
	config := engine.CQConfig{
		Address: c.Address, Depth: int(c.Depth), EntrySize: int(c.Format&cqEntryWords) * registerSize,
		Sources: c.Format&cqSources != 0, Events: c.Mode&cqInterrupts != 0, Vector: uint32(c.EQ),
	}
	switch {
	case c.Mode&^cqInterrupts != 0, c.Format&^(cqEntryWords|cqSources) != 0, c.SubCQs != engine.SubCQs:
		return nil, engine.ErrParameter
	case !a.hasUAR(c.UAR), config.Events && !a.withEQ(config.Vector, func(*eventQueue) {}):
		return nil, engine.ErrNoObject
	}
	number, err := a.engine.CreateCQ(config)
	reply := createCQReply{Number: uint16(number), Depth: c.Depth}
	if err == nil && config.Events {
		reply.Doorbell, reply.HasDoorbell = a.placeCQ(number), 1
	}
	return reply, err
}

func (a *Adapter) destroyCQ(number uint16) (any, error) {
	return nil, a.engine.DestroyCQ(uint32(number))
}

type createQPCommand struct {
	PD                        uint16
	Transport                 engine.Transport
	Flags                     uint8
	_, ReceiveAddress         uint64
	SendCQ, ReceiveCQ, _, _   uint32
	SendRing, SendDepth       uint32
	ReceiveRing, ReceiveDepth uint32
	UAR                       uint16
}

type createQPReply struct {
	Handle                                  uint32
	Number, _, SendSubCQ, ReceiveSubCQ      uint16
	SendDoorbell, ReceiveDoorbell, SendRing uint32
}

func (a *Adapter) createQP(c createQPCommand) (any, error) {
	switch {
	case c.Flags != 0:
		return nil, errUnsupported
	case !a.hasUAR(c.UAR):
		return nil, engine.ErrNoObject
	}
	info, err := a.engine.CreateQP(engine.QPConfig{
		Transport: c.Transport, PD: uint32(c.PD), SendCQ: c.SendCQ, ReceiveCQ: c.ReceiveCQ,
		SendRing: int(c.SendRing), SendDepth: int(c.SendDepth),
		ReceiveRing: int(c.ReceiveRing), ReceiveDepth: int(c.ReceiveDepth), ReceiveAddress: c.ReceiveAddress,
	})
	if err != nil {
		return nil, err
	}
	reply := createQPReply{
		Handle: info.Number, Number: uint16(info.Number), SendSubCQ: uint16(info.SendSubCQ), ReceiveSubCQ: uint16(info.ReceiveSubCQ),
	}
	reply.SendDoorbell, reply.ReceiveDoorbell, reply.SendRing = a.placeQP(info.Number)
	return reply, nil
}

type modifyQPCommand struct {
	Mask, Handle uint32
	To, From     engine.State
	QKey, PSN    uint32
	_, RNRRetry  uint8
}

// The bits of Mask. The driver has no way to pass on the event that the fifth asks for.
const (
	modifyTo = 1 << iota
	modifyFrom
	modifyQKey
	modifyPSN
	_
	modifyRNRRetry
)

func masked[T any](bit uint32, value *T) *T {
	if bit == 0 {
		return nil
	}
	return value
}

func (a *Adapter) modifyQP(c modifyQPCommand) (any, error) {
	return nil, a.engine.ModifyQP(c.Handle, engine.Change{
		From: masked(c.Mask&modifyFrom, &c.From), To: masked(c.Mask&modifyTo, &c.To),
		QKey: masked(c.Mask&modifyQKey, &c.QKey), PSN: masked(c.Mask&modifyPSN, &c.PSN),
		RNRRetry: masked(c.Mask&modifyRNRRetry, &c.RNRRetry),
	})
}

type queryQPReply struct {
	State       engine.State
	QKey, PSN   uint32
	_, RNRRetry uint8
}

func (a *Adapter) queryQP(handle uint32) (any, error) {
	q, err := a.engine.QueryQP(handle)
	return queryQPReply{State: q.State, QKey: q.QKey, PSN: q.PSN, RNRRetry: q.RNRRetry}, err
}

func (a *Adapter) destroyQP(handle uint32) (any, error) { return nil, a.engine.DestroyQP(handle) }
