//go:build linux

package safety_test

import (
	"cmp"
	"encoding/json"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	"github.com/goverbs/goverbs/uverbs"
)

func TestOverrunIsAStickyError(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureOverrun)
	cq := must(dev.NewCQ(uverbs.CQConfig{Depth: 4}))(t)
	a, b := newSide(t, dev, uverbs.QPConfig{SendCQ: cq}), newSide(t, dev, uverbs.QPConfig{})
	join(t, a, b)
	l := newLoan(t, a.PD)
	a.Send(t, slices.Repeat([]uverbs.SendWR{{Op: uverbs.OpWrite, Local: l.Slice(0, 8), Remote: b.MR.Remote()}}, cq.Depth()+8)...)
	if event := awaitEvent(t, dev, uverbs.EventCQError); event.CQ != cq {
		t.Errorf("the event is about CQ %p, want %p", event.CQ, cq)
	}
	for range 2 {
		wantError(t, errorOf(cq.Poll(make([]uverbs.Completion, 1))), uverbs.ErrOverrun, "deeper CQ")
		wantError(t, waitOne(rdmatest.Context(t), cq), uverbs.ErrOverrun)
		wantError(t, a.QP.Drain(rdmatest.Context(t)), uverbs.ErrOverrun)
	}

	l.wantHeldBy(t, nameOf(a.QP))
	check(t, a.QP.Close())
	l.awaitRelease(t)
	check(t, cq.Close())
	a, b = newPair(t, dev, uverbs.QPConfig{})
	exchange(t, a, b, 1)
}

func TestCompletionsDoNotOutliveTheirQP(t *testing.T) {
	dev := rdmatest.Open(t)
	cq := must(dev.NewCQ(uverbs.CQConfig{}))(t)
	config := uverbs.QPConfig{SendCQ: cq}
	kept, keptPeer := newPair(t, dev, config)
	closed, peer := newSide(t, dev, config), newSide(t, dev, smallQP)
	join(t, closed, peer)
	const count = 4
	for id := range uint64(count) {
		peer.Recv(t, uverbs.RecvWR{})
		closed.Send(t, uverbs.SendWR{ID: 999, Op: uverbs.OpSend})
		kept.Send(t, leastWrite(kept, keptPeer, id, 0))
		peer.Succeed(t)
	}
	check(t, closed.QP.Close())
	newSide(t, dev, config) // It takes over the closed QP's place.
	wantSuccesses(t, kept, count)
}

// breakConnection checks what must follow once cut has made the peer unreachable:
// one request reports why, all others are flushed, and their memory is let go.
func breakConnection(t *testing.T, a *rdmatest.Side, target uverbs.Remote, cut func()) (cause uverbs.Status) {
	t.Helper()
	l := newLoan(t, a.PD)
	write := uverbs.SendWR{Op: uverbs.OpWrite, Local: l.Slice(0, 64), Remote: target}
	a.Send(t, write)
	a.Succeed(t)
	a.Recv(t, uverbs.RecvWR{ID: 1, Local: l.all()})
	cut()

	silent := write
	write.ID, silent.ID, silent.Flags = 2, 3, uverbs.Unsignaled
	a.Send(t, write, silent)
	if isSRD(a) { // Each request fails alone, and the receive is left to the program.
		for _, wc := range rdmatest.Await(t, a.CQ, 2) {
			cause = cmp.Or(cause, wc.Status)
			wantError(t, wc.Err(), cause)
		}
		l.wantHeldBy(t, nameOf(a.QP))
		check(t, a.QP.Fail(cause))
		wantError(t, rdmatest.Await(t, a.CQ, 1)[0].Err(), uverbs.StatusFlushed, "receive with ID 1")
		l.awaitRelease(t)
		return cause
	}
	results := map[uint64]uverbs.Status{}
	for _, wc := range rdmatest.Await(t, a.CQ, 3) {
		results[wc.ID] = wc.Status
	}
	wantError(t, results[1], uverbs.StatusFlushed)
	wantError(t, results[3], uverbs.StatusFlushed)
	a.Recv(t, uverbs.RecvWR{ID: 4, Local: l.all()})
	wantError(t, rdmatest.Await(t, a.CQ, 1)[0].Err(), uverbs.StatusFlushed, "receive with ID 4")
	wantNoCompletion(t, a.CQ)
	check(t, l.Close())
	if !isIWARP(a) {
		wantError(t, a.QP.Err(), results[2])
	}
	return results[2]
}

