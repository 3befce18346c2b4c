package cm_test

import (
	"encoding/binary"
	"errors"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// With no RNR retries, a message that found no receive would fail.
func TestReceivesPostedBeforeConnecting(t *testing.T) {
	strict := cm.Options{RNRRetries: uverbs.NoRetries}
	l := setUp(t).listen(t, strict)
	var sides []*rdmatest.Side
	prepare := func(qp *uverbs.QP) {
		s := sideOf(t, qp)
		s.Recv(t, uverbs.RecvWR{Local: s.MR.Slice(0, 5)})
		sides = append(sides, s)
	}
	route := keep(cm.Resolve(patient(t), l.Addr().String(), strict))(t)
	prepare(must(route.NewQP(nil, uverbs.QPConfig{}))(t))
	client, server := join(t, l, route, func(r *cm.Request) { prepare(must(r.NewQP(nil, uverbs.QPConfig{}))(t)) })
	for i, c := range []*cm.Conn{client, server} {
		must(c.QP().PostSend(uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: []byte("early")}))(t)
		sides[1-i].Succeed(t)
		equal(t, "the message", string(sides[1-i].MR.Bytes()[:5]), "early")
	}
}

func TestNothingIsOpenedUntilItIsNeeded(t *testing.T) {
	h, ctx := setUp(t), patient(t)
	l := h.listen(t, cm.Options{})
	route := keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
	device, port := route.DevicePort()
	equal(t, "the route's device and port", []int{int(device), port}, []int{int(h.Index), 1})
	equal(t, "the route's peer", route.RemoteAddr(), l.Addr())
	equal(t, "the contexts", h.census(t).Contexts, 0)

	mine := must(route.NewQP(must(rdmatest.Open(t).NewPD())(t), uverbs.QPConfig{}))(t)
	before := h.objects(t)
	join(t, l, route, func(request *cm.Request) {
		equal(t, "the request's peer", request.RemoteAddr(), route.LocalAddr())
		equal(t, "the contexts and objects", []int{h.census(t).Contexts, h.objects(t)}, []int{1, before})
		if must(request.Device())(t) == mine.PD().Device() {
			t.Error("the caller's device has become the shared one")
		}
	})
}

func TestCallersOwnObjects(t *testing.T) {
	h := setUp(t)
	l, dev := h.listen(t, cm.Options{}), rdmatest.Open(t, uverbs.FeatureSRQ)
	pd := must(dev.NewPD())(t)
	sends, receives := must(dev.NewCQ(uverbs.CQConfig{}))(t), must(dev.NewCQ(uverbs.CQConfig{}))(t)
	srq := must(pd.NewSRQ(uverbs.SRQConfig{Depth: 4}))(t)
	config := uverbs.QPConfig{SendCQ: sends, RecvCQ: receives, SRQ: srq, SendDepth: 7, MaxInline: 70}
	// The second round shows that the first has closed none of them.
	for range 2 {
		route := keep(cm.Resolve(patient(t), l.Addr().String(), cm.Options{}))(t)
		must(route.NewQP(pd, config))(t)
		client, server := join(t, l, route, func(r *cm.Request) { must(r.NewQP(pd, config))(t) })
		equal(t, "the contexts", h.census(t).Contexts, 1)
		if got := server.QP().Config(); server.QP().PD() != pd || got.SendDepth != 7 || got.MaxInline != 70 {
			t.Errorf("the QP has %+v", got)
		}
		must(srq.PostRecv(uverbs.RecvWR{ID: 9}))(t)
		must(client.QP().PostSend(uverbs.SendWR{Op: uverbs.OpSend}))(t)
		check(t, rdmatest.Await(t, sends, 1)[0].Err())
		if wc := rdmatest.Await(t, receives, 1)[0]; wc.Err() != nil || wc.ID != 9 || wc.QP != server.QP().Number() {
			t.Errorf("the receive is %+v", wc)
		}
		check(t, errors.Join(client.Close(), server.Close()))
	}
	check(t, errors.Join(srq.Close(), sends.Close(), receives.Close(), pd.Close()))
}

