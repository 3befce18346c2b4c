package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

var (
	reliable   = []uverbs.QPType{uverbs.RC}
	connected  = []uverbs.QPType{uverbs.RC, uverbs.UC}
	transports = []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.UD, uverbs.SRD}
)

// each runs a subtest for each of the transports, which skips if the device lacks it.
func each(t *testing.T, types []uverbs.QPType, test func(*testing.T, uverbs.QPType)) {
	t.Helper()
	for _, transport := range types {
		t.Run(transport.String(), func(t *testing.T) { test(t, transport) })
	}
}

func needs(t *testing.T, dev *uverbs.Device, features uverbs.Features) {
	t.Helper()
	rdmatest.Needs(t, dev, features)
}

func isRXE(dev *uverbs.Device) bool { return dev.Info().Driver.String() == "rxe" }

// isIWARP reports whether s is on a network whose completions say only that a request has left.
func isIWARP(s *rdmatest.Side) bool { return rdmatest.IsIWARP(s.PD.Device()) }

// notOnIWARP skips a test there that resets a QP, or has a send wait for its receive.
func notOnIWARP(t *testing.T, s *rdmatest.Side) {
	t.Helper()
	if isIWARP(s) {
		needs(t, s.PD.Device(), uverbs.FeatureConnect)
	}
}

func isSRD(qp *uverbs.QP) bool { return qp.Config().Type == uverbs.SRD }

// withImm returns op, or on a device that has no immediates the same without.
func withImm(s *rdmatest.Side, op uverbs.Opcode) uverbs.Opcode {
	if s.PD.Device().Supports(uverbs.FeatureImmediate) {
		return op
	}
	return map[uverbs.Opcode]uverbs.Opcode{uverbs.OpSendImm: uverbs.OpSend, uverbs.OpWriteImm: uverbs.OpWrite}[op]
}

// isOldRXE reports whether dev may have the gaps of Linux 6.1's rxe that 6.12 has closed.
func isOldRXE(dev *uverbs.Device) bool { return isRXE(dev) && !testenv.KernelAtLeast(6, 12) }

// A link carries messages from a to b, on any transport.
type link struct {
	a, b *rdmatest.Side
	// to and header, the room before a received payload, are zero on a connection.
	to     uverbs.Destination
	header int
	// seed makes every payload differ from the last.
	seed uint8
}

// newSide is of the device's reliable transport, unless config names another.
func newSide(t *testing.T, dev *uverbs.Device, config uverbs.QPConfig) *rdmatest.Side {
	t.Helper()
	if config.Type == 0 {
		config.Type = rdmatest.Reliable(dev)
	}
	return rdmatest.NewSide(t, dev, config)
}

func newLink(t *testing.T, dev *uverbs.Device, config uverbs.QPConfig) *link {
	t.Helper()
	return join(t, newSide(t, dev, config), newSide(t, dev, config), uverbs.ConnectOptions{})
}

func join(t *testing.T, a, b *rdmatest.Side, options uverbs.ConnectOptions) *link {
	t.Helper()
	rdmatest.Join(t, a, b, options)
	l := &link{a: a, b: b, to: a.Peer}
	if a.QP.Config().Type == uverbs.UD {
		l.to, l.header = a.To(t, b), uverbs.GRHLen
	}
	return l
}

// reconnect resets both ends and joins them again, which is cheaper than a new link.
// On iWARP they get new QPs.
func (l *link) reconnect(t *testing.T, options uverbs.ConnectOptions) {
	t.Helper()
	for _, s := range []*rdmatest.Side{l.a, l.b} {
		if isIWARP(s) {
			rdmatest.Check(t, s.QP.Close())
			s.QP = rdmatest.Must(s.PD.NewQP(s.QP.Config()))(t)
		} else {
			rdmatest.Check(t, s.QP.Reset())
		}
	}
	rdmatest.Connect(t, l.a.QP, l.b.QP, options)
}

// fill gives both regions new bytes, and returns copies of them.
func (l *link) fill() (a, b []byte) {
	l.seed += 2
	rdmatest.Fill(l.a.MR.Bytes()[:playground], l.seed)
	rdmatest.Fill(l.b.MR.Bytes()[:playground], l.seed+1)
	return slices.Clone(l.a.MR.Bytes()[:playground]), slices.Clone(l.b.MR.Bytes()[:playground])
}

// playground is the start of a side's region, which tests fill and compare whole.
const playground = 16 << 10

// ping sends one message and checks it. Earlier UC writes have arrived by then.
func (l *link) ping(t *testing.T) {
	t.Helper()
	const id, size = 0x9199, 24
	from, into := l.a.MR.Slice(playground, playground+size), l.b.MR.Slice(playground, playground+l.header+size)
	l.seed++
	rdmatest.Fill(from.Bytes(), l.seed)
	l.b.Recv(t, uverbs.RecvWR{ID: id, Local: into})
	l.a.Send(t, uverbs.SendWR{ID: id, Op: uverbs.OpSend, Local: from, To: l.to})
	expect(t, l.a, done(id, uverbs.OpSend, size))
	expect(t, l.b, done(id, uverbs.OpRecv, into.Len()))
	sameBytes(t, "message", into.Bytes()[l.header:], from.Bytes())
}