// impatient gives up in about a second, and only the loss of a packet starts the count.
var impatient = uverbs.ConnectOptions{AckTimeout: 130 * time.Millisecond}

type introduction struct {
	Endpoint uverbs.Endpoint
	Region   uverbs.Remote
}

// meet connects s to the process at the other end of a stream, and returns the
// peer's region once both are ready.
func meet(t *testing.T, s *rdmatest.Side, r io.Reader, w io.Writer, options uverbs.ConnectOptions) uverbs.Remote {
	t.Helper()
	var peer introduction
	in, out := json.NewDecoder(r), json.NewEncoder(w)
	check(t, out.Encode(introduction{must(s.QP.Endpoint())(t), s.MR.Remote()}))
	check(t, in.Decode(&peer))
	if to := peer.Endpoint; isSRD(s) {
		check(t, s.QP.Activate())
		s.Peer = uverbs.Destination{AH: must(s.PD.NewAH(to.Path()))(t), QP: to.QP, QKey: to.QKey}
	} else {
		check(t, s.QP.ConnectWithOptions(to, options))
	}
	check(t, out.Encode("ready"))
	check(t, in.Decode(new(string)))
	return peer.Region
}

// invitation is an introduction on iWARP.
type invitation struct {
	Address string
	Region  uverbs.Remote
}

// invite and visit are the two ends of meet on iWARP, where s gets another QP.
func invite(t *testing.T, s *rdmatest.Side, w io.Writer) {
	t.Helper()
	listener := must(cm.Listen(net.JoinHostPort(testenv.Addr(t).String(), "0"), cm.Options{}))(t)
	defer listener.Close()
	check(t, json.NewEncoder(w).Encode(invitation{listener.Addr().String(), s.MR.Remote()}))
	request := must(listener.Next(rdmatest.Context(t)))(t)
	s.QP = must(request.NewQP(s.PD, uverbs.QPConfig{SendCQ: s.CQ}))(t)
	conn := must(request.Accept(rdmatest.Context(t), nil))(t)
	t.Cleanup(func() { check(t, conn.Close()) })
}

func visit(t *testing.T, s *rdmatest.Side, r io.Reader) uverbs.Remote {
	t.Helper()
	var peer invitation
	check(t, json.NewDecoder(r).Decode(&peer))
	route := must(cm.Resolve(rdmatest.Context(t), peer.Address, cm.Options{}))(t)
	s.QP = must(route.NewQP(s.PD, uverbs.QPConfig{SendCQ: s.CQ}))(t)
	conn := must(route.Connect(rdmatest.Context(t), nil))(t)
	t.Cleanup(func() { check(t, conn.Close()) })
	return peer.Region
}

