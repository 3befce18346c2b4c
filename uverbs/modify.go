package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// QPChange is a move between states, with the attributes to set on the way. Nil
// fields are left alone; write the others as new(value). [QPAttr] describes them.
// These are required:
//
//	reset to init: Port, PKeyIndex, and Access or for UD QKey
//	init to RTR:   RC and UC: Path, MTU, PeerQP, RecvPSN; RC also: ResponderDepth, RNRTimer
//	RTR to RTS:    SendPSN; RC also: AckTimeout, Retries, RNRRetries, ReadDepth
//
// For other types, a refusal names what is missing.
type QPChange struct {
	_ [0]func()
	// State is the state to move to. Zero means the present one.
	State QPState

	Port, PKeyIndex           *int
	QKey                      *QKey
	Access                    *Access
	Path                      *Path
	MTU                       *MTU
	PeerQP                    *QPN
	RecvPSN, SendPSN          *PSN
	ReadDepth, ResponderDepth *int
	AckTimeout, RNRTimer      *time.Duration
	Retries, RNRRetries       *int
	// NotifyDrained asks for [EventSendQueueDrained], on the move to StateSQD.
	NotifyDrained bool
	// ECE proposes the peer's options, on a move to StateInit, StateRTR or StateRTS.
	ECE *ECE
}

// Modify makes one move between states, or changes attributes within one. Most
// programs need only [QP.Connect] or [QP.Activate]. A refusal names the attributes
// that are missing or out of place, and changes nothing.
func (qp *QP) Modify(change QPChange) error {
	return qp.control("modify "+qp.res.name, func() error {
		// A QP can fail by itself, which matters to any move but these two. A managed
		// one has been moved already.
		if change.State != StateReset && change.State != StateError && !qp.transport.Managed {
			reported, err := qp.query()
			if err != nil {
				return err
			}
			if qp.state == StateSQD && reported.SQDraining != 0 {
				return fmt.Errorf("%w: the QP is still draining; wait for EventSendQueueDrained, or until Query says so", ErrState)
			}
		}
		return qp.modify(change)
	})
}

// initialize moves the QP from the reset state to the one it is created in.
func (qp *QP) initialize() error {
	c := &qp.config
	served := qp.transport
	if served.Operations == 0 {
		served = RC.transport() // It only responds, as RC does.
	}
	change := QPChange{State: StateInit, Port: &c.Port, PKeyIndex: &c.PKeyIndex, QKey: &c.QKey, Access: new(qp.res.dev.remoteAccess() & servedAccess(served))}
	return qp.modify(change.within(qp.transport, StateReset))
}

// servedAccess is all that a transport's operations may need of a peer.
func servedAccess(transport *driver.Transport) (access Access) {
	for op := range driver.Opcodes {
		if transport.Operations.Has(op) {
			access |= operations[op].remote
		}
	}
	if access&RemoteFlush != 0 {
		access |= RemoteFlushPersistent
	}
	return access
}

// modification is a QPChange in the kernel's terms.
type modification struct {
	request abi.ModifyQP
	route   route
	// maxLength is the longest message after the change, if that changes.
	maxLength uint32
}

func (qp *QP) modify(change QPChange) error {
	if qp.transport.Addressing == driver.Frame && (change.State == StateError || change.State == StateReset) {
		// Only a query tells the kernel that one of the two queues has failed, which it must know to move it.
		_, _ = qp.query()
	}
	d, m, mask := qp.res.dev, move{qp.state, cmp.Or(change.State, qp.state)}, change.mask()
	if m == (move{StateRTS, StateSQD}) && !d.Supports(FeatureStateSQD) {
		return d.require(FeatureStateSQD)
	}
	if err := m.check(qp.transport, mask); err != nil {
		return err
	}
	if change.ECE != nil && (m.from > StateRTS || m.to < StateInit || m.to > StateRTS) {
		return invalid.Errorf("moving this QP from %v to %v does not take ECE", m.from, m.to)
	}
	encoded, err := qp.encode(m, change)
	if err != nil {
		return err
	}
	if m.to == StateReset {
		qp.stop(gateState)
	}
	if m.to == StateError {
		// This must be known before the first flush can be polled.
		qp.failure.mu.Lock()
		qp.failure.deliberate = qp.failure.deliberate || !qp.failure.announced
		qp.failure.mu.Unlock()
	}
	result, err := qp.command(m, mask, encoded.request, valueOf(change.ECE))
	if result.moved && result.Number != 0 {
		qp.setNumber(QPN(result.Number))
	}
	if result.moved {
		qp.moved(m, change, &encoded)
	}
	if result.moved && change.ECE != nil {
		qp.ece.Options = result.Taken
	}
	qp.openGates()
	if m.to == StateError && result.moved {
		qp.enteredError()
	}
	if m.to == StateReset {
		qp.waiters.wake()
		d.releaseDue()
	}
	if valueOf(change.QKey)&controlledQKey != 0 && errors.Is(err, syscall.EPERM) {
		return fmt.Errorf("%w: a Q_Key with its top bit set needs CAP_NET_RAW", err)
	}
	return encoded.route.explain(err)
}

