package engine

import (
	"fmt"
	"slices"
)

// Path says where a QP's packets, or one datagram, go.
type Path struct {
	Port       int
	PKeyIndex  int
	AckTimeout uint8 // 4.096 µs times two to this power; zero is for ever
	Rate       uint8
	SL         uint8

	LID        uint16 // InfiniBand
	SourceBits uint8  // InfiniBand
	GRH        bool   // InfiniBand; RoCE always has the fields below
	MAC        [6]byte

	GID          [16]byte
	GIDIndex     int
	TrafficClass uint8
	HopLimit     uint8
	FlowLabel    uint32
}

// QPAttr is what state transitions set.
type QPAttr struct {
	PD            uint32
	Path, AltPath Path
	Migration     uint8
	Access        Access
	QKey          uint32
	RemoteQP      uint32
	MTU           int // bytes
	LogMaxMessage int

	SendPSN, ReceivePSN           uint32
	LogSendReads, LogReceiveReads int
	Retries                       int
	RNRRetries                    int // seven is for ever
	RNRTimer                      uint8
}

// Optional selects attributes that a transition sets only on request.
type Optional uint32

// The optional attributes, numbered as enum mlx5_qp_optpar.
const (
	SetAltPath      Optional = 1 << 0
	SetRemoteRead   Optional = 1 << 1
	SetRemoteAtomic Optional = 1 << 2
	SetRemoteWrite  Optional = 1 << 3
	SetPKeyIndex    Optional = 1 << 4
	SetQKey         Optional = 1 << 5
	SetRNRTimer     Optional = 1 << 6
	SetMigration    Optional = 1 << 10
	SetPort         Optional = 1 << 16

	SetAccess = SetRemoteRead | SetRemoteAtomic | SetRemoteWrite
)

// Transition is a change of QP state.
type Transition uint8

// The transitions that mlx5_ib can ask for. It has none into the drained state.
const (
	ResetToInit Transition = iota
	InitToInit
	InitToRTR
	RTRToRTS
	RTSToRTS
	SendErrorToRTS
	ToError
	ToReset
)

var transitions = map[Transition]struct {
	from, to State
	optional Optional
}{
	ResetToInit:    {StateReset, StateInit, 0},
	InitToInit:     {StateInit, StateInit, SetAccess | SetPKeyIndex | SetQKey | SetPort},
	InitToRTR:      {StateInit, StateRTR, SetAccess | SetPKeyIndex | SetQKey | SetAltPath},
	RTRToRTS:       {StateRTR, StateRTS, SetAccess | SetQKey | SetAltPath | SetMigration | SetRNRTimer},
	RTSToRTS:       {StateRTS, StateRTS, SetAccess | SetQKey | SetAltPath | SetMigration | SetRNRTimer},
	SendErrorToRTS: {StateSendError, StateRTS, SetAccess | SetQKey | SetRNRTimer},
}

// ModifyQP makes a transition. It takes from attr what the transition
// requires, and what optional selects.
func (d *Device) ModifyQP(number uint32, t Transition, optional Optional, attr QPAttr) error {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return err
	}
	if q.Transport == DCT || q.Transport == Frames {
		return ErrState
	}
	q.touch()
	switch t {
	case ToError:
		q.fail()
		return nil
	case ToReset:
		q.reset()
		return nil
	}

	rule, ok := transitions[t]
	if !ok || optional&^rule.optional != 0 {
		return fmt.Errorf("%w: transition %d with optional attributes %#x", ErrParameter, t, optional)
	}
	if q.state != rule.from {
		return ErrState
	}
	next := q.attr
	next.takeRequired(t, q.Transport, attr)
	next.takeOptional(optional, attr)
	if err := q.checkAttr(rule.to, next); err != nil {
		return err
	}
	q.state, q.attr = rule.to, next
	if q.Transport == GSI {
		q.port().gsi = q
	}
	return nil
}

func (q *qp) reset() {
	q.stopWaiting()
	q.endStall()
	q.releaseCompletions()
	q.progress = progress{}
}

func (a *QPAttr) takeRequired(t Transition, transport Transport, from QPAttr) {
	switch t {
	case ResetToInit:
		a.PD, a.Access, a.QKey, a.Migration = from.PD, from.Access, from.QKey, from.Migration
		a.Path.Port, a.Path.PKeyIndex = from.Path.Port, from.Path.PKeyIndex
	case InitToRTR:
		a.MTU, a.LogMaxMessage = from.MTU, from.LogMaxMessage
		if slices.Contains(connected, transport) {
			from.Path.PKeyIndex = a.Path.PKeyIndex
			a.Path, a.RemoteQP, a.ReceivePSN = from.Path, from.RemoteQP, from.ReceivePSN
			a.RNRTimer, a.LogReceiveReads = from.RNRTimer, from.LogReceiveReads
		}
	case RTRToRTS:
		a.SendPSN, a.LogSendReads, a.Path.AckTimeout = from.SendPSN, from.LogSendReads, from.Path.AckTimeout
		a.Retries, a.RNRRetries = from.Retries, from.RNRRetries
	}
}

func (a *QPAttr) takeOptional(optional Optional, from QPAttr) {
	for bit, right := range map[Optional]Access{SetRemoteRead: RemoteRead, SetRemoteWrite: RemoteWrite, SetRemoteAtomic: RemoteAtomic} {
		if optional&bit != 0 {
			a.Access = a.Access.With(right, from.Access&right != 0)
		}
	}
	if optional&SetAltPath != 0 {
		a.AltPath = from.AltPath
	}
	if optional&SetPKeyIndex != 0 {
		a.Path.PKeyIndex = from.Path.PKeyIndex
	}
	if optional&SetQKey != 0 {
		a.QKey = from.QKey
	}
	if optional&SetRNRTimer != 0 {
		a.RNRTimer = from.RNRTimer
	}
	if optional&SetMigration != 0 {
		a.Migration = from.Migration
	}
	if optional&SetPort != 0 {
		a.Path.Port = from.Path.Port
	}
}

const (
	minMTU = 256
	maxMTU = 4096
)

func (q *qp) checkAttr(state State, a QPAttr) error {
	p, err := q.dev.port(a.Path.Port)
	switch {
	case err != nil:
		return err
	case a.Path.PKeyIndex >= PKeyTableSize:
		return fmt.Errorf("%w: P_Key index %d", ErrParameter, a.Path.PKeyIndex)
	case max(a.LogSendReads, a.LogReceiveReads) > LogMaxReads:
		return fmt.Errorf("%w: more than %d outstanding reads", ErrParameter, 1<<LogMaxReads)
	case state == StateInit:
		return nil
	case a.MTU < minMTU || a.MTU > maxMTU || a.LogMaxMessage > LogMaxMessage:
		return fmt.Errorf("%w: MTU %d, messages of 2^%d bytes", ErrParameter, a.MTU, a.LogMaxMessage)
	case p.NeedsGRH && slices.Contains(connected, q.Transport) && !a.Path.GRH:
		return fmt.Errorf("%w: the port requires a GRH", ErrParameter)
	}
	return nil
}

// port is valid from the INIT state on.
func (q *qp) port() *port { return q.dev.ports[q.attr.Path.Port-1] }
