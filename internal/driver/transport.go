package driver

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// QPType names a transport. Only [Transports] knows what each name means.
type QPType uint8

// The transports, numbered as in libibverbs.
const (
	RC QPType = 2
	UC QPType = 3
	UD QPType = 4
)

// Transport describes a type of queue pair.
type Transport struct {
	Name string
	// KernelType is its number in enum ib_uverbs_qp_type.
	KernelType uint8
	Operations Operations
	Addressing Addressing
	Order      Order
	// OnePacket limits a message to the port's MTU.
	OnePacket bool
	// Header is how many bytes of each receive go before the message.
	Header    int
	Multicast bool
	// Moves has the moves that take attributes. Besides these, any state can be
	// reset, and any but that can move to the error state.
	Moves map[Move]MoveRule
}

// Addressing is how a request finds its peer.
type Addressing uint8

// The kinds of addressing.
const (
	// Connected sends every request to the QP's one peer.
	Connected Addressing = iota
	// Datagram takes a [Destination] with each request.
	Datagram
)

// Order is the order in which a queue's requests complete.
type Order uint8

// The orders.
const (
	// Ordered means that a completion ends every earlier request too, and that a
	// failure stops the queue.
	Ordered Order = iota
	// Slotted means that each request has a completion of its own, at any time,
	// and that one may fail alone.
	Slotted
)

// State is a QP's state: enum ib_qp_state, plus one.
type State uint8

// The states.
const (
	StateReset State = iota + 1
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

// Move is a change of state, or of attributes within one.
type Move struct{ From, To State }

// MoveRule lists the attributes of a move.
type MoveRule struct{ Required, Optional kernel.AttrMask }

// Takes reports whether some move of the transport sets attr.
func (t *Transport) Takes(attr kernel.AttrMask) bool {
	for _, rule := range t.Moves {
		if (rule.Required|rule.Optional)&attr != 0 {
			return true
		}
	}
	return false
}

var (
	sends  = OperationsOf(OpSend, OpSendImm)
	writes = OperationsOf(OpWrite, OpWriteImm, OpBind, OpLocalInvalidate)
)

// Transports is the table of transports.
var Transports = map[QPType]*Transport{
	RC: {
		Name: "RC", KernelType: abi.IB_UVERBS_QPT_RC,
		Operations: sends | writes | OperationsOf(OpSendInvalidate, OpRead, OpCompareSwap, OpFetchAdd, OpAtomicWrite, OpFlush),
		Moves:      standardMoves(connectedAttrs|reliableAttrs, kernel.AttrPort|kernel.AttrPath),
	},
	UC: {
		Name: "UC", KernelType: abi.IB_UVERBS_QPT_UC, Operations: sends | writes,
		// The kernel adds the port to a new path, and then refuses it.
		Moves: standardMoves(connectedAttrs, 0),
	},
	UD: {
		Name: "UD", KernelType: abi.IB_UVERBS_QPT_UD, Operations: sends,
		Addressing: Datagram, OnePacket: true, Header: GRHLen, Multicast: true,
		Moves: standardMoves(kernel.AttrQKey, 0),
	},
}

// GRHLen is the length of a global route header.
const GRHLen = 40

const (
	commonAttrs    = kernel.AttrPort | kernel.AttrPKeyIndex | kernel.AttrSendPSN | kernel.AttrNotifyDrained
	connectedAttrs = kernel.AttrAccess | kernel.AttrPath | kernel.AttrMTU | kernel.AttrPeerQP | kernel.AttrRecvPSN
	responderAttrs = kernel.AttrResponderDepth | kernel.AttrRNRTimer
	requesterAttrs = kernel.AttrAckTimeout | kernel.AttrRetries | kernel.AttrRNRRetries | kernel.AttrReadDepth
	reliableAttrs  = responderAttrs | requesterAttrs
)

// standardMoves follows qp_state_table in the kernel's core/verbs.c, for a transport
// that has its own attributes beside the common ones. It may change those in
// rerouting while it is drained.
func standardMoves(own, rerouting kernel.AttrMask) map[Move]MoveRule {
	const (
		local   = kernel.AttrPKeyIndex | kernel.AttrAccess | kernel.AttrQKey
		running = kernel.AttrAccess | kernel.AttrQKey | kernel.AttrRNRTimer
	)
	rule := func(required, optional kernel.AttrMask) MoveRule {
		return MoveRule{required & (commonAttrs | own), optional & (commonAttrs | own)}
	}
	return map[Move]MoveRule{
		{StateReset, StateInit}: rule(kernel.AttrPort|local, 0),
		{StateInit, StateInit}:  rule(0, kernel.AttrPort|local),
		{StateInit, StateRTR}:   rule(connectedAttrs&^kernel.AttrAccess|responderAttrs, local),
		{StateRTR, StateRTS}:    rule(kernel.AttrSendPSN|requesterAttrs, running),
		{StateRTS, StateRTS}:    rule(0, running),
		{StateRTS, StateSQD}:    rule(0, kernel.AttrNotifyDrained),
		{StateSQD, StateSQD}:    rule(0, local|rerouting|reliableAttrs),
		{StateSQD, StateRTS}:    rule(0, running),
		{StateSQE, StateRTS}:    rule(0, running),
	}
}
