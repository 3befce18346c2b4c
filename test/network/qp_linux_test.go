package network

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A link is a connected QP, with a region of four messages.
type link struct {
	*end
	qp    *uverbs.QP
	mr    *uverbs.MR
	round uint8
}

// messageSize is several packets at any MTU.
const messageSize = 3*4096 + 7

// The messages of a region.
const (
	outgoing = iota
	received
	written
	read
	messages
)

func (e *end) newLink(t *testing.T, qp *uverbs.QP) *link {
	t.Helper()
	equal(t, "path MTU", rdmatest.Must(qp.Query())(t).MTU, pathMTUs[e.network.Name])
	mr := rdmatest.Must(qp.PD().Alloc(messages*messageSize, uverbs.LocalWrite|uverbs.RemoteWrite|uverbs.RemoteRead))(t)
	t.Cleanup(func() { _ = mr.Close() }) // After a failure a request may still use it.
	return &link{end: e, qp: qp, mr: mr}
}

func (l *link) message(n int) uverbs.Slice { return l.mr.Slice(n*messageSize, (n+1)*messageSize) }

// transfer has each side write, read and send a message, and checks every byte.
func (l *link) transfer(t *testing.T) {
	t.Helper()
	l.round += 2
	copy(l.message(outgoing).Bytes(), pattern(messageSize, l.round+uint8(*side)))
	rdmatest.Must(l.qp.PostRecv(uverbs.RecvWR{Local: l.message(received)}))(t)
	theirs := func(n int) (remote uverbs.Remote) {
		rdmatest.Check(t, remote.UnmarshalText([]byte(l.swap(t, string(rdmatest.Must(l.message(n).Remote().MarshalText())(t))))))
		return remote
	}
	wrs := []uverbs.SendWR{
		{Op: uverbs.OpWrite, Local: l.message(outgoing), Remote: theirs(written)},
		{Op: uverbs.OpRead, Local: l.message(read), Remote: theirs(outgoing)},
		{Op: uverbs.OpSend, Local: l.message(outgoing)},
	}
	rdmatest.Must(l.qp.PostSend(wrs...))(t)
	for range len(wrs) + 1 {
		rdmatest.Must(l.qp.SendCQ().Next(l.ctx))(t)
	}
	want := pattern(messageSize, l.round+uint8(1-*side))
	for n, how := range map[int]string{received: "received", written: "written", read: "read"} {
		if !bytes.Equal(l.message(n).Bytes(), want) {
			t.Errorf("the bytes %s differ from the other side's", how)
		}
	}
	l.meet(t)
}

// connectPlainly swaps endpoints, and leaves the source address and the MTU to the library.
func (e *end) connectPlainly(t *testing.T, dev *uverbs.Device) *link {
	t.Helper()
	qp := rdmatest.NewSide(t, dev, uverbs.QPConfig{}).QP
	ours := rdmatest.Must(qp.Endpoint())(t)
	equal(t, "GID", ours.GID.Addr(), e.here.WithZone(""))
	var theirs uverbs.Endpoint
	rdmatest.Check(t, theirs.UnmarshalText([]byte(e.swap(t, string(rdmatest.Must(ours.MarshalText())(t))))))
	// A busy host stalls a guest for longer than the default retries last.
	rdmatest.Check(t, qp.ConnectWithOptions(theirs, uverbs.ConnectOptions{Retries: 7}))
	return e.newLink(t, qp)
}

// listenCM listens on the side that does not lead, at an address or on every device.
func (e *end) listenCM(t *testing.T, address string) *cm.Listener {
	t.Helper()
	defer e.meet(t)
	if e.leads {
		return nil
	}
	l := rdmatest.Must(cm.Listen(address, cm.Options{}))(t)
	t.Cleanup(func() { rdmatest.Check(t, l.Close()) })
	return l
}

func (e *end) connectCM(t *testing.T, l *cm.Listener) (*cm.Conn, *link) {
	t.Helper()
	greeting := func(side int) []byte { return fmt.Append(nil, "side ", side) }
	var conn *cm.Conn
	if e.leads {
		conn = rdmatest.Must(cm.Dial(e.ctx, e.at(e.peer), greeting(*side), cm.Options{}))(t)
	} else {
		conn = rdmatest.Must(rdmatest.Must(l.Next(e.ctx))(t).Accept(e.ctx, greeting(*side)))(t)
	}
	t.Cleanup(func() { rdmatest.Check(t, conn.Close()) })
	equal(t, "private data", string(bytes.TrimRight(conn.PrivateData(), "\x00")), string(greeting(1-*side)))
	e.checkAddrs(t, conn.LocalAddr().String(), conn.RemoteAddr().String())
	return conn, e.newLink(t, conn.QP())
}

func playCM(t *testing.T, e *end) {
	conn, link := e.connectCM(t, e.listenCM(t, e.everywhere()))
	link.transfer(t)
	if e.leads {
		rdmatest.Check(t, conn.Disconnect(e.ctx))
	}
	select {
	case <-conn.Done():
	case <-e.ctx.Done():
	}
	if !errors.Is(conn.Err(), cm.ErrDisconnected) {
		t.Errorf("the connection ended with %v", conn.Err())
	}
}

func (e *end) everywhere() string { return fmt.Sprint(":", e.port) }
