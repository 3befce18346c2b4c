package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func setUpIWARP(t *testing.T) *host {
	t.Helper()
	h := setUpKernel(t)
	if !h.isIWARP(t) {
		need.SoftIWARP.Skip(t)
	}
	return h
}

func TestIWARPWithC(t *testing.T) {
	h := setUpIWARP(t)
	t.Run("dial", func(t *testing.T) {
		p, address := h.startServer(t, "accept", "reads=2 serves=8 data="+string(pattern(replyRoom)))
		c := keep(cm.Dial(patient(t), address.String(), pattern(requestRoom), cm.Options{ReadDepth: 8, ResponderDepth: 4}))(t)
		equal(t, "the request", p.expect(t, "CONNECT_REQUEST"), report{Event: "CONNECT_REQUEST", Data: pattern(requestRoom), ReadDepth: 4, ResponderDepth: 8})
		equal(t, "the reply", c.PrivateData(), pattern(replyRoom))
		equal(t, "our depths", depthsOf(t, c), depths{8, 2})
		p.expect(t, "QP")
		echo(t, c)
		check(t, c.Disconnect(patient(t)))
		p.finish(t)
	})
	t.Run("accept", func(t *testing.T) {
		l := h.listen(t, cm.Options{})
		p := startPeer(t, "connect", l.Addr(), "reads=8 serves=4 hangup=1 data=hello")
		request := must(l.Next(patient(t)))(t)
		equal(t, "the request", request.PrivateData(), padded([]byte("hello"), requestRoom))
		c := keep(request.Accept(patient(t), []byte("welcome")))(t)
		equal(t, "the reply", p.expect(t, "ESTABLISHED").Data, []byte("welcome"))
		equal(t, "our depths", depthsOf(t, c), depths{4, 8})
		p.expect(t, "QP")
		echo(t, c)
		p.finish(t)
		wantError(t, awaitEnd(t, c), "connection to", cm.ErrDisconnected)
	})
}

// Of the ports that the kernel may choose, TCP has a quarter.
func TestIWARPAvoidsTCPsPorts(t *testing.T) {
	const setting, first, ports = "/proc/sys/net/ipv4/ip_local_port_range", 40000, 200
	h, usual := setUpIWARP(t), must(os.ReadFile(setting))(t)
	check(t, os.WriteFile(setting, fmt.Append(nil, first, first+ports-1), 0))
	t.Cleanup(func() { check(t, os.WriteFile(setting, usual, 0)) })
	for port := uint16(first); port < first+ports; port += 4 {
		keep(net.Listen("tcp", at(h.addr, port)))(t)
	}
	for range 24 {
		client, server := h.pair(t)
		equal(t, "the client's address", client.LocalAddr(), server.RemoteAddr())
	}
	taken := netip.AddrPortFrom(h.addr, first)
	wantError(t, errorOf(cm.Listen(taken.String(), cm.Options{})), "listen", syscall.EADDRINUSE)
	wantError(t, errorOf(cm.Dial(patient(t), at(h.addr, 1), nil, cm.Options{Source: taken})), "connect", syscall.EADDRINUSE)
}

// The kernel waits on after the caller has given up. setUp checks that all is released in the end.
func TestIWARPDialOutlivesItsContext(t *testing.T) {
	h := setUpIWARP(t)
	l := keep(net.Listen("tcp", at(h.addr, 0)))(t)
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	route := keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
	qp := must(route.NewQP(nil, tiny))(t)
	must(qp.PostRecv(uverbs.RecvWR{}))(t)
	connected := start(func() (*cm.Conn, error) { return route.Connect(ctx, nil) })
	keep(l.Accept())(t)
	cancel()
	wantError(t, errorOf(connected()), "connect", context.Canceled)
	equal(t, "the receive", rdmatest.Await(t, qp.RecvCQ(), 1)[0].Status, uverbs.StatusFlushed)
}

func TestIWARPHasNoDatagrams(t *testing.T) {
	_, err := cm.ListenUD(at(setUpIWARP(t).addr, 0), cm.Options{})
	wantError(t, err, "listen", errors.ErrUnsupported, "iWARP lacks datagrams")
}

func TestIWARPRemoteErrorEndsBothEnds(t *testing.T) {
	writer, target := setUpIWARP(t).pair(t)
	readOnly := sideOf(t, target.QP()).MR.Remote()
	forged := uverbs.Remote{Addr: readOnly.Addr, Len: readOnly.Len, Key: readOnly.Key}
	must(writer.QP().PostSend(uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte("x"), Remote: forged}))(t)
	for _, end := range []*cm.Conn{writer, target} {
		if err := awaitEnd(t, end); err == nil {
			t.Errorf("%v has ended for no reason", end)
		}
		equal(t, "the QP's state", must(end.QP().Query())(t).State, uverbs.StateError)
	}
}

// Nobody but a single owner may poll its CQ, as closing the QP does.
func TestIWARPDialOfASingleOwnerClosesItself(t *testing.T) {
	h := setUpIWARP(t)
	l := keep(net.Listen("tcp", at(h.addr, 0)))(t)
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	route := keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
	qp := must(route.NewQP(nil, uverbs.QPConfig{SingleOwner: true}))(t)
	connected := start(func() (*cm.Conn, error) { return route.Connect(ctx, nil) })
	silent := must(l.Accept())(t)
	cancel()
	eventually(t, func() string {
		if stacks := make([]byte, 1<<20); !bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("(*binding).close")) {
			return "the dial does not wait to close its QP"
		}
		return ""
	})
	check(t, silent.Close())
	wantError(t, errorOf(connected()), "connect", context.Canceled)
	if err := errorOf(qp.Query()); !errors.Is(err, os.ErrClosed) {
		t.Errorf("the QP gives %v", err)
	}
}
