package cm_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// wantFlushed checks the end of a connection that has one receive posted.
func wantFlushed(t *testing.T, c *cm.Conn) {
	t.Helper()
	for _, err := range []error{errorOf(c.QP().RecvCQ().Next(patient(t))), c.QP().Err()} {
		if !errors.Is(err, uverbs.StatusFlushed) || !errors.Is(err, cm.ErrDisconnected) {
			t.Errorf("got %v, want a flush that names the disconnection", err)
		}
	}
	wantError(t, c.Err(), "connection to", cm.ErrDisconnected, c.RemoteAddr().String())
	wantError(t, awaitEnd(t, c), "connection to", cm.ErrDisconnected)
	equal(t, "the QP's state", must(c.QP().Query())(t).State, uverbs.StateError)
}

func TestDisconnect(t *testing.T) {
	h, ctx := setUp(t), patient(t)
	l := h.listen(t, cm.Options{})
	for name, disconnect := range map[string]func(client, server *cm.Conn) error{
		"client": func(client, _ *cm.Conn) error { return client.Disconnect(ctx) },
		"server": func(_, server *cm.Conn) error { return server.Disconnect(ctx) },
		"twice": func(client, server *cm.Conn) error {
			return errors.Join(client.Disconnect(ctx), client.Disconnect(ctx), server.Disconnect(ctx))
		},
		"both at once": func(client, server *cm.Conn) error {
			return errors.Join(both(ctx, client.Disconnect, server.Disconnect)...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := connect(t, l, l.Addr().String(), cm.Options{})
			must(client.QP().PostRecv(uverbs.RecvWR{}))(t)
			must(server.QP().PostRecv(uverbs.RecvWR{}))(t)
			check(t, disconnect(client, server))
			wantFlushed(t, client)
			wantFlushed(t, server)
			check(t, client.Close())
			wantError(t, client.Err(), "connection to", cm.ErrDisconnected)
		})
	}
}

func TestClose(t *testing.T) {
	client, server := setUp(t).pair(t)
	must(server.QP().PostRecv(uverbs.RecvWR{}))(t)
	check(t, errors.Join(client.Close(), client.Close(), client.Disconnect(patient(t))))
	wantError(t, awaitEnd(t, client), "connection to", net.ErrClosed)
	wantFlushed(t, server)
}

func TestCompletionsOutlastADisconnection(t *testing.T) {
	client, server := setUp(t).pair(t)
	must(server.QP().PostRecv(uverbs.RecvWR{}, uverbs.RecvWR{}))(t)
	last := marked(client.QP(), 7)
	must(client.QP().PostSend(last))(t)
	check(t, client.QP().Drain(patient(t)))
	check(t, client.Disconnect(patient(t)))
	equal(t, "the last message", must(server.QP().RecvCQ().Next(patient(t)))(t).Imm, last.Imm)
	wantFlushed(t, server)
}

// The listener's refusal may come at any point after its reply.
func TestListenerGivesUpAfterAccepting(t *testing.T) {
	h := setUp(t).with(t, uverbs.FeatureConnect)
	l := rdmatest.NewID(t, cmid.Connected)
	check(t, errors.Join(l.Bind(cmid.Addr{AddrPort: netip.AddrPortFrom(h.addr, 7471)}), l.Listen(1)))
	dialled := dial(patient(t), at(h.addr, 7471), nil, cm.Options{})
	request := wantEvent(t, l, cmid.ConnectRequest).Request
	check(t, errors.Join(request.Accept(cmid.Params{QP: 0x4791}), request.Close()))
	if client, err := dialled(); err == nil {
		wantError(t, awaitEnd(t, keep(client, nil)(t)), "connection to", cm.ErrDisconnected)
	} else if !errors.Is(err, syscall.ECONNREFUSED) { // On another CPU, it may even overtake the reply.
		wantError(t, err, "connect", syscall.ECONNABORTED)
	}
}

func TestRemoteAccessErrorEndsBothEnds(t *testing.T) {
	h := setUp(t).with(t, uverbs.FeatureConnect)
	l := h.listen(t, cm.Options{})
	for name, toServer := range map[string]bool{"client writes": true, "server writes": false} {
		t.Run(name, func(t *testing.T) {
			writer, target := connect(t, l, l.Addr().String(), cm.Options{})
			if !toServer {
				writer, target = target, writer
			}
			must(target.QP().PostRecv(uverbs.RecvWR{}))(t)
			readOnly := sideOf(t, target.QP()).MR.Remote()
			forged := uverbs.Remote{Addr: readOnly.Addr, Len: readOnly.Len, Key: readOnly.Key}
			must(writer.QP().PostSend(uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte("x"), Remote: forged}))(t)
			equal(t, "the write", rdmatest.Await(t, writer.QP().SendCQ(), 1)[0].Status, uverbs.StatusRemoteAccess)
			wantError(t, writer.Err(), "connection to", uverbs.StatusRemoteAccess)
			wantError(t, awaitEnd(t, writer), "connection to", uverbs.StatusRemoteAccess)

			// The target has polled nothing.
			ended := awaitEnd(t, target)
			if errors.Is(ended, cm.ErrDisconnected) || !regexp.MustCompile("refused one|wrong key").MatchString(ended.Error()) {
				t.Errorf("the target has %v", ended)
			}
			check(t, errors.Join(writer.Disconnect(patient(t)), target.Disconnect(patient(t))))
			if flush := errorOf(target.QP().RecvCQ().Next(patient(t))); !regexp.MustCompile("flushed.*(refused one|wrong key)").MatchString(fmt.Sprint(flush)) {
				t.Errorf("the target's receive has %v", flush)
			}
		})
	}
}

func TestFailingTheQPEndsTheConnection(t *testing.T) {
	client, server := setUp(t).pair(t)
	must(server.QP().PostRecv(uverbs.RecvWR{}))(t)
	check(t, client.QP().Fail(io.ErrNoProgress))
	wantError(t, awaitEnd(t, client), "connection to", io.ErrNoProgress)
	wantFlushed(t, server)
}
