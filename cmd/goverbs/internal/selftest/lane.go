package selftest

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/goverbs/goverbs/uverbs"
)

// step is one request of a round. Its ID is its round times steps, plus its step.
type step uint8

const (
	stepSend step = iota
	stepWriteImm
	stepWrite // unsignalled
	stepRead  // of what stepWrite wrote
	stepAdd
	stepRecv      // of the peer's stepSend
	stepRecvWrite // of the peer's stepWriteImm
	steps
)

var stepInfo = [steps]struct {
	name string
	op   uverbs.Opcode
}{
	{"send", uverbs.OpSend}, {"write with immediate", uverbs.OpWriteImm}, {"write", uverbs.OpWrite},
	{"write and read back", uverbs.OpRead}, {"fetch and add", uverbs.OpFetchAdd},
	{"receive", uverbs.OpRecv}, {"receive of a write", uverbs.OpRecvWrite},
}

const (
	// The peer can be one round ahead, so receives are posted for two.
	roundsOpen = 2
	recvDepth  = 2 * roundsOpen
	sendDepth  = 16
	wordSize   = 8
	// addend differs in each byte, so that a wrong byte order shows.
	addend = 0x0102030405060709
)

// lane is one QP and the goroutine that drives it, in rounds. A round ends when
// our requests have completed and the peer's messages have been verified.
type lane struct {
	*end
	index       int
	qp          *uverbs.QP
	mr          *uverbs.MR
	remote      uverbs.Remote
	completions chan uverbs.Completion
	scratch     []byte

	round   uint64
	open    [roundsOpen]roundState
	flushed error
}

type roundState struct {
	pending  [steps]bool
	landings [steps]landing
	// last says that either end has asked to stop after this round.
	last bool
}

