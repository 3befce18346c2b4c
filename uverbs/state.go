package uverbs

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// QPState is the state of a queue pair. Zero is none, so the numbers are one above
// those of libibverbs and package netlink.
type QPState uint8

// The states of a queue pair.
const (
	// StateReset takes no requests. Moving here drops those outstanding, with
	// their unpolled completions.
	StateReset QPState = iota + QPState(driver.StateReset)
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

type move struct{ from, to QPState }

func (m move) forProvider() driver.Move {
	return driver.Move{From: driver.State(m.from), To: driver.State(m.to)}
}

// check says what is wrong with making the move with the given attributes, which
// the kernel would answer with a bare EINVAL.
func (m move) check(transport *driver.Transport, given kernel.AttrMask) error {
	rule, valid := transport.Moves[m.forProvider()]
	stops := m.to == StateReset || m.to == StateError && m.from != StateReset
	if transport.Managed && !valid && m.to != StateError {
		return fmt.Errorf("%w: there is no move from %v to %v for this %s QP; package cm connects it, and only once: %w",
			ErrState, m.from, m.to, transport.Name, errors.ErrUnsupported)
	}
	if !valid && (!stops || transport.Unstoppable) {
		return fmt.Errorf("%w: there is no move from %v to %v for this %s QP", ErrState, m.from, m.to, transport.Name)
	}
	if missing := rule.Required &^ given; missing != 0 {
		return invalid.Errorf("moving this %s QP from %v to %v needs %s", transport.Name, m.from, m.to, flagNames(attrNames, missing))
	}
	if extra := given &^ (rule.Required | rule.Optional); extra != 0 {
		return invalid.Errorf("moving this %s QP from %v to %v does not take %s", transport.Name, m.from, m.to, flagNames(attrNames, extra))
	}
	return nil
}
