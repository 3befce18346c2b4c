package engine

// FaultType says what met a page that is not present. It is made of the bits
// MLX5_PFAULT_* of include/linux/mlx5/device.h.
type FaultType uint8

// The types of page fault. For the first four, the driver finds the addresses in a WQE.
const (
	FaultSRQ         FaultType = 0b000
	FaultSend        FaultType = 0b001 // the source of a send or write
	FaultReceive     FaultType = 0b010
	FaultFetch       FaultType = 0b011 // the destination of a read or atomic
	FaultRemoteRead  FaultType = 0b100
	FaultRemoteWrite FaultType = 0b110
)

// PageFault asks the driver for pages. It answers with [Device.ResumePageFault].
type PageFault struct {
	Type  FaultType
	Token uint32

	Queue uint32 // the QP or SRQ that has the WQE
	Index uint16 // of the WQE

	Key             uint32 // that a peer has named
	Address, Length uint64
}

// Remote reports whether the fault names a range of memory, and no WQE.
func (f PageFault) Remote() bool { return f.Type&FaultRemoteRead != 0 }

// NullKey stands in a Tiled key for memory that is not present.
const NullKey = 0x200

// A stall is the page fault of the request at the head of a send queue. A request
// runs whole, so the requester keeps it even if it is the responder's.
type stall struct {
	at          *Device // nil unless the driver has yet to answer
	token       uint32
	atResponder bool
	unresolved  bool
}

// stalled reports whether q's request awaits the driver of one end.
func (q *qp) stalled(atResponder bool) bool {
	s := &q.stall
	return s.at != nil && s.atResponder == atResponder && s.at.faults.objects[s.token] == q
}

func (q *qp) endStall() {
	if q.stalled(q.stall.atResponder) {
		delete(q.stall.at.faults.objects, q.stall.token)
	}
	q.stall = stall{}
}

// awaitPage raises a fault that q's request has caused at a QP. It reports false
// if that transport cannot wait for a page, or the driver has failed to supply it.
func (q *qp) awaitPage(at *qp, f PageFault) bool {
	atResponder := f.Type&FaultSend == 0
	if !at.Transport.pages(atResponder) || q.stall.unresolved && q.stall.atResponder == atResponder {
		return false
	}
	q.endStall()
	token, err := at.dev.faults.add(q)
	if err != nil {
		return false
	}
	f.Token, q.stall = token, stall{at: at.dev, token: token, atResponder: atResponder}
	at.dev.config.Event(Event{Type: EventPageFault, Page: f})
	return true
}

// pages reports whether one end of a transport can wait for a page. A responder
// needs a requester that will try again.
func (t Transport) pages(responder bool) bool {
	return t == RC || t == XRC || t == DCI || t == DCT || t == UD && !responder
}

// awaitLocalPage is awaitPage for the memory that w itself names.
func (q *qp) awaitLocalPage(w wqe) bool {
	f := PageFault{Type: FaultSend, Queue: q.number, Index: q.sent}
	if operations[w.opcode()].fetches() {
		f.Type = FaultFetch
	}
	return w.opcode() != opUMR && q.awaitPage(q, f)
}

// awaitRemotePage is awaitPage for the memory of q that m names.
func (q *qp) awaitRemotePage(m *message) bool {
	f := PageFault{Type: FaultRemoteWrite, Key: m.remote.key, Address: m.remote.address, Length: m.length}
	if m.right == RemoteRead {
		f.Type = FaultRemoteRead
	}
	return m.from.awaitPage(q, f)
}

// vendorPageFault is libmlx5's MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT.
const vendorPageFault = 0x93

// awaitReceivePage is awaitPage for a receive that q has taken for m. One from q's own
// ring goes back. One from an SRQ cannot: it completes with an error that fails no QP,
// and that the driver must answer by posting it again (mlx5_complete_odp_fault).
func (q *qp) awaitReceivePage(m *message, r receive) bool {
	f := PageFault{Type: FaultReceive, Queue: q.number, Index: r.counter}
	if r.srq != nil {
		f.Type, f.Queue = FaultSRQ, r.srq.number
	}
	switch {
	case !m.from.awaitPage(q, f):
		return false
	case r.srq == nil:
		q.received--
	default:
		e := completion{kind: cqeResponseError}
		cqeVendorSyndrome.Set(e.entry[:], vendorPageFault)
		q.completeReceive(r, &e, aborted)
	}
	return true
}

// ResumePageFault has the request that caused a fault try again. If the fault is not
// resolved, that ends as a wrong key would. A request that has ended meanwhile is no error.
func (d *Device) ResumePageFault(token uint32, resolved bool) {
	d.lock()
	defer d.unlock()
	q := d.faults.objects[token]
	if q == nil {
		return
	}
	delete(d.faults.objects, token)
	q.stall.at, q.stall.unresolved = nil, !resolved
	if q.waiting {
		q.resume()
	}
}