// outcome is what came of a move. A provider may fail after the kernel has made it.
type outcome struct {
	moved bool
	driver.Moved
}

// command gives the provider its turn at a move.
func (qp *QP) command(m move, mask kernel.AttrMask, request abi.ModifyQP, offer ECE) (result outcome, err error) {
	request.QPState = m.to.code()
	change := driver.Change{Move: m.forProvider(), Offer: driver.ECE{Vendor: offer.Vendor, Options: offer.Options}}
	result.Moved, err = qp.provider.Modify(change, func(data kernel.DriverData) (driver.Reply, error) {
		err := qp.res.dev.kernel.ModifyQP(qp.res.handle, mask|kernel.AttrState, request, data)
		result.moved = result.moved || err == nil
		return driver.Reply{}, err
	})
	result.moved = result.moved || err == nil
	return result, err
}

// moved brings the library's side up to date with the kernel's.
func (qp *QP) moved(m move, change QPChange, encoded *modification) {
	qp.state = m.to
	qp.port.Store(int32(encoded.request.PortNum))
	if !encoded.route.source.GID.IsZero() {
		qp.presented = encoded.route.source
	}
	if change.Path != nil || m.to == StateReset {
		qp.noteConnection(change, encoded.route.source)
	}
	if !qp.transport.Addressing.HasPeer() && (change.MTU != nil || m.to == StateReset) {
		qp.mtu = valueOf(change.MTU)
	}
	if encoded.maxLength != 0 {
		qp.send.maxMessage.Store(encoded.maxLength)
		if qp.transport.BareTransfers {
			encoded.maxLength = max(encoded.maxLength, min(qp.res.dev.caps.MaxTransfer, math.MaxInt32))
		}
		qp.send.maxLength.Store(encoded.maxLength)
	}
	if encoded.maxLength != 0 || change.ReadDepth != nil {
		qp.allowOperations(valueOf(change.ReadDepth))
	}
	if change.ReadDepth != nil && change.ResponderDepth != nil {
		qp.depths.reads, qp.depths.serves = *change.ReadDepth, *change.ResponderDepth
	}
	if m.to == StateReset {
		qp.forgetRequests()
		qp.send.gate.And(^gateShutdown)
		qp.recv.gate.And(^gateShutdown)
		qp.presented, qp.ece = GIDEntry{}, qp.offered
		qp.lastReceive.clear()
		qp.res.dev.ledger.mu.Lock()
		qp.announceDrop()
		qp.res.dev.ledger.mu.Unlock()
	}
	if m.to == StateReset || m.from == StateSQE && m.to == StateRTS {
		qp.recovered()
	}
}

func (qp *QP) openGates() {
	if qp.state >= StateInit {
		qp.recv.gate.And(^gateState)
	}
	if qp.state >= StateRTS {
		qp.send.gate.And(^gateState)
	}
}

// attribute is one of a QPChange's.
type attribute struct {
	given bool
	drop  func()
}

func attributeAt[T comparable](field *T) attribute {
	var zero T
	return attribute{*field != zero, func() { *field = zero }}
}

func (c *QPChange) attributes() map[kernel.AttrMask]attribute {
	return map[kernel.AttrMask]attribute{
		kernel.AttrPort: attributeAt(&c.Port), kernel.AttrPKeyIndex: attributeAt(&c.PKeyIndex), kernel.AttrQKey: attributeAt(&c.QKey),
		kernel.AttrAccess: attributeAt(&c.Access), kernel.AttrPath: attributeAt(&c.Path), kernel.AttrMTU: attributeAt(&c.MTU),
		kernel.AttrPeerQP: attributeAt(&c.PeerQP), kernel.AttrRecvPSN: attributeAt(&c.RecvPSN), kernel.AttrSendPSN: attributeAt(&c.SendPSN),
		kernel.AttrReadDepth: attributeAt(&c.ReadDepth), kernel.AttrResponderDepth: attributeAt(&c.ResponderDepth),
		kernel.AttrAckTimeout: attributeAt(&c.AckTimeout), kernel.AttrRNRTimer: attributeAt(&c.RNRTimer),
		kernel.AttrRetries: attributeAt(&c.Retries), kernel.AttrRNRRetries: attributeAt(&c.RNRRetries),
		kernel.AttrNotifyDrained: attributeAt(&c.NotifyDrained),
	}
}