func TestUnsuitableQP(t *testing.T) {
	l := setUp(t).listen(t, cm.Options{})
	route := keep(cm.Resolve(patient(t), l.Addr().String(), cm.Options{}))(t)
	for field, config := range map[string]uverbs.QPConfig{"Type": {Type: uverbs.UD}, "Port": {Port: 2}, "SendDepth": {SendDepth: -1}} {
		wantError(t, errorOf(route.NewQP(nil, config)), "create QP for", syscall.EINVAL, field)
	}
	must(route.NewQP(nil, uverbs.QPConfig{}))(t)
	wantError(t, errorOf(route.NewQP(nil, uverbs.QPConfig{})), "create QP for", syscall.EINVAL, "already")
	client, server := join(t, l, route, func(*cm.Request) {})
	check(t, route.Close())
	wantError(t, errorOf(route.Connect(patient(t), nil)), "connect", net.ErrClosed)
	exchange(t, client, server)
}

// The package fails the QP from a goroutine of its own, which the race detector
// must find harmless while the owner posts and polls.
func TestSingleOwner(t *testing.T) {
	l := setUp(t).listen(t, cm.Options{})
	route := keep(cm.Resolve(patient(t), l.Addr().String(), cm.Options{}))(t)
	qp := must(route.NewQP(nil, uverbs.QPConfig{SingleOwner: true}))(t)
	client, server := join(t, l, route, func(*cm.Request) {})
	exchange(t, client, server)

	s, ctx := sideOf(t, qp), patient(t)
	s.Recv(t, uverbs.RecvWR{})
	disconnected := start(func() (any, error) { return nil, server.Disconnect(ctx) })
	for flushed := false; !flushed; {
		s.Send(t, uverbs.SendWR{Op: uverbs.OpWrite})
		for sent := false; !sent; {
			wc := rdmatest.Await(t, s.CQ, 1)[0]
			sent, flushed = wc.Op == uverbs.OpWrite, flushed || wc.Op == uverbs.OpRecv
		}
	}
	must(disconnected())(t)
	wantError(t, awaitEnd(t, client), "connection to", cm.ErrDisconnected)
}

func TestSharedDevice(t *testing.T) {
	h := setUp(t)
	a, b := h.pair(t)
	c, d := h.pair(t)
	shared := a.QP().PD().Device()
	equal(t, "the contexts", h.census(t).Contexts, 1)
	if d.QP().PD().Device() != shared || a.QP().PD() == b.QP().PD() {
		t.Error("connections must share the device, and not the PD")
	}
	check(t, errors.Join(a.Close(), b.Close()))
	exchange(t, c, d)

	mr := must(c.QP().PD().Alloc(64, 0))(t)
	check(t, errors.Join(c.Close(), d.Close()))
	equal(t, "the contexts while a region is left", h.census(t).Contexts, 1)
	check(t, mr.Close())
	equal(t, "the contexts after it", h.census(t).Contexts, 0)
	if _, err := shared.NewPD(); !errors.Is(err, os.ErrClosed) {
		t.Errorf("the unused device says %v", err)
	}

	a, b = h.pair(t)
	exchange(t, a, b)
	// A caller who closes it anyway loses only the connections that exist.
	check(t, a.QP().PD().Device().Close())
	c, d = h.pair(t)
	exchange(t, c, d)
}

func TestNewPD(t *testing.T) {
	h := setUp(t)
	for _, device := range []string{h.Name, h.addr.String()} {
		pd := must(cm.NewPD(device))(t)
		for range 2 {
			client, server := h.pair(t)
			if client.QP().PD().Device() != pd.Device() || server.QP().PD().Device() != pd.Device() {
				t.Errorf("the PD of %q is not on the connections' device", device)
			}
			check(t, errors.Join(client.Close(), server.Close()))
		}
		equal(t, "the contexts while the PD is open", h.census(t).Contexts, 1)
		check(t, pd.Close())
		equal(t, "the contexts after it", h.census(t).Contexts, 0)
	}
	wantError(t, errorOf(cm.NewPD("absent0")), "open device", uverbs.ErrNoDevice, "absent0")
}

