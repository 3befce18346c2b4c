package uverbs

import "github.com/goverbs/goverbs/internal/driver"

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
	remote Access
	// weakest is the last of RC, UC and UD that has the operation.
	weakest QPType
	feature Features
	// answered says that the operation counts against the read depth.
	answered bool
}

var operations = [driver.Opcodes]operation{
	OpSend:            {shape: shapeSource, weakest: UD},
	OpSendImm:         {shape: shapeSource, weakest: UD},
	OpSendInvalidate:  {shape: shapeSource, weakest: RC},
	OpWrite:           {shape: shapeSource, weakest: UC, remote: RemoteWrite},
	OpWriteImm:        {shape: shapeSource, weakest: UC, remote: RemoteWrite},
	OpRead:            {shape: shapeSink, weakest: RC, remote: RemoteRead, answered: true},
	OpCompareSwap:     {shape: shapeResult, weakest: RC, remote: RemoteAtomic, answered: true, feature: FeatureAtomics},
	OpFetchAdd:        {shape: shapeResult, weakest: RC, remote: RemoteAtomic, answered: true, feature: FeatureAtomics},
	OpAtomicWrite:     {shape: shapeBare, weakest: RC, remote: RemoteWrite, answered: true, feature: FeatureAtomicWrite},
	OpFlush:           {shape: shapeBare, weakest: RC, remote: RemoteFlush, answered: true, feature: FeatureFlush},
	OpLocalInvalidate: {shape: shapeBare, weakest: UC, feature: FeatureWindowType2},
}

const wordSize = 8

// allowOperations works out which operations the QP can post with a read depth.
func (qp *QP) allowOperations(readDepth int) {
	s := &qp.send
	s.mu.Lock()
	defer s.mu.Unlock()
	for op, rule := range operations {
		why := accepted
		switch {
		case rule.shape == 0:
			why = refusedOpcode
		case qp.config.Type > rule.weakest:
			why = refusedTransport
		case !qp.res.dev.Supports(rule.feature),
			Opcode(op) == OpLocalInvalidate && qp.config.Type == UC && !qp.res.dev.caps.InvalidateOnUC:
			why = refusedFeature
		case Opcode(op) == OpLocalInvalidate && !qp.config.Windows:
			why = refusedNoWindows
		case rule.answered && readDepth == 0:
			why = refusedNoReads
		}
		s.refused[op], s.shortcuts[op] = why, shortcut{}
		switch quick := (shortcut{maxLength: s.maxLength.Load(), remote: rule.remote}); {
		case why != accepted, s.datagram, Opcode(op) == OpSendInvalidate:
		case rule.shape == shapeSink:
			s.shortcuts[op] = quick
		case rule.shape == shapeSource:
			quick.maxInline, quick.excused = s.maxInline, uint32(permitWrite)
			s.shortcuts[op] = quick
		}
	}
}

// shortcut is the rule for an operation whose local side is one slice or inline
// bytes. The zero shortcut admits nothing.
type shortcut struct {
	maxLength, maxInline uint32
	// excused is permitWrite if the slice is only read.
	excused uint32
	remote  Access
}

// admitOrdinary is admit for the batches that most programs post all day, in a
// loop that makes no calls. It reports false if a request is unusual or wrong; a
// test holds the two to the same verdicts.
func (s *sendQueue) admitOrdinary(wrs []SendWR) bool {
	for i := range wrs {
		wr := &wrs[i]
		if wr.Op >= Opcode(driver.Opcodes) || len(wr.SGL) != 0 {
			return false
		}
		rule, length, first := &s.shortcuts[wr.Op], wr.Local.length, tag(0)
		switch {
		case len(wr.Inline) == 0:
			mr := wr.Local.mr
			if length-1 >= uint64(rule.maxLength) || permit(mr.permit.Load()|uint64(rule.excused)) != s.permit {
				return false
			}
			first = mr.tag
		case length == 0 && uint64(len(wr.Inline)) <= uint64(rule.maxInline):
			length = uint64(len(wr.Inline))
		default:
			return false
		}
		if rule.remote != 0 && (length-1 > wr.Remote.Len-1 || wr.Remote.Access&rule.remote == 0 && wr.Remote.Access != 0) {
			return false
		}
		request := s.head + uint32(i)
		rec := &s.records[s.slot(request)]
		rec.id, rec.length, rec.next, rec.first = wr.ID, uint32(length), request+1, first
		rec.op, rec.flags, rec.more = wr.Op, wr.Flags, 0
	}
	return true
}

// admit checks a request and writes its record.
func (s *sendQueue) admit(request uint32, wr *SendWR) reason {
	if wr.Op >= Opcode(driver.Opcodes) {
		return refusedOpcode
	}
	if why := s.refused[wr.Op]; why != accepted {
		return why
	}
	rule, slot := &operations[wr.Op], s.slot(request)
	s.records[slot] = record{id: wr.ID, next: request + 1, op: wr.Op, flags: wr.Flags}

	length, why := s.admitLocal(slot, wr, rule.shape)
	if why != accepted {
		return why
	}
	rights := rule.remote
	switch wr.Op {
	case OpCompareSwap, OpFetchAdd, OpAtomicWrite:
		if length = wordSize; wr.Remote.Addr%wordSize != 0 {
			return refusedAtomic
		}
	case OpFlush:
		if length = wr.Remote.Len; length > uint64(s.maxLength.Load()) {
			return refusedTooLong
		}
		if wr.Flags&FlushPersistent != 0 {
			if rights = RemoteFlushPersistent; !s.owner.dev.Supports(FeatureFlushPersistent) {
				return refusedFeature
			}
		}
	case OpLocalInvalidate:
		s.watchWindow(request, s.owner.dev.invalidation(wr.Invalidate))
	default:
	}
	if rights != 0 && length != 0 {
		if why := wr.Remote.allows(length, rights); why != accepted {
			return why
		}
	}
	s.records[slot].length = uint32(length)
	if s.datagram {
		return s.admitDestination(slot, &wr.To)
	}
	return accepted
}

func (s *sendQueue) admitLocal(slot uint32, wr *SendWR, shape shape) (uint64, reason) {
	need := permitWrite
	if shape == shapeSource || shape == shapeBare {
		need = 0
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
	if to.AH == nil || to.QP > max24 {
		return refusedNoAH
	}
	s.use(slot, to.AH.res.tag())
	return s.allows(to.AH.permit.Load(), 0)
}

// allows checks a request of at least one byte against what is known of r.
func (r *Remote) allows(length uint64, rights Access) reason {
	// An unknown length wraps around to the greatest.
	if length-1 > r.Len-1 {
		return refusedRange
	}
	if r.Access != 0 && r.Access&rights == 0 {
		return refusedRights
	}
	return accepted
}
