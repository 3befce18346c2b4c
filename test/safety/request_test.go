//go:build linux

package safety_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// postSilently posts count of the least writes, and polls only when the queue is full.
func postSilently(t *testing.T, s, peer *rdmatest.Side, count, batch int) {
	t.Helper()
	wrs := slices.Repeat([]uverbs.SendWR{leastWrite(s, peer, 0, uverbs.Unsignaled)}, batch)
	ctx := rdmatest.Context(t)
	for posted := 0; posted < count; {
		n, err := s.QP.PostSend(wrs[:min(batch, count-posted)]...)
		posted += n
		if err == nil {
			continue
		}
		wantError(t, err, uverbs.ErrQueueFull)
		wantNoCompletion(t, s.CQ)
		if ctx.Err() != nil {
			t.Fatalf("the queue is stuck after %d requests", posted)
		}
		yield()
	}
}

func TestSilentSendsNeverFillTheQueueForGood(t *testing.T) {
	dev := rdmatest.Open(t)
	for _, depth := range []int{1, 2, 3, 16} {
		for _, batch := range []int{1, depth + 1} {
			a, b := newPair(t, dev, uverbs.QPConfig{SendDepth: depth})
			postSilently(t, a, b, 5*depth+1, batch)
			check(t, a.QP.Drain(rdmatest.Context(t)))
			wantNoCompletion(t, a.CQ)
		}
	}
}

func TestMillionSilentSendsInBoundedMemory(t *testing.T) {
	long(t)
	const rounds, depth = 10, 1024
	dev, transport, each := rdmatest.Open(t), uverbs.UC, 100_000
	if !dev.Supports(uverbs.FeatureUC) {
		// On SRD and iWARP every request has a hidden completion, so fewer make more of those.
		transport, each = rdmatest.Reliable(dev), 2000
	}
	a, b := newPair(t, dev, uverbs.QPConfig{Type: transport, SendDepth: depth})
	before := liveHeap()
	for range rounds {
		postSilently(t, a, b, each, depth/4)
	}
	check(t, a.QP.Drain(rdmatest.Context(t)))
	wantNoCompletion(t, a.CQ)
	// The library sees a completion for every few hundred, and must not keep even those.
	if grown := liveHeap() - before; grown > 32<<10 {
		t.Errorf("the heap grew by %d bytes", grown)
	}
	exchange(t, a, b, 1)
}

func TestSilentFailureIsDelivered(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	good := uverbs.SendWR{ID: 1, Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Local: a.MR.Slice(0, 8), Remote: b.MR.Remote()}
	bad, after := good, good
	bad.ID, after.ID = 2, 3
	bad.Remote.Addr += rdmatest.RegionSize
	refusal := uverbs.StatusRemoteAccess
	if isIWARP(a) { // Only a read waits for the peer, which just hangs up.
		bad.Op, refusal = uverbs.OpRead, uverbs.StatusFlushed
	}
	a.Send(t, good, bad, after)
	wantError(t, rdmatest.Await(t, a.CQ, 1)[0].Err(), refusal, bad.Op.String()+" with ID 2")
	if isSRD(a) { // It fails alone.
		check(t, a.QP.Drain(rdmatest.Context(t)))
	} else {
		wantError(t, rdmatest.Await(t, a.CQ, 1)[0].Err(), uverbs.StatusFlushed, "write with ID 3")
	}
	wantNoCompletion(t, a.CQ)
}

