package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func anyPort(t *testing.T) string { return netip.AddrPortFrom(testenv.Addr(t), 0).String() }

// listen runs "udping -listen" until the test ends, and returns its address.
func listen(t *testing.T) string {
	args := []string{"-listen", anyPort(t)}
	output, writer := io.Pipe()
	done := make(chan error, 1)
	go func() {
		err := run(t.Context(), args, writer)
		writer.CloseWithError(err)
		done <- err
	}()
	t.Cleanup(func() { rdmatest.Check(t, <-done) })
	return strings.Fields(rdmatest.Must(bufio.NewReader(output).ReadString('\n'))(t))[2]
}

func ping(t *testing.T, want string, args ...string) {
	t.Helper()
	var out strings.Builder
	rdmatest.Check(t, run(rdmatest.Context(t), args, &out))
	if !regexp.MustCompile("^" + want + "$").MatchString(out.String()) {
		t.Errorf("printed:\n%s\nwant:\n%s", &out, want)
	}
}

// More probes than a queue has slots show that all of them are used again.
func TestProbes(t *testing.T) {
	clock := "the host's"
	if rdmatest.Open(t).Supports(uverbs.FeatureFreeRunningClock) {
		clock = `the adapter's \(free-running\)`
	}
	ping(t, "clock: "+clock+`.*\n(probe \d+: \S+s\n){150}150 answered, 0 lost\nmin \S+, median \S+, max \S+\n`,
		"-count=150", "-interval=0", "-timeout=1m", listen(t))
}

// silent returns the inbox of a listener that answers lookups and nothing else.
func silent(t *testing.T) (*inbox, string) {
	ud := rdmatest.Must(cm.ListenUD(anyPort(t), cm.Options{}))(t)
	t.Cleanup(func() { _ = ud.Close() })
	probes := rdmatest.Must(newInbox(rdmatest.Must(ud.NewQP(nil, uverbs.QPConfig{}))(t)))(t)
	t.Cleanup(func() { _ = probes.Close() })
	go func() { _ = answerLookups(t.Context(), ud) }()
	return probes, ud.LocalAddr().String()
}

func TestLostProbesAreCounted(t *testing.T) {
	_, address := silent(t)
	ping(t, `clock: .*\n(probe \d+: lost\n){150}0 answered, 150 lost\n`, "-count=150", "-interval=0", "-timeout=1ns", address)
}

func TestLateAnswerIsNotTheNextProbes(t *testing.T) {
	probes, address := silent(t)
	ctx := rdmatest.Context(t)
	rdmatest.Check(t, withProber(ctx, address, func(p *prober) error {
		lose := func() {
			if trip, err := p.probe(ctx, 50*time.Millisecond); !errors.Is(err, errLost) {
				t.Fatalf("probe %d: %v, %v", p.number, trip, err)
			}
		}
		lose()
		wc := rdmatest.Must(probes.qp.RecvCQ().Next(ctx))(t)
		to := rdmatest.Must(probes.qp.ReplyTo(wc, probes.datagram(wc)))(t)
		defer to.AH.Close()
		answer := func(number uint64) {
			payload := binary.BigEndian.AppendUint64(nil, number)
			rdmatest.Must(probes.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Inline: payload, To: to}))(t)
			rdmatest.Check(t, probes.qp.Drain(ctx))
		}
		answer(1)
		lose()
		answer(3)
		_, err := p.probe(ctx, time.Minute)
		return err
	}))
}

func TestListenerIgnoresOtherDatagrams(t *testing.T) {
	ctx := rdmatest.Context(t)
	rdmatest.Check(t, withProber(ctx, listen(t), func(p *prober) error {
		qp := p.answers.qp
		port := rdmatest.Must(qp.PD().Device().Port(qp.Config().Port))(t)
		junk := rdmatest.Must(qp.PD().Alloc(int(port.MTU), 0))(t)
		defer junk.Close()
		for _, data := range []uverbs.Slice{{}, junk.All()} {
			rdmatest.Must(qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Local: data, To: p.to}))(t)
		}
		_, err := p.probe(ctx, time.Minute)
		return err
	}))
}

// interrupter cancels a context when the second probe is printed.
type interrupter struct {
	strings.Builder
	cancel context.CancelFunc
}

func (w *interrupter) Write(line []byte) (int, error) {
	if strings.HasPrefix(string(line), "probe 2:") {
		w.cancel()
	}
	return w.Builder.Write(line)
}

func TestInterruptPrintsSummary(t *testing.T) {
	ctx, cancel := context.WithCancel(rdmatest.Context(t))
	defer cancel()
	out := &interrupter{cancel: cancel}
	rdmatest.Check(t, run(ctx, []string{"-interval=0", "-timeout=1m", listen(t)}, out))
	if !strings.Contains(out.String(), "2 answered, 0 lost") {
		t.Errorf("printed:\n%s", out)
	}
}

func TestNoListener(t *testing.T) {
	address := netip.AddrPortFrom(testenv.Addr(t), 1).String()
	if err := run(rdmatest.Context(t), []string{address}, io.Discard); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("got %v", err)
	}
}

func TestBadArguments(t *testing.T) {
	for args, want := range map[string]string{
		"":                  "usage",
		"a:1 b:1":           "usage",
		"-count=0 a:1":      "must be positive",
		"-timeout=0 a:1":    "must be positive",
		"-interval=-1s a:1": "not negative",
	} {
		if err := run(t.Context(), strings.Fields(args), io.Discard); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}
