package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// shape is what an operation does with a request's local fields.
type shape uint8

const (
	// shapeSource reads slices or inline bytes.
	shapeSource shape = iota + 1
	// shapeSink fills slices.
	shapeSink
	// shapeResult fills one word.
	shapeResult
	// shapeBare has no local data.
	shapeBare
)

// operation is the rule for one opcode.
type operation struct {
	shape shape
	// remote is the access that the Remote must grant, if there is one.
	remote  Access
	feature Features
	// answered says that the operation counts against the read depth.
	answered bool
	// fast says that the fast path knows all there is to check.
	fast bool
}

var operations = [driver.Opcodes]operation{
	OpSend:            {shape: shapeSource, fast: true},
	OpSendImm:         {shape: shapeSource, feature: FeatureImmediate, fast: true},
	OpSendInvalidate:  {shape: shapeSource},
	OpWrite:           {shape: shapeSource, remote: RemoteWrite, fast: true},
	OpWriteImm:        {shape: shapeSource, remote: RemoteWrite, feature: FeatureImmediate, fast: true},
	OpRead:            {shape: shapeSink, remote: RemoteRead, answered: true, fast: true},
	OpCompareSwap:     {shape: shapeResult, remote: RemoteAtomic, answered: true, feature: FeatureAtomics, fast: true},
	OpFetchAdd:        {shape: shapeResult, remote: RemoteAtomic, answered: true, feature: FeatureAtomics, fast: true},
	OpAtomicWrite:     {shape: shapeBare, remote: RemoteWrite, answered: true, feature: FeatureAtomicWrite},
	OpFlush:           {shape: shapeBare, remote: RemoteFlush, answered: true, feature: FeatureFlush},
	OpLocalInvalidate: {shape: shapeBare, feature: FeatureWindowType2},
}

const wordSize = 8

// allowOperations works out which operations the QP can post with a read depth.
func (qp *QP) allowOperations(readDepth int) {
	s, d := &qp.send, qp.res.dev
	s.mu.Lock()
	defer s.mu.Unlock()
	for op := range driver.Opcodes {
		rule, why := operations[op], accepted
		switch {
		case rule.shape == 0:
			why = refusedOpcode
		case !qp.transport.Operations.Has(op):
			why = refusedTransport
		case !d.Supports(qp.needs(op)), !qp.encodes(op):
			why = refusedLacking + reason(op)
		case op == driver.OpLocalInvalidate && !qp.config.Windows:
			why = refusedNoWindows
		case rule.answered && readDepth == 0 && qp.transport.Takes(kernel.AttrReadDepth):
			why = refusedNoReads
		}
		s.refused[op], s.fastRules[op] = why, fastRule{}
		if why == accepted && rule.fast && s.providerFast.Has(op) && s.addressing != driver.Frame {
			s.fastRules[op] = s.newFastRule(rule)
		}
	}
}

func (qp *QP) needs(op driver.Opcode) Features {
	return operations[op].feature | Features(qp.transport.Needs[op])
}

// encodes reports whether the provider has op on this type of QP.
func (qp *QP) encodes(op driver.Opcode) bool {
	return qp.res.dev.caps.Transports[driver.QPType(qp.config.Type)].Has(op)
}

// admit checks a request and writes its receipt.
func (s *sendQueue) admit(request uint32, wr *SendWR) reason {
	if wr.Op >= Opcode(driver.Opcodes) {
		return refusedOpcode
	}
	if why := s.refused[wr.Op]; why != accepted {
		return why
	}
	slot := s.slot(request)
	s.receipts[slot] = receipt{id: wr.ID, next: request + 1, flags: uint8(wr.Flags)}
	why := s.admitOperands(slot, wr)
	if why == accepted {
		s.receipts[slot].op = wr.Op
	}
	return why
}

