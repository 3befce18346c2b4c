package engine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Transport is enum efa_admin_qp_type.
type Transport uint8

// The transports.
const (
	UD  Transport = 1
	SRD Transport = 2
)

// State is enum efa_admin_qp_state.
type State uint32

// The states. The model never puts a QP in send-error, which comes before the last.
const (
	StateReset State = iota
	StateInit
	StateRTR
	StateRTS
	StateSQD
	_
	StateError
)

// successors are the states that may follow each, besides reset.
var successors = map[State][]State{
	StateReset: {StateInit},
	StateInit:  {StateInit, StateRTR, StateError},
	StateRTR:   {StateRTS, StateError},
	StateRTS:   {StateRTS, StateSQD, StateError},
	StateSQD:   {StateRTS, StateSQD, StateError},
	StateError: {StateError},
}

// QPConfig describes a queue pair. Its send queue is in the device's own memory.
type QPConfig struct {
	Transport         Transport
	PD                uint32
	SendCQ, ReceiveCQ uint32

	SendRing, SendDepth       int // bytes, and requests
	ReceiveRing, ReceiveDepth int
	ReceiveAddress            uint64
}

// QPInfo is what the device decides about a QP.
type QPInfo struct {
	Number                  uint32
	SendSubCQ, ReceiveSubCQ int
}

// Attributes are what a driver can change in a QP.
type Attributes struct {
	State     State
	QKey, PSN uint32
	// RNRRetry is how often SRD tries again when there is no receive.
	RNRRetry uint8
}

// RetryForever is the RNRRetry of a new QP.
const RetryForever = 7

type qp struct {
	QPInfo
	Attributes
	dev               *Device
	transport         Transport
	pd                *pd
	sendCQ, receiveCQ *cq
	sq                sendQueue
	rq                receiveQueue
	flight            flight
}

func (c QPConfig) check() error {
	descriptors := c.ReceiveRing / DescriptorSize
	switch {
	case c.Transport != UD && c.Transport != SRD:
		return fmt.Errorf("%w: transport %d", ErrParameter, c.Transport)
	case !powerOfTwo(c.SendRing) || c.SendRing > MaxSendRing || c.SendDepth < MinSendDepth || c.SendDepth != c.SendRing/SendEntrySize:
		return fmt.Errorf("%w: send ring of %d bytes for %d requests", ErrParameter, c.SendRing, c.SendDepth)
	case c.ReceiveRing != 0 && (!powerOfTwo(c.ReceiveRing) || descriptors == 0), descriptors > MaxReceiveRing,
		c.ReceiveDepth < 0 || c.ReceiveDepth > descriptors:
		return fmt.Errorf("%w: receive ring of %d bytes for %d requests", ErrParameter, c.ReceiveRing, c.ReceiveDepth)
	}
	return nil
}

// CreateQP makes a QP in the reset state.
func (d *Device) CreateQP(c QPConfig) (QPInfo, error) {
	d.lock()
	defer d.unlock()
	p, pdErr := d.pds.get(c.PD)
	sendCQ, sendErr := d.cqs.get(c.SendCQ)
	receiveCQ, receiveErr := d.cqs.get(c.ReceiveCQ)
	if err := errors.Join(pdErr, sendErr, receiveErr, c.check()); err != nil {
		return QPInfo{}, err
	}
	q := &qp{
		Attributes: Attributes{RNRRetry: RetryForever},
		dev:        d, transport: c.Transport, pd: p, sendCQ: sendCQ, receiveCQ: receiveCQ,
		sq: sendQueue{depth: c.SendDepth},
		rq: receiveQueue{posted: make([]receive, c.ReceiveDepth)},
	}
	if c.ReceiveRing != 0 {
		if q.rq.ring = d.config.Memory.Slice(c.ReceiveAddress, c.ReceiveRing); q.rq.ring == nil {
			return QPInfo{}, fmt.Errorf("%w: receive ring at %#x", ErrParameter, c.ReceiveAddress)
		}
	}
	number, err := d.qps.add(q)
	if err != nil {
		return QPInfo{}, err
	}
	q.QPInfo = QPInfo{Number: number, SendSubCQ: int(number % SubCQs), ReceiveSubCQ: int((number + 1) % SubCQs)}
	p.users++
	sendCQ.users++
	receiveCQ.users++
	return q.QPInfo, nil
}

// A Change sets those of a QP's attributes that are not nil.
type Change struct {
	From, To  *State
	QKey, PSN *uint32
	RNRRetry  *uint8
}

// ModifyQP changes a QP. The error state flushes its work, and reset drops it.
func (d *Device) ModifyQP(number uint32, c Change) error {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return err
	}
	next := Attributes{
		State: *cmp.Or(c.To, &q.State), QKey: *cmp.Or(c.QKey, &q.QKey), PSN: *cmp.Or(c.PSN, &q.PSN),
		RNRRetry: *cmp.Or(c.RNRRetry, &q.RNRRetry),
	}
	switch {
	case c.From != nil && *c.From != q.State:
		return fmt.Errorf("%w: QP is in state %d, not %d", ErrParameter, q.State, *c.From)
	case next.State != StateReset && !slices.Contains(successors[q.State], next.State):
		return fmt.Errorf("%w: from state %d to %d", ErrParameter, q.State, next.State)
	case c.RNRRetry != nil && (q.transport != SRD || next.RNRRetry > RetryForever):
		return fmt.Errorf("%w: RNR retry %d on transport %d", ErrParameter, next.RNRRetry, q.transport)
	}
	q.Attributes = next
	switch q.State {
	case StateReset:
		q.cancel()
		q.releaseCompletions()
		q.Attributes = Attributes{RNRRetry: RetryForever}
		q.sq = sendQueue{depth: q.sq.depth, anyPhase: true}
		q.rq = receiveQueue{ring: q.rq.ring, posted: q.rq.posted}
	case StateError:
		q.flushReceives()
	}
	q.advance(0)
	d.fabric.unblock()
	return nil
}

// QueryQP returns a QP's attributes.
func (d *Device) QueryQP(number uint32) (Attributes, error) {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return Attributes{}, err
	}
	return q.Attributes, nil
}

// DestroyQP drops a QP's work. Completions that were written stay in their CQs.
func (d *Device) DestroyQP(number uint32) error {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return err
	}
	q.cancel()
	q.releaseCompletions()
	q.pd.users--
	q.sendCQ.users--
	q.receiveCQ.users--
	d.qps.remove(number)
	d.fabric.unblock()
	return nil
}

func (q *qp) faultf(format string, args ...any) {
	q.dev.faultf("QP %#x: %s", q.Number, fmt.Sprintf(format, args...))
}
