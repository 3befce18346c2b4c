package uverbstest_test

import (
	"encoding/binary"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/race"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// touchPosted uses a byte that belongs to the device.
//
//go:noinline
func touchPosted(b *byte) { *b++ }

// Each mistake is made in a process of its own, which the detector fails.
func TestMistakesAreReported(t *testing.T) {
	const childVar = "GOVERBS_TEST_MISTAKE"
	if !race.Enabled {
		need.Race.Skip(t)
	}
	for name, c := range map[string]struct {
		op           uverbs.Opcode
		receive, srd bool
	}{
		"send": {op: uverbs.OpSend}, "write": {op: uverbs.OpWrite}, "read": {op: uverbs.OpRead},
		"atomic": {op: uverbs.OpFetchAdd}, "receive": {op: uverbs.OpSend, receive: true},
		"SRD send": {op: uverbs.OpSend, srd: true}, "SRD read": {op: uverbs.OpRead, srd: true}, "SRD receive": {uverbs.OpSend, true, true},
	} {
		t.Run(name, func(t *testing.T) {
			if os.Getenv(childVar) == "" {
				cmd := exec.CommandContext(rdmatest.Context(t), rdmatest.Must(os.Executable())(t), "-test.run=^"+t.Name()+"$")
				cmd.Env = append(cmd.Environ(), childVar+"=1", "GORACE=atexit_sleep_ms=0")
				out, err := cmd.CombinedOutput()
				if text := string(out); err == nil || !strings.Contains(text, "DATA RACE") || !strings.Contains(text, "touchPosted") {
					t.Errorf("the mistake went unreported (%v):\n%s", err, out)
				}
				return
			}
			a, b := connected(t, patient)
			if c.srd {
				a, b = overSRD(t)
			}
			posted := a.MR.Bytes()
			if c.receive {
				posted = b.MR.Bytes()
			}
			// The detector can miss two accesses that come at the very same moment.
			const chances = 20
			for at := 0; at < chances*wordSize; at += wordSize {
				b.Recv(t, uverbs.RecvWR{Local: b.MR.Slice(at, at+wordSize)})
				a.Send(t, uverbs.SendWR{Op: c.op, Local: a.MR.Slice(at, at+wordSize), Remote: b.MR.Remote(), To: a.peer})
				touchPosted(&posted[at])
				a.Succeed(t)
			}
		})
	}
}

// The owner of a region follows a peer's progress in a word, with no completion, and
// changes bytes that the peer is reading. The detector must let that pass.
func TestOneSidedAccessIsNoRace(t *testing.T) {
	const rounds, log, scribbled = 200, 64, 4096
	a, b := connected(t, patient)
	count, ctx := rdmatest.Must(b.MR.Word(0))(t), rdmatest.Context(t)
	var owner sync.WaitGroup
	defer owner.Wait()
	owner.Go(func() {
		for seen := uint64(0); seen < rounds && ctx.Err() == nil; runtime.Gosched() {
			for b.MR.Bytes()[scribbled]++; seen < count.Load(); seen++ {
				if got := binary.BigEndian.Uint64(b.MR.Bytes()[log+seen*wordSize:]); got != seen {
					t.Errorf("entry %d is %d", seen, got)
				}
			}
		}
	})
	word := func(mr *uverbs.MR, at int) uverbs.Slice { return mr.Slice(at, at+wordSize) }
	for i := range rounds {
		a.Send(t,
			uverbs.SendWR{Op: uverbs.OpWrite, Inline: binary.BigEndian.AppendUint64(nil, uint64(i)), Remote: word(b.MR, log+i*wordSize).Remote()},
			uverbs.SendWR{Op: uverbs.OpFetchAdd, Value: 1, Local: word(a.MR, 0), Remote: b.MR.Remote()},
			uverbs.SendWR{Op: uverbs.OpRead, Local: word(a.MR, log), Remote: word(b.MR, scribbled).Remote()})
		for range 3 {
			a.Succeed(t)
		}
	}
}

func TestOneSidedSRDIsNoRace(t *testing.T) {
	a, b := overSRD(t)
	var owner sync.WaitGroup
	owner.Go(func() { b.MR.Bytes()[0]++ })
	for _, op := range []uverbs.Opcode{uverbs.OpRead, uverbs.OpWrite} {
		a.Send(t, uverbs.SendWR{Op: op, Local: a.MR.Slice(0, wordSize), Remote: b.MR.Remote(), To: a.peer})
		a.Succeed(t)
	}
	owner.Wait()
}