func TestKilledPeer(t *testing.T) {
	a := newSide(t, rdmatest.Open(t), uverbs.QPConfig{})
	if *role != "" {
		if isIWARP(a) {
			invite(t, a, os.Stderr)
		} else {
			meet(t, a, os.Stdin, os.Stderr, impatient)
		}
		must(io.Copy(io.Discard, os.Stdin))(t)
		return
	}
	args := again(t, "peer")
	peer := exec.CommandContext(rdmatest.Context(t), args[0], args[1:]...)
	r, w := must(peer.StderrPipe())(t), must(peer.StdinPipe())(t)
	check(t, peer.Start())
	kill := func() {
		check(t, peer.Process.Kill())
		if err := peer.Wait(); peer.ProcessState.Exited() {
			t.Fatalf("the peer ended by itself: %v", err)
		}
	}
	if isIWARP(a) {
		cause := breakConnection(t, a, visit(t, a, r), func() {
			kill()
			eventually(t, "TCP to tell", func() bool { return a.QP.Err() != nil })
		})
		wantError(t, cause, uverbs.StatusFlushed)
		wantError(t, a.QP.Err(), cm.ErrDisconnected)
		return
	}
	if cause := breakConnection(t, a, meet(t, a, r, w, impatient), kill); isSRD(a) {
		wantError(t, cause, uverbs.StatusRemoteInvalidRequest)
	} else {
		wantError(t, cause, uverbs.StatusRetryExceeded, "peer is gone")
	}

	check(t, a.QP.Reset())
	b := newSide(t, a.PD.Device(), uverbs.QPConfig{})
	join(t, a, b)
	exchange(t, a, b, 1)
}

// spare names a Soft-RoCE device and its interface, which a test may ruin.
const spare = "spare"

func openSpare(t *testing.T) *uverbs.Device {
	run(t, "ip", "link", "add", spare, "up", "type", "dummy")
	t.Cleanup(func() {
		run(t, "ip", "link", "delete", spare)
		eventually(t, "the device to follow its interface", func() bool { return !exists("/sys/class/infiniband/" + spare) })
	})
	run(t, "ip", "address", "add", "198.51.100.1/24", "dev", spare)
	run(t, "rdma", "link", "add", spare, "type", "rxe", "netdev", spare)
	awaitActive(t, spare)
	dev := must(uverbs.Open(spare))(t)
	t.Cleanup(func() { check(t, dev.Close()) })
	return dev
}

func exists(path string) bool { return errorOf(os.Stat(path)) == nil }

// switchedDevice returns a device whose link the test controls. An interface
// that goes down loses addresses, so for rxe it is a new one.
func switchedDevice(t *testing.T) (dev *uverbs.Device, setLink func(up bool)) {
	testenv.Guest(t)
	dev = rdmatest.Open(t, uverbs.FeatureConnect)
	if isRxe(dev) {
		return openSpare(t), func(up bool) {
			run(t, "ip", "link", "set", spare, map[bool]string{true: "up", false: "down"}[up])
		}
	}
	model := must(remote.Open(dev.Name()))(t)
	t.Cleanup(func() {
		check(t, model.SetLink(1, true))
		awaitActive(t, dev.Name())
	})
	return dev, func(up bool) { check(t, model.SetLink(1, up)) }
}

// awaitActive waits until a device's first port is up.
func awaitActive(t *testing.T, name string) {
	t.Helper()
	port := filepath.Join("/sys/class/infiniband", name, "ports/1")
	eventually(t, name+" to become active", func() bool {
		state, _ := os.ReadFile(port + "/state")
		return string(state) == "4: ACTIVE\n"
	})
}

func TestLinkDown(t *testing.T) {
	dev, setLink := switchedDevice(t)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{})
	rdmatest.Connect(t, a.QP, b.QP, impatient)
	source := must(a.QP.Endpoint())(t).GID
	cause := breakConnection(t, a, b.MR.Remote(), func() {
		setLink(false)
		if event := awaitEvent(t, dev, uverbs.EventPortError); event.Port != 1 {
			t.Errorf("got %v, want port 1", event)
		}
	})
	// Without a route, rxe fails the QP at once, and may flush even the request that
	// found none (sw/rxe/rxe_req.c).
	if !isRxe(dev) || cause != uverbs.StatusLocalOperation && cause != uverbs.StatusFlushed {
		wantError(t, cause, uverbs.StatusRetryExceeded)
	}

	setLink(true)
	awaitEvent(t, dev, uverbs.EventPortActive)
	eventually(t, "the address to return", func() bool {
		check(t, a.QP.Reset())
		endpoint, err := a.QP.Endpoint()
		return err == nil && endpoint.GID == source
	})
	check(t, b.QP.Reset())
	join(t, a, b)
	exchange(t, a, b, 1)
}