func TestOneRegionAndOneCQServeAHundred(t *testing.T) {
	const count, slot = 100, 8
	h, ctx := setUp(t), patient(t)
	l := h.listen(t, cm.Options{})
	first := keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
	dev := must(first.Device())(t)
	pd := keep(dev.NewPD())(t)
	cq, mr := keep(dev.NewCQ(uverbs.CQConfig{Depth: 4 * count}))(t), keep(pd.Alloc(count*slot, uverbs.LocalWrite))(t)
	check(t, first.Close())
	config := uverbs.QPConfig{SendCQ: cq, SendDepth: 1, RecvDepth: 1}

	type link struct{ client, server *cm.Conn }
	links := map[int]link{}
	talk := func(round uint64) {
		for i, link := range links {
			must(link.server.QP().PostRecv(uverbs.RecvWR{ID: uint64(i), Local: mr.Slice(i*slot, (i+1)*slot)}))(t)
			must(link.client.QP().PostSend(uverbs.SendWR{Op: uverbs.OpSend, Inline: binary.BigEndian.AppendUint64(nil, round+uint64(i))}))(t)
		}
		for _, wc := range rdmatest.Await(t, cq, 2*len(links)) {
			if check(t, wc.Err()); wc.Op == uverbs.OpRecv {
				equal(t, "the receiving QP", wc.QP, links[int(wc.ID)].server.QP().Number())
				equal(t, "the message", binary.BigEndian.Uint64(mr.Bytes()[wc.ID*slot:]), round+wc.ID)
			}
		}
	}
	for i := range count {
		route := must(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
		must(route.NewQP(pd, config))(t)
		client, server := join(t, l, route, func(r *cm.Request) { must(r.NewQP(pd, config))(t) })
		links[i] = link{client, server}
	}
	equal(t, "the contexts", h.census(t).Contexts, 1)
	// Each of the 200 ends is waiting for an event.
	if n := threads(); n > count/2 {
		t.Errorf("the process has %d threads", n)
	}
	for round, closing := range slices.Collect(slices.Chunk(sequence(count), count/4)) {
		talk(uint64(round) * 1000)
		for _, i := range closing {
			// This leaves a completion in the CQ, which must go with its QP.
			must(links[i].client.QP().PostSend(uverbs.SendWR{Op: uverbs.OpWrite}))(t)
			check(t, errors.Join(links[i].client.Close(), links[i].server.Close()))
			delete(links, i)
		}
	}
	equal(t, "the completions left", must(cq.Poll(make([]uverbs.Completion, 1)))(t), 0)
}

// sequence returns the numbers below n, which 7 must not divide, out of order.
func sequence(n int) (numbers []int) {
	for i := range n {
		numbers = append(numbers, i*7%n)
	}
	return numbers
}

func TestOptionsDescribeTheQP(t *testing.T) {
	l := setUp(t).listen(t, cm.Options{QP: uverbs.QPConfig{RecvDepth: 5}})
	client, server := connect(t, l, l.Addr().String(), cm.Options{QP: uverbs.QPConfig{MaxInline: 80}})
	equal(t, "the client's inline bytes", client.QP().Config().MaxInline, 80)
	equal(t, "the server's receives", server.QP().Config().RecvDepth, 5)

	shared := keep(client.QP().PD().Device().NewCQ(uverbs.CQConfig{}))(t)
	if client, _ = connect(t, l, l.Addr().String(), cm.Options{QP: uverbs.QPConfig{SendCQ: shared}}); client.QP().RecvCQ() != shared {
		t.Error("the QP has another CQ")
	}
	foreign := must(rdmatest.Open(t).NewCQ(uverbs.CQConfig{}))(t)
	_, err := cm.Dial(patient(t), l.Addr().String(), nil, cm.Options{QP: uverbs.QPConfig{SendCQ: foreign}})
	wantError(t, err, "create QP for", syscall.EINVAL, "another")
}
