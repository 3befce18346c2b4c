package uverbs

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
)

// bareQP is a QP with no device behind it, and regions of every kind:
// writable, writable by the device alone, read-only, closed and of another PD.
func bareQP(transport QPType, readDepth int) (*QP, []*MR) {
	d := &Device{attr: DeviceAttr{Features: FeatureAtomics | FeatureSRD | FeatureSRDRead | FeatureSRDWrite, MaxReadSGEs: 2}}
	d.caps.Transports = map[driver.QPType]driver.Operations{driver.QPType(transport): math.MaxUint32}
	d.ledger.init()
	pd, other := &PD{}, &PD{}
	pd.res.init(d, pd, "PD")
	other.res.init(d, other, "PD")
	qp := &QP{config: QPConfig{Type: transport}, transport: transport.transport(), pd: pd}
	qp.res.init(d, qp, "QP")
	qp.send.init("send", &qp.res, pd, 4, 2, newSlots(qp.transport.Order, 4, 8), new(progress))
	qp.recv.init("receive", &qp.res, pd, 4, 2, newSlots(qp.transport.Order, 4, 8), new(progress))
	qp.send.bareTransfers = qp.transport.BareTransfers
	qp.send.maxMessage.Store(39)
	qp.send.maxInline, qp.send.maxReadSGEs, qp.send.addressing, qp.send.maxPeer = 8, 2, qp.transport.Addressing, max24
	qp.send.providerFast = math.MaxUint32
	qp.send.maxLength.Store(64)
	qp.allowOperations(readDepth)
	var regions []*MR
	for i, allowed := range []permit{pd.permit() | permitRights, pd.permit() | permitWrite | permitPinned, pd.permit() | permitPinned, pd.permit() | permitWrite, 0, other.permit() | permitRights} {
		mr := &MR{tag: tag(i + 1)}
		mr.permit.Store(uint64(allowed))
		regions = append(regions, mr)
	}
	return qp, regions
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// pathRecorder is a provider that tells which of its methods a request came by.
type pathRecorder struct {
	driver.QP
	slots   []uint32
	general bool
}

func (p *pathRecorder) PostSend([]driver.SendWR, bool) error {
	p.general = true
	return nil
}

func (p *pathRecorder) PostSlot(_ *driver.SendWR, slot uint32) error {
	p.slots = append(p.slots, slot)
	return nil
}

// admitsAlone posts one request on a slotted queue, and undoes all but the fast path's receipt.
func admitsAlone(t *testing.T, qp *QP, batch []SendWR) bool {
	s, head, path := &qp.send, qp.send.head, new(pathRecorder)
	qp.provider, qp.slotted, s.limit = path, path, head+1
	n, _ := qp.PostSend(batch...)
	if s.head != head+uint32(n) || n == 1 && !path.general && !slices.Equal(path.slots, []uint32{s.slot(head)}) {
		t.Fatalf("%+v moved the head by %d, and got the slots %v", batch, s.head-head, path.slots)
	}
	if s.head = head; path.general {
		clear(s.receipts)
	}
	return path.slots != nil
}

func TestFastAdmissionAgreesWithTheFullChecks(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	sends, receives, slotted, alone, kinds := 0, 0, 0, 0, map[Opcode]bool{}
	for range 2400 {
		qp, regions := bareQP(pick(random, RC, RC, UC, UD, SRD, SRD, XRCSend, DCInitiator, RawPacket), 0)
		s, r := &qp.send, &qp.recv
		s.sinkExcused, r.sinkExcused = pick(random, 0, permitCPU), pick(random, 0, permitCPU)
		s.allowPaging(random.IntN(2) == 0)
		r.allowPaging(random.IntN(2) == 0)
		qp.allowOperations(random.IntN(2))
		admitSends, admitRecvs := s.admitFast, r.admitFastRecvs
		if !s.ordered {
			admitSends, admitRecvs = s.admitSlotted, r.admitSlottedRecvs
			for i := range s.slots {
				s.slots[i], r.slots[i] = uint32(3*i)&s.mask, uint32(5*i)&r.mask
			}
		}
		addresses := []*AH{nil}
		for _, mr := range regions {
			addresses = append(addresses, &AH{tag: mr.tag + 10})
			addresses[len(addresses)-1].permit.Store(mr.permit.Load() &^ uint64(permitRights))
		}
		slice := func() Slice {
			if random.IntN(4) == 0 {
				return Slice{}
			}
			return Slice{length: pick[uint64](random, 0, 1, 8, 39, 40, 64, 65, 1<<31-1, 1<<31), mr: pick(random, regions...)}
		}
		// Each send ends a batch that begins with the last one accepted.
		var taken []SendWR
		for range 500 {
			s.head, r.head = random.Uint32(), random.Uint32()
			wr := SendWR{
				ID: random.Uint64(), Op: pick(random, Opcode(random.IntN(9)), Opcode(random.IntN(2*int(driver.Opcodes)))), Flags: SendFlags(random.IntN(8)),
				Local: slice(), SGL: pick(random, nil, nil, []Slice{slice()}), Inline: make([]byte, pick(random, 0, 0, 1, 8, 9)),
				To: Destination{AH: pick(random, addresses...), QP: pick[QPN](random, 1, 1, 1<<24)}, SRQ: pick[SRQN](random, 0, 1, 1, 1<<24),
				Remote: Remote{Addr: pick[uint64](random, 0, 0, 4), Len: pick[uint64](random, 0, 7, 8, 64), Key: pick[RKey](random, 0, 1, 1), Access: pick(random, 0, NoAccess, RemoteRead, RemoteWrite, RemoteAtomic)},
			}
			clear(s.overflow)
			clear(s.receipts)
			batch, admit, count := slices.Concat(taken, []SendWR{wr}), admitSends, &slotted
			if !s.ordered && random.IntN(2) == 0 {
				batch, admit, count = []SendWR{wr}, func(batch []SendWR) bool { return admitsAlone(t, qp, batch) }, &alone
			}
			if admit(batch) {
				if !s.ordered {
					*count++
				}
				sends, taken, kinds[wr.Op] = sends+1, []SendWR{wr}, true
				for i := range batch {
					request := s.head + uint32(i)
					slot := s.slot(request)
					fast, tags := s.receipts[slot], s.appendTags(nil, slot)
					if why := s.admit(request, &batch[i]); why != accepted || s.receipts[slot] != fast || !slices.Equal(s.appendTags(nil, slot), tags) {
						t.Fatalf("%+v took the fast path as %+v with %v, but is %+v, %v", batch[i], fast, tags, s.receipts[slot], s.refuse(why))
					}
				}
			} else if !s.ordered && slices.ContainsFunc(s.receipts, func(rec receipt) bool { return rec.op != 0 }) {
				t.Fatalf("%+v left the fast path, but is outstanding", batch)
			}
			recv := RecvWR{ID: wr.ID, Local: wr.Local, SGL: wr.SGL}
			r.minLength = pick[uint32](random, 0, GRHLen)
			if admitRecvs([]RecvWR{recv}) {
				receives++
				fast := r.receipts[r.slot(r.head)]
				if why := r.admitRecv(r.slot(r.head), &recv); why != accepted || r.receipts[r.slot(r.head)] != fast {
					t.Fatalf("%+v took the fast path as %+v, but is %+v, %v", recv, fast, r.receipts[r.slot(r.head)], r.refuse(why))
				}
			}
		}
	}
	if sends < 1000 || receives < 1000 || slotted < 200 || alone < 200 || !kinds[OpFetchAdd] {
		t.Fatalf("only %d sends, %d of them slotted and %d more alone, and %d receives took the fast path", sends, slotted, alone, receives)
	}
}

// PostSend hides its requests from escape analysis. Called directly, what it hands
// them to would move these to the heap if it kept a pointer to or from them.
func TestRequestsDoNotEscape(t *testing.T) {
	qp, regions := bareQP(RC, 1)
	slotted, _ := bareQP(SRD, 0)
	if allocations := testing.AllocsPerRun(10, func() {
		batch := []SendWR{{SGL: []Slice{{mr: regions[0]}}, Inline: []byte{1}}}
		qp.send.admitFast(batch)
		slotted.send.admitSlotted(batch)
		_, _ = slotted.postSlot((*[1]SendWR)(batch))
		if n, _ := qp.postAnySend(batch); n != 0 {
			t.Fatal("a request with no Op was posted")
		}
	}); allocations != 0 {
		t.Fatalf("%v allocations", allocations)
	}
}