func (s *sendQueue) admitOperands(slot uint32, wr *SendWR) reason {
	rule := &operations[wr.Op]
	length, why := s.admitLocal(slot, wr, rule.shape)
	if why != accepted {
		return why
	}
	if s.bareTransfers {
		if why := s.admitUnordered(wr, length); why != accepted {
			return why
		}
	}
	rights := rule.remote
	switch wr.Op {
	case OpCompareSwap, OpFetchAdd, OpAtomicWrite:
		length = wordSize
		if wr.Remote.Addr%wordSize != 0 {
			return refusedAtomic
		}
	case OpFlush:
		length = wr.Remote.Len
		if length > uint64(s.maxLength.Load()) {
			return refusedTooLong
		}
		if wr.Flags&FlushPersistent != 0 {
			if !s.owner.dev.Supports(FeatureFlushPersistent) {
				return refusedNoPersistence
			}
			rights = RemoteFlushPersistent
		}
	case OpLocalInvalidate:
		s.watchWindow(slot, s.owner.dev.invalidation(wr.Invalidate))
	default:
	}
	if rights != 0 && length != 0 {
		if why := wr.Remote.allows(length, rights); why != accepted {
			return why
		}
	}
	s.receipts[slot].length = uint32(length)
	return s.admitAddress(slot, wr, length)
}

// admitUnordered has the rules of a transport whose messages are single packets, and whose reads and writes are bare.
func (s *sendQueue) admitUnordered(wr *SendWR, length uint64) reason {
	transfers := operations[wr.Op].remote != 0
	switch {
	case wr.Flags&Fence != 0:
		return refusedFence
	case !transfers && length > uint64(s.maxMessage.Load()):
		return refusedLongMessage
	case transfers && (length == 0 || length != wr.Local.length):
		return refusedNotBare
	}
	return accepted
}

func (s *sendQueue) admitAddress(slot uint32, wr *SendWR, length uint64) reason {
	switch {
	case s.addressing == driver.Datagram:
		return s.admitDestination(slot, &wr.To)
	case s.addressing == driver.ConnectedToSRQ && !wr.SRQ.valid():
		return refusedNoSRQ
	case s.addressing == driver.Frame && length < driver.FrameHeader:
		return refusedShortFrame
	case s.addressing == driver.Frame && wr.Flags&Checksum != 0 && !s.owner.dev.Supports(FeatureChecksum):
		return refusedNoChecksum
	}
	return accepted
}

func (s *sendQueue) admitLocal(slot uint32, wr *SendWR, shape shape) (uint64, reason) {
	need := permitRights &^ s.sinkExcused
	if shape == shapeSource || shape == shapeBare {
		need = permitRights &^ s.sourceExcused
	}
	length, entries, why := s.gather(slot, &wr.Local, wr.SGL, need)
	inline := uint64(len(wr.Inline))
	switch {
	case why != accepted:
		return 0, why
	case inline != 0 && (shape != shapeSource || entries != 0):
		return 0, refusedInlineMixed
	case inline > uint64(s.maxInline):
		return 0, refusedInlineSize
	case inline > uint64(s.maxLength.Load()):
		return 0, refusedTooLong
	case shape == shapeSink && entries > s.maxReadSGEs:
		return 0, refusedReadSGEs
	case shape == shapeResult && (entries != 1 || length != wordSize):
		return 0, refusedAtomic
	case shape == shapeBare && entries != 0:
		return 0, refusedLocalData
	}
	return length + inline, accepted
}

func (s *sendQueue) admitDestination(slot uint32, to *Destination) reason {
	if to.AH == nil || to.QP > s.maxPeer {
		return refusedNoAH
	}
	s.use(slot, to.AH.tag)
	return s.allows(to.AH.permit.Load(), 0)
}

// allows checks a request of at least one byte against what is known of r.
func (r *Remote) allows(length uint64, rights Access) reason {
	switch {
	case *r == Remote{}:
		return refusedNoRemote
	case !r.covers(length):
		return refusedRange
	case r.Access != 0 && r.Access&rights == 0:
		return refusedRights
	}
	return accepted
}