func TestInlineDataIsCopiedByThePost(t *testing.T) {
	var buffer [200]byte
	dev := rdmatest.Open(t)
	maxInline := min(len(buffer), dev.Attr().MaxInline)
	a, b := newPair(t, dev, uverbs.QPConfig{MaxInline: maxInline})
	const text = "a constant, in read-only memory"
	sizes := slices.DeleteFunc([]int{1, 12, 13, 44, 45, 64, maxInline}, func(size int) bool { return size > maxInline })
	room := b.MR.Split(len(buffer))[:len(sizes)+1]
	post := func() {
		for id, slice := range room {
			b.Recv(t, uverbs.RecvWR{ID: uint64(id), Local: slice})
		}
	}
	if isIWARP(a) {
		post()
	}
	want := map[int][]byte{len(text): []byte(text)}
	a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte(text)})
	for _, size := range sizes {
		want[size] = pattern(size, uint8(size))
		must(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Inline: buffer[:copy(buffer[:], want[size])], To: a.Peer}))(t)
		clear(buffer[:])
	}
	if !isIWARP(a) { // Nothing can have been delivered so far.
		post()
	}
	for range room {
		wc := b.Succeed(t)
		wantBytes(t, "message", room[wc.ID].Bytes()[:wc.Len], want[wc.Len])
		delete(want, wc.Len)
		a.Succeed(t)
	}
	if len(want) != 0 {
		t.Errorf("these never arrived: %x", want)
	}
	tooLong := uverbs.SendWR{Op: uverbs.OpSend, Inline: make([]byte, maxInline+1), To: a.Peer}
	wantError(t, errorOf(a.QP.PostSend(tooLong)), uverbs.ErrInlineTooLarge, fmt.Sprint(maxInline))
}

func TestZeroByteRequests(t *testing.T) {
	dev := rdmatest.Open(t)
	for _, op := range []uverbs.Opcode{uverbs.OpSend, uverbs.OpSendImm, uverbs.OpWrite, uverbs.OpWriteImm, uverbs.OpRead} {
		t.Run(op.String(), func(t *testing.T) {
			if op == uverbs.OpSendImm || op == uverbs.OpWriteImm {
				rdmatest.Needs(t, dev, uverbs.FeatureImmediate)
			}
			if op != uverbs.OpSend && op != uverbs.OpSendImm {
				rdmatest.Needs(t, dev, uverbs.FeatureRC) // SRD refuses them.
			}
			a, b := newPair(t, dev, uverbs.QPConfig{})
			for _, wr := range []uverbs.SendWR{
				{},
				{Inline: []byte{}},
				{Local: a.MR.Slice(8, 8), Remote: b.MR.Remote()},
				{SGL: []uverbs.Slice{{}, a.MR.Slice(rdmatest.RegionSize, rdmatest.RegionSize), {}}, Remote: b.MR.Slice(8, 8).Remote()},
			} {
				wr.Op = op
				received := op != uverbs.OpWrite && op != uverbs.OpRead
				if received {
					b.Recv(t, uverbs.RecvWR{})
				}
				a.Send(t, wr)
				if n := a.Succeed(t).Len; n != 0 || received && b.Succeed(t).Len != 0 {
					t.Errorf("%+v moved bytes", wr)
				}
			}
		})
	}
}

// spread returns five entries, of which those whose bit is set in mask cover
// successive parts of mr, and the others are empty in both possible ways.
func spread(mr *uverbs.MR, mask uint) (entries []uverbs.Slice, length int) {
	const part = 100
	for i := range 5 {
		switch {
		case mask>>i&1 != 0:
			entries = append(entries, mr.Slice(length, length+part))
			length += part
		case (mask+uint(i))%2 == 0:
			entries = append(entries, mr.Slice(length, length))
		default:
			entries = append(entries, uverbs.Slice{})
		}
	}
	return entries, length
}

// The queues have room for two entries, so an empty one that counted would be
// refused, and the ConnectX model reads one that reached it as 2 GiB.
func TestEmptyEntriesAnywhereInAList(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{SendSGEs: 2, RecvSGEs: 2})
	for first := range 5 {
		for second := first; second < 5; second++ {
			mask := uint(1<<first | 1<<second)
			from, length := spread(a.MR, mask)
			into, _ := spread(b.MR, mask)
			want := pattern(length, uint8(mask))
			copy(a.MR.Bytes(), want)
			b.Recv(t, uverbs.RecvWR{Local: into[0], SGL: into[1:]})
			a.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Local: from[0], SGL: from[1:]})
			a.Succeed(t)
			wantBytes(t, fmt.Sprintf("send with entries %05b", mask), b.MR.Bytes()[:b.Succeed(t).Len], want)

			if isSRD(a) || first != second && a.PD.Device().Attr().MaxReadSGEs < 2 {
				continue
			}
			clear(a.MR.Bytes()[:length])
			a.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: from[0], SGL: from[1:], Remote: b.MR.Remote()})
			wantBytes(t, fmt.Sprintf("read with entries %05b", mask), a.MR.Bytes()[:a.Succeed(t).Len], want)
		}
	}
}