func newLane(e *end, index int) (l *lane, err error) {
	l = &lane{end: e, index: index, completions: make(chan uverbs.Completion, sendDepth+recvDepth), scratch: make([]byte, e.plan.Size)}
	access := uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead
	if e.atomics {
		access |= uverbs.RemoteAtomic
	}
	l.mr, err = e.dev.PD.Alloc(l.offset(slots), access)
	if err != nil {
		return nil, err
	}
	l.qp, err = e.dev.PD.NewQP(uverbs.QPConfig{
		SendCQ: e.cqs[index%len(e.cqs)], RecvCQ: e.cqs[index/2%len(e.cqs)],
		SendDepth: sendDepth, RecvDepth: recvDepth, Port: e.dev.Port.Number, Source: e.source,
		ScatterToCQE: index%2 == 0, // Short payloads arrive in two ways, and both need testing.
	})
	if err != nil {
		return nil, err
	}
	for round := range uint64(roundsOpen) {
		if err := l.postReceives(round); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// slot is a part of a lane's region, which is laid out alike at both ends.
type slot int

const (
	slotSend slot = iota
	slotWriteImm
	slotWrite
	slotRead
	// slotTarget is for the peer to write and read back.
	slotTarget
	slotRecv
	slotRecvWrite = slotRecv + roundsOpen
	slots         = slotRecvWrite + roundsOpen
)

// The region starts with the counter that the peer adds to, and our own result.
const counterAt, fetchedAt, slotsAt = 0, wordSize, 2 * wordSize

// offset leaves slots at odd addresses, to exercise unaligned transfers.
func (l *lane) offset(s slot) int { return slotsAt + int(s)*(l.plan.Size+guardLen+1) }

func (l *lane) local(s slot) uverbs.Slice { return l.mr.Slice(l.offset(s), l.offset(s+1)) }

func (s slot) in(round uint64) slot { return s + slot(round%roundsOpen) }

func id(round uint64, s step) uint64 { return round*uint64(steps) + uint64(s) }

func (l *lane) generate(room []byte, fromClient bool, round uint64, s step) []byte {
	return message{l.plan.Seed, l.index, fromClient, round, s}.generate(room, l.plan.Size)
}

func (l *lane) expect(round uint64, s step, room uverbs.Slice, want []byte) {
	landing := &l.open[round%roundsOpen].landings[s]
	landing.room = room.Bytes()
	landing.expect(want)
}

func (l *lane) postReceives(round uint64) error {
	inbox, state := l.local(slotRecv.in(round)), &l.open[round%roundsOpen]
	l.expect(round, stepRecv, inbox, l.generate(l.scratch, !l.client, round, stepSend))
	l.expect(round, stepRecvWrite, l.local(slotRecvWrite.in(round)), l.generate(l.scratch, !l.client, round, stepWriteImm))
	state.pending[stepRecv], state.pending[stepRecvWrite] = true, true
	cut := rand.IntN(inbox.Len())
	message := uverbs.RecvWR{ID: id(round, stepRecv), SGL: []uverbs.Slice{inbox.Slice(0, cut), inbox.Slice(cut, inbox.Len())}}
	write := uverbs.RecvWR{ID: id(round, stepRecvWrite)}
	// Receives of one slice take a path of their own. A write leaves its receive untouched.
	if rand.IntN(2) == 0 {
		message.Local, message.SGL, write.Local = inbox, nil, inbox
	}
	_, err := l.qp.PostRecv(message, write)
	return err
}

// outgoing returns a request that carries a new message: inline, whole, or in two pieces.
func (l *lane) outgoing(s step, from slot) (wr uverbs.SendWR, payload []byte) {
	room := l.local(from)
	payload = l.generate(room.Bytes(), l.client, l.round, s)
	if len(payload) <= l.qp.Config().MaxInline && rand.IntN(2) == 0 {
		return uverbs.SendWR{Inline: payload}, payload
	}
	if rand.IntN(2) == 0 {
		return uverbs.SendWR{Local: room.Slice(0, len(payload))}, payload
	}
	cut := rand.IntN(len(payload))
	return uverbs.SendWR{SGL: []uverbs.Slice{room.Slice(0, cut), room.Slice(cut, len(payload))}}, payload
}

// immediate tells the peer a round's number, and whether it is the last.
func immediate(round uint64, last bool) uint32 {
	if last {
		return uint32(round)<<1 | 1
	}
	return uint32(round) << 1
}

func (l *lane) postSends() (err error) {
	state, last := &l.open[l.round%roundsOpen], l.over(l.round+1)
	state.last = state.last || last
	var all [stepAdd + 1]uverbs.SendWR
	var written []byte
	all[stepSend], _ = l.outgoing(stepSend, slotSend)
	all[stepWriteImm], _ = l.outgoing(stepWriteImm, slotWriteImm)
	all[stepWriteImm].Imm = immediate(l.round, last)
	all[stepWrite], written = l.outgoing(stepWrite, slotWrite)
	all[stepWrite].Flags = uverbs.Unsignaled
	all[stepRead].Local = l.local(slotRead).Slice(0, len(written))
	l.expect(l.round, stepRead, l.local(slotRead), written)
	all[stepAdd] = uverbs.SendWR{Local: l.mr.Slice(fetchedAt, fetchedAt+wordSize), Value: addend}
	binary.NativeEndian.PutUint64(all[stepAdd].Local.Bytes(), ^(l.round * addend))

	wrs := all[:]
	if !l.atomics {
		wrs = all[:stepAdd]
	}
	targets := [...]int{
		stepWriteImm: l.offset(slotRecvWrite.in(l.round)), stepWrite: l.offset(slotTarget), stepRead: l.offset(slotTarget), stepAdd: counterAt,
	}
	for s := range step(len(wrs)) {
		wrs[s].ID, wrs[s].Op, state.pending[s] = id(l.round, s), stepInfo[s].op, s != stepWrite
		if s == stepSend {
			continue
		}
		wrs[s].Remote, err = l.remote.Slice(uint64(targets[s]), l.remote.Len)
		if err != nil {
			return err
		}
	}
	// A lone request and a batch ring the doorbell in different ways.
	for len(wrs) > 0 {
		n, err := l.qp.PostSend(wrs[:1+rand.IntN(len(wrs))]...)
		if err != nil {
			return err
		}
		wrs = wrs[n:]
	}
	return nil
}

func (l *lane) run(ctx context.Context) error {
	for ; ; l.round++ {
		if err := l.postSends(); err != nil {
			return err
		}
		state := &l.open[l.round%roundsOpen]
		for state.pending != [steps]bool{} {
			select {
			case wc := <-l.completions:
				if err := l.complete(wc); err != nil {
					return fmt.Errorf("%s: %w", stepInfo[wc.ID%uint64(steps)].name, err)
				}
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		if l.flushed != nil {
			return explain(cmp.Or(l.qp.Err(), l.flushed))
		}
		if state.last {
			return nil
		}
		if err := l.postReceives(l.round + roundsOpen); err != nil {
			return err
		}
	}
}

// complete checks a completion, and the data that came with it. Competing pollers
// may deliver completions in any order.
func (l *lane) complete(wc uverbs.Completion) error {
	round, s := wc.ID/uint64(steps), step(wc.ID%uint64(steps))
	state := &l.open[round%roundsOpen]
	switch wc.Status {
	case uverbs.StatusSuccess:
	case uverbs.StatusFlushed:
		// The cause may still be on its way, through the other CQ.
		state.pending[s], l.flushed = false, wc.Err()
		return nil
	default:
		return explain(wc.Err())
	}
	if round-l.round >= roundsOpen || !state.pending[s] || wc.Op != stepInfo[s].op {
		return fmt.Errorf("an unexpected completion: %+v", wc)
	}
	state.pending[s] = false
	switch s {
	case stepSend, stepWriteImm:
		return nil // The peer checks these.
	case stepAdd:
		if got, want := binary.NativeEndian.Uint64(l.mr.Bytes()[fetchedAt:]), round*addend; got != want {
			return fmt.Errorf("corrupt data: the counter was %#x, not %#x", got, want)
		}
		l.count(wordSize)
		return nil
	case stepRecvWrite:
		last := wc.Imm == immediate(round, true)
		if wc.Flags&uverbs.HasImm == 0 || !last && wc.Imm != immediate(round, false) {
			return fmt.Errorf("corrupt data: the immediate value is %#x, with flags %v", wc.Imm, wc.Flags)
		}
		state.last = state.last || last
	}
	if err := state.landings[s].verify(wc.Len); err != nil {
		return err
	}
	l.count(wc.Len)
	return nil
}

func explain(err error) error {
	if errors.Is(err, uverbs.StatusRetryExceeded) {
		return fmt.Errorf("a message was lost: %w", err)
	}
	return err
}

func (e *end) count(bytes int) {
	e.operations.Add(1)
	e.bytes.Add(int64(bytes))
}
