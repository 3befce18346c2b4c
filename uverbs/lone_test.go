//go:build linux && (amd64 || arm64)

package uverbs

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
)

// twin is one of two devices that are given the same calls, and so the same numbers.
type twin struct {
	name    string
	qp      *QP
	adapter *plainmlx5.QP
	regions []*MR
}

func newTwin(t *testing.T, config QPConfig, memory []byte) *twin {
	plain := plainmlx5.New()
	defer plain.Close()
	dev, err := Open(plain.Name())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = dev.Close() })
	pd, _ := dev.NewPD()
	other, _ := dev.NewPD()
	config.SendCQ, _ = dev.NewCQ(CQConfig{SingleOwner: config.SingleOwner})
	w := &twin{name: plain.Name()}
	if w.qp, err = pd.NewQP(config); err != nil {
		t.Fatal(err)
	}
	w.adapter = plain.QP(uint32(w.qp.Number()))
	for _, r := range []struct {
		pd     *PD
		access Access
	}{{pd, LocalWrite}, {pd, LocalWrite}, {pd, LocalWrite}, {pd, LocalWrite}, {pd, 0}, {other, LocalWrite}} {
		mr, err := r.pd.Register(memory, r.access)
		if err != nil {
			t.Fatal(err)
		}
		w.regions = append(w.regions, mr)
	}
	return w
}

// outcome is all that a program or the adapter can tell of a call.
func (w *twin) outcome(err error) string {
	return strings.ReplaceAll(fmt.Sprint(err), w.name, "")
}

func (w *twin) completeAll() string {
	for send, ok := w.adapter.TakeSend(); ok; send, ok = w.adapter.TakeSend() {
		_ = w.adapter.CompleteSend(send, plainmlx5.Success)
	}
	for recv, ok := w.adapter.TakeRecv(); ok; recv, ok = w.adapter.TakeRecv() {
		_ = w.adapter.CompleteRecv(recv, 1, plainmlx5.Success)
	}
	return ""
}

// poll takes everything, size completions at a time.
func (w *twin) poll(size int) (all []Completion) {
	for wcs := make([]Completion, size); ; {
		n, _ := w.qp.SendCQ().Poll(wcs)
		if n == 0 {
			return all
		}
		all = append(all, wcs[:n]...)
	}
}

func (w *twin) postTyped(wr SendWR) error {
	switch inline := len(wr.Inline) != 0; {
	case wr.Op == OpRecv:
		return w.qp.Recv(wr.ID, wr.Local)
	case wr.Op == OpRead:
		return w.qp.Read(wr.ID, wr.Local, wr.Remote)
	case wr.Op == OpSend && inline:
		return w.qp.SendInline(wr.ID, wr.Inline)
	case wr.Op == OpSend:
		return w.qp.Send(wr.ID, wr.Local)
	case inline:
		return w.qp.WriteInline(wr.ID, wr.Inline, wr.Remote)
	}
	return w.qp.Write(wr.ID, wr.Local, wr.Remote)
}

// postGeneral adds an empty entry, which keeps the request off every fast path.
func (w *twin) postGeneral(wr SendWR) (err error) {
	wr.SGL = []Slice{{}}
	if wr.Op == OpRecv {
		_, err = w.qp.PostRecv(RecvWR{ID: wr.ID, Local: wr.Local, SGL: wr.SGL})
	} else {
		_, err = w.qp.PostSend(wr)
	}
	return err
}

func TestLoneCallsAgreeWithPostSend(t *testing.T) {
	random, memory := rand.New(rand.NewPCG(5, 6)), make([]byte, 128)
	for i := range memory {
		memory[i] = byte(i + 1)
	}
	posted := 0
	for range 100 {
		config := QPConfig{
			Type: pick(random, RC, RC, RC, UC, UD), SendDepth: 5, RecvDepth: 3, RecvSGEs: pick(random, 1, 2),
			MaxInline: pick(random, 12, 64), SingleOwner: pick(random, true, false), ScatterToCQE: pick(random, true, false),
		}
		typed, general := newTwin(t, config, memory), newTwin(t, config, memory)
		both := func(what any, call func(*twin) string) {
			t.Helper()
			got, want := call(typed), call(general)
			a, b := typed.adapter, general.adapter
			if got != want || !bytes.Equal(a.SendRing.Bytes(), b.SendRing.Bytes()) || !bytes.Equal(a.RecvRing.Bytes(), b.RecvRing.Bytes()) {
				t.Fatalf("%+v on %v gave\n%s\n%x, want\n%s\n%x", what, config.Type, got, a.SendRing.Bytes(), want, b.SendRing.Bytes())
			}
		}
		for step := range 400 {
			wr := SendWR{
				ID: random.Uint64(), Op: pick(random, OpSend, OpWrite, OpRead, OpRecv),
				Remote: Remote{
					Addr: random.Uint64(), Key: RKey(random.Uint32()), Len: pick[uint64](random, 0, 0, 8, 128),
					Access: pick(random, 0, 0, RemoteRead, RemoteWrite, NoAccess),
				},
			}
			region, length := random.IntN(len(typed.regions)), pick(random, 0, 1, 8, 9, 16, 17, 28, 29, 40, 65, random.IntN(64))
			inline := (wr.Op == OpSend || wr.Op == OpWrite) && random.IntN(2) == 0
			switch {
			case step == 10:
				both("connect", func(w *twin) string {
					if config.Type == UD {
						return w.outcome(w.qp.Activate())
					}
					return w.outcome(w.qp.Connect(Endpoint{LID: 1}))
				})
			case step == 200, step == 300:
				both("close a region", func(w *twin) string { return w.outcome(w.regions[region].Close()) })
			case random.IntN(8) == 0:
				both("complete", (*twin).completeAll)
				if got, want := typed.poll(1), general.poll(4); !slices.Equal(got, want) {
					t.Fatalf("polled %+v, want %+v", got, want)
				}
			default:
				both(wr, func(w *twin) string {
					wr := wr
					if inline {
						wr.Inline = memory[:length]
					} else {
						wr.Local = w.regions[region].Slice(1, 1+length)
					}
					if w == general {
						return w.outcome(w.postGeneral(wr))
					}
					err := w.postTyped(wr)
					if err == nil {
						posted++
					}
					return w.outcome(err)
				})
			}
		}
	}
	if posted < 5000 {
		t.Errorf("only %d requests were accepted", posted)
	}
}
