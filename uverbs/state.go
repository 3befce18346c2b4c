package uverbs

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/kernel"
)

// QPState is the state of a queue pair. Zero is none, so the numbers are one above
// those of libibverbs and package netlink.
type QPState uint8

// The states of a queue pair.
const (
	// StateReset takes no requests. Moving here drops those outstanding, with
	// their unpolled completions.
	StateReset QPState = iota + 1
	// StateInit takes receives.
	StateInit
	// StateRTR, ready to receive, also answers the peer.
	StateRTR
	// StateRTS, ready to send, does everything.
	StateRTS
	// StateSQD finishes the sends that it has begun, and queues the rest.
	StateSQD
	// StateSQE is where a failed send may leave a UC or UD QP. It flushes sends
	// until it is moved back to StateRTS.
	StateSQE
	// StateError flushes every request, also those posted later. On rxe, a peer's
	// bad request can fail a QP with no completion or event; receives posted after
	// that are flushed once a send or [QP.Query] has shown the state.
	StateError
)

func (s QPState) String() string {
	return nameOf([]string{"", "reset", "init", "RTR", "RTS", "SQD", "SQE", "error"}, "QPState", s)
}

// The kernel counts states from zero.
func (s QPState) code() uint8        { return uint8(s - StateReset) }
func decodeState(code uint8) QPState { return QPState(code) + StateReset }

// attrNames calls each attribute by its field in [QPChange].
var attrNames = []flagName[kernel.AttrMask]{
	{kernel.AttrPort, "Port"}, {kernel.AttrPKeyIndex, "PKeyIndex"}, {kernel.AttrQKey, "QKey"}, {kernel.AttrAccess, "Access"},
	{kernel.AttrPath, "Path"}, {kernel.AttrMTU, "MTU"}, {kernel.AttrPeerQP, "PeerQP"}, {kernel.AttrRecvPSN, "RecvPSN"},
	{kernel.AttrResponderDepth, "ResponderDepth"}, {kernel.AttrRNRTimer, "RNRTimer"}, {kernel.AttrSendPSN, "SendPSN"},
	{kernel.AttrAckTimeout, "AckTimeout"}, {kernel.AttrRetries, "Retries"}, {kernel.AttrRNRRetries, "RNRRetries"},
	{kernel.AttrReadDepth, "ReadDepth"}, {kernel.AttrNotifyDrained, "NotifyDrained"},
}

// The attributes that only some transports have.
const (
	reliableAttrs = kernel.AttrResponderDepth | kernel.AttrRNRTimer | kernel.AttrAckTimeout |
		kernel.AttrRetries | kernel.AttrRNRRetries | kernel.AttrReadDepth
	connectedAttrs = kernel.AttrAccess | kernel.AttrPath | kernel.AttrMTU | kernel.AttrPeerQP | kernel.AttrRecvPSN
	datagramAttrs  = kernel.AttrQKey
)

var foreignAttrs = map[QPType]kernel.AttrMask{RC: datagramAttrs, UC: datagramAttrs | reliableAttrs, UD: connectedAttrs | reliableAttrs}

type move struct{ from, to QPState }

// moveRule lists the attributes of a move, of which each transport takes its own.
type moveRule struct{ required, optional kernel.AttrMask }

const (
	initAttrs    = kernel.AttrPort | kernel.AttrPKeyIndex | kernel.AttrAccess | kernel.AttrQKey
	runningAttrs = kernel.AttrAccess | kernel.AttrQKey | kernel.AttrRNRTimer
)

// moves follows qp_state_table in the kernel's core/verbs.c. Besides these, any
// state can be reset, and any other can move to the error state.
var moves = map[move]moveRule{
	{StateReset, StateInit}: {required: initAttrs},
	{StateInit, StateInit}:  {optional: initAttrs},
	{StateInit, StateRTR}: {
		required: connectedAttrs&^kernel.AttrAccess | kernel.AttrResponderDepth | kernel.AttrRNRTimer,
		optional: initAttrs &^ kernel.AttrPort,
	},
	{StateRTR, StateRTS}: {
		required: kernel.AttrSendPSN | reliableAttrs&^(kernel.AttrResponderDepth|kernel.AttrRNRTimer),
		optional: runningAttrs,
	},
	{StateRTS, StateRTS}: {optional: runningAttrs},
	{StateRTS, StateSQD}: {optional: kernel.AttrNotifyDrained},
	{StateSQD, StateSQD}: {optional: initAttrs | kernel.AttrPath | reliableAttrs},
	{StateSQD, StateRTS}: {optional: runningAttrs},
	{StateSQE, StateRTS}: {optional: runningAttrs},
}

// check says what is wrong with making the move with the given attributes, which
// the kernel would answer with a bare EINVAL.
func (m move) check(transport QPType, given kernel.AttrMask) error {
	rule, valid := moves[m]
	if !valid && m.to != StateReset && (m.to != StateError || m.from == StateReset) {
		return fmt.Errorf("%w: there is no move from %v to %v", ErrState, m.from, m.to)
	}
	own := ^foreignAttrs[transport]
	if m.from == StateSQD && transport != RC {
		// The kernel adds the port to a new path, and then refuses it.
		own &^= kernel.AttrPort | kernel.AttrPath
	}
	if missing := rule.required & own &^ given; missing != 0 {
		return invalidf("moving this %v QP from %v to %v needs %s", transport, m.from, m.to, flagNames(attrNames, missing))
	}
	if extra := given &^ ((rule.required | rule.optional) & own); extra != 0 {
		return invalidf("moving this %v QP from %v to %v does not take %s", transport, m.from, m.to, flagNames(attrNames, extra))
	}
	return nil
}