func (c QPChange) mask() (mask kernel.AttrMask) {
	for bit, attr := range c.attributes() {
		if attr.given {
			mask |= bit
		}
	}
	return mask
}

// within returns c without the attributes that a transport does not take in that move.
func (c QPChange) within(transport *driver.Transport, from QPState) QPChange {
	rule := transport.Moves[move{from, c.State}.forProvider()]
	for bit, attr := range c.attributes() {
		if (rule.Required|rule.Optional)&bit == 0 {
			attr.drop()
		}
	}
	return c
}

// valueOf returns what p points to, or zero.
func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

func (qp *QP) encode(m move, c QPChange) (encoded modification, err error) {
	d := qp.res.dev
	if encoded.request, err = c.encodeNumbers(d); err != nil {
		return encoded, err
	}
	number := int(qp.port.Load())
	if c.Port != nil {
		number = *c.Port
	}
	if err := d.checkPort(number); err != nil {
		return encoded, err
	}
	if err := invalid.Range("PKeyIndex", valueOf(c.PKeyIndex), max(d.ports[number-1].PKeyTableLen, 1)-1); err != nil {
		return encoded, err
	}
	encoded.request.PortNum = uint8(number)
	if c.Path != nil {
		if c.Path.Port != 0 && c.Path.Port != number {
			return encoded, invalid.Errorf("Path.Port is %d, but the QP is on port %d", c.Path.Port, number)
		}
		if encoded.route, err = d.resolve(*c.Path, number); err != nil {
			return encoded, err
		}
		encoded.request.Dest = encoded.route.dest()
	}
	if m.to == StateRTR || m.to == StateRTS && m.from == StateInit {
		encoded.maxLength, err = qp.messageLimit(number, valueOf(c.MTU))
	}
	return encoded, err
}

// messageLimit checks a path MTU, and returns the longest message on the port.
func (qp *QP) messageLimit(number int, mtu MTU) (uint32, error) {
	port, err := qp.res.dev.queryPort(number)
	switch {
	case err != nil:
		return 0, err
	case qp.transport.OnePacket:
		return uint32(port.MTU), nil
	case mtu > port.MTU:
		return 0, invalid.Errorf("MTU is %d, but port %d carries only %d", mtu, number, port.MTU)
	}
	return min(port.MaxMessage, math.MaxInt32), nil
}

// encodeNumbers checks and converts the attributes that depend on no port.
func (c *QPChange) encodeNumbers(d *Device) (abi.ModifyQP, error) {
	request := abi.ModifyQP{
		PkeyIndex: uint16(valueOf(c.PKeyIndex)), Qkey: uint32(valueOf(c.QKey)), QPAccessFlags: uint32(valueOf(c.Access) & remoteAccess),
		DestQPNum: uint32(valueOf(c.PeerQP)), RQPSN: uint32(valueOf(c.RecvPSN)), SQPSN: uint32(valueOf(c.SendPSN)),
		MaxRdAtomic: uint8(valueOf(c.ReadDepth)), MaxDestRdAtomic: uint8(valueOf(c.ResponderDepth)),
		RetryCnt: uint8(valueOf(c.Retries)), RNRRetry: uint8(valueOf(c.RNRRetries)),
	}
	var badMTU, badTimeout, badTimer error
	if c.MTU != nil {
		request.PathMTU, badMTU = c.MTU.code(), c.MTU.check()
	}
	if c.AckTimeout != nil {
		request.Timeout, badTimeout = encodeAckTimeout(*c.AckTimeout)
	}
	if c.RNRTimer != nil {
		request.MinRNRTimer, badTimer = encodeRNRTimer(*c.RNRTimer)
	}
	if c.NotifyDrained {
		request.EnSqdAsyncNotify = 1
	}
	return request, firstError(badMTU, badTimeout, badTimer,
		// C programs habitually pass LocalWrite here, where it means nothing.
		d.checkAccess(valueOf(c.Access), remoteAccess|LocalWrite),
		check24("PeerQP", valueOf(c.PeerQP)), check24("RecvPSN", valueOf(c.RecvPSN)), check24("SendPSN", valueOf(c.SendPSN)),
		invalid.Range("ReadDepth", valueOf(c.ReadDepth), min(d.attr.MaxReadDepth, math.MaxUint8)),
		invalid.Range("ResponderDepth", valueOf(c.ResponderDepth), min(d.attr.MaxResponderDepth, math.MaxUint8)),
		invalid.Range("Retries", valueOf(c.Retries), maxRetries), invalid.Range("RNRRetries", valueOf(c.RNRRetries), maxRetries))
}