// settle returns once the writes of s that have completed have also arrived.
func settle(t *testing.T, s, peer *rdmatest.Side) {
	t.Helper()
	if isIWARP(s) {
		s.Send(t, uverbs.SendWR{Op: uverbs.OpRead, Local: s.MR.Slice(rdmatest.RegionSize-1, rdmatest.RegionSize), Remote: peer.MR.Remote()})
		expect(t, s, done(0, uverbs.OpRead, 1))
	}
}

// outcome is the part of a completion that is the same on every device and network.
type outcome struct {
	ID          uint64
	Status      string
	Op          string
	Len         int
	Flags       uverbs.CompletionFlags
	Imm         uint32
	Invalidated uverbs.RKey
}

func outcomeOf(wc uverbs.Completion) outcome {
	return outcome{wc.ID, wc.Status.String(), wc.Op.String(), wc.Len, wc.Flags &^ uverbs.HasGRH, wc.Imm, wc.Invalidated}
}

func done(id uint64, op uverbs.Opcode, length int) outcome {
	return outcomeOf(uverbs.Completion{ID: id, Op: op, Len: length})
}

func failed(id uint64, op uverbs.Opcode, status uverbs.Status) outcome {
	return outcomeOf(uverbs.Completion{ID: id, Op: op, Status: status})
}

func flushed(id uint64, op uverbs.Opcode) outcome { return failed(id, op, uverbs.StatusFlushed) }

func (o outcome) withImm(imm uint32) outcome {
	o.Flags, o.Imm = uverbs.HasImm, imm
	return o
}

// expect waits for the next completions of a side, which must be want, in order unless on SRD.
func expect(t *testing.T, s *rdmatest.Side, want ...outcome) []uverbs.Completion {
	t.Helper()
	wcs := rdmatest.Await(t, s.CQ, len(want))
	match(t, s.QP, wcs, want...)
	return wcs
}

func match(t *testing.T, qp *uverbs.QP, wcs []uverbs.Completion, want ...outcome) {
	t.Helper()
	var got []outcome
	for _, wc := range wcs {
		got = append(got, outcomeOf(wc))
		if wc.QP != qp.Number() {
			t.Fatalf("%+v is not of QP %d", wc, qp.Number())
		}
		if err := wc.Err(); (err == nil) != (wc.Status == uverbs.StatusSuccess) || err != nil && !errors.Is(err, wc.Status) {
			t.Fatalf("the error of %+v is %v", wc, err)
		}
	}
	if isSRD(qp) {
		byText := func(a, b outcome) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) }
		want, got = slices.SortedFunc(slices.Values(want), byText), slices.SortedFunc(slices.Values(got), byText)
	}
	if !slices.Equal(want, got) {
		t.Fatalf("completions (-want +got):\n%s", cmp.Diff(want, got))
	}
}

// expectNothing checks that no completion is waiting.
func expectNothing(t *testing.T, cq *uverbs.CQ) {
	t.Helper()
	var wcs [4]uverbs.Completion
	if n := rdmatest.Must(cq.Poll(wcs[:]))(t); n != 0 {
		t.Fatalf("unexpected completions: %+v", wcs[:n])
	}
}

// expectEvent passes over other events until want comes.
func expectEvent(t *testing.T, dev *uverbs.Device, want uverbs.Event) {
	t.Helper()
	ctx := rdmatest.Context(t)
	for {
		event, err := dev.NextEvent(ctx)
		if err != nil {
			t.Fatalf("waiting for %v: %v", want, err)
		}
		if event == want {
			return
		}
		t.Logf("passing over %v", event)
	}
}

// expectError checks an error's type and cause, and that its text has the words.
func expectError(t *testing.T, err, cause error, words ...string) {
	t.Helper()
	if !errors.Is(err, cause) {
		t.Fatalf("got error %v, want one that matches %q", err, cause)
	}
	if _, ok := errors.AsType[*uverbs.Error](err); !ok {
		t.Errorf("%q is not a *uverbs.Error", err)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q does not say %q", err, word)
		}
	}
}

// errorOf drops the value from a call's results.
func errorOf[T any](_ T, err error) error { return err }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

func sameBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	t.Fatalf("%s differs from byte %d: got %.8x of %d bytes, want %.8x of %d", what, i, got[i:], len(got), want[i:], len(want))
}

// eventually waits for something that no completion or event announces.
func eventually(t *testing.T, what string, happened func() bool) {
	t.Helper()
	// The context itself has ended already in a cleanup.
	for deadline, _ := rdmatest.Context(t).Deadline(); !happened(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func stateOf(t *testing.T, qp *uverbs.QP) uverbs.QPState {
	t.Helper()
	return rdmatest.Must(qp.Query())(t).State
}

func portOf(t *testing.T, s *rdmatest.Side) uverbs.Port {
	t.Helper()
	return rdmatest.Must(s.PD.Device().Port(s.QP.Config().Port))(t)
}