func TestAddressZeroIsAnAddress(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t, uverbs.FeatureIOVA), uverbs.QPConfig{})
	target := must(b.PD.AllocWithOptions(messageSize, readWrite, uverbs.AllocOptions{ZeroBased: true}))(t)
	var remote uverbs.Remote
	check(t, remote.UnmarshalBinary(must(target.Remote().MarshalBinary())(t)))
	if remote.Addr != 0 || remote != target.Remote() {
		t.Fatalf("got %v, want %v at address 0", remote, target.Remote())
	}
	a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, copy(a.MR.Bytes(), "at zero")), Remote: remote})
	a.Succeed(t)
	wantBytes(t, "region", target.Bytes()[:7], []byte("at zero"))
}

func TestMangledDescriptorsAreRefusedAsTheyAreRead(t *testing.T) {
	s := newSide(t, rdmatest.Open(t), uverbs.QPConfig{})
	type descriptor struct {
		data   []byte
		decode func([]byte) error
	}
	descriptors := map[string]descriptor{"Remote": {must(s.MR.Remote().MarshalBinary())(t), new(uverbs.Remote).UnmarshalBinary}}
	if !isIWARP(s) {
		descriptors["Endpoint"] = descriptor{must(must(s.QP.Endpoint())(t).MarshalBinary())(t), new(uverbs.Endpoint).UnmarshalBinary}
	}
	for name, tt := range descriptors {
		check(t, tt.decode(tt.data))
		for bit := range 8 * len(tt.data) {
			mangled := bytes.Clone(tt.data)
			mangled[bit/8] ^= 1 << (bit % 8)
			if tt.decode(mangled) == nil || tt.decode(tt.data[:bit/8]) == nil {
				t.Fatalf("%s is accepted with bit %d flipped, or cut off there", name, bit)
			}
		}
	}
}

func TestBoundsAndAccessAreCheckedBeforePosting(t *testing.T) {
	a, b := newPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	local, remote := a.MR.Slice(0, 64), b.MR.Remote()
	readable := must(b.PD.Alloc(64, uverbs.RemoteRead))(t).Remote()
	private := must(b.PD.Alloc(64, uverbs.LocalWrite))(t).Remote()
	for name, tt := range map[string]struct {
		wr   uverbs.SendWR
		want error
	}{
		"one byte too long":     {uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: b.MR.Slice(0, 63).Remote()}, uverbs.ErrOutOfRange},
		"an empty Remote":       {uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: b.MR.Slice(0, 0).Remote()}, uverbs.ErrAccess},
		"no right to write":     {uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: readable}, uverbs.ErrAccess},
		"no remote right":       {uverbs.SendWR{Op: uverbs.OpRead, Local: local, Remote: private}, uverbs.ErrAccess},
		"another PD's region":   {uverbs.SendWR{Op: uverbs.OpWrite, Local: b.MR.Slice(0, 64), Remote: remote}, syscall.EINVAL},
		"more slices than room": {uverbs.SendWR{Op: uverbs.OpSend, SGL: []uverbs.Slice{local, local, local}}, uverbs.ErrTooManySGEs},
	} {
		tt.wr.To = a.Peer
		if n, err := a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: remote, To: a.Peer}, tt.wr); n != 1 || !errors.Is(err, tt.want) {
			t.Fatalf("%s: posted %d with %v, want 1 with %v", name, n, err, tt.want)
		}
		a.Succeed(t)
	}
	exchange(t, a, b, 1)
}
