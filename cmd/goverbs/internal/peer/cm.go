package peer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// greeting is each end's first message. It has the length and the turn of perftest's,
// so that perftest answers it, and then exits.
const greeting = "goverbs over cm\x00"

// A CMConn has slots to receive in, and one more to send from.
const (
	slots   = 16
	slotLen = 4096
)

// CMConn is a stream over a QP of the connection manager. It is not one of package
// rdmanet, whose listeners turn perftest away unseen. One goroutine may read while
// another writes.
type CMConn struct {
	// Device and Port are those that the route leads through.
	Device netlink.DeviceIndex
	Port   int

	conn     *cm.Conn
	qp       *uverbs.QP
	mr       *uverbs.MR
	owned    []io.Closer
	unread   bytes.Buffer
	deadline time.Time
}

// MeetCM is Meet through the connection manager. A client dials from source, if that is valid.
func (o Options) MeetCM(ctx context.Context, console cli.Console, source netip.Addr) (*CMConn, error) {
	c := new(CMConn)
	var err error
	if o.IsClient() {
		err = o.dialCM(ctx, c, source)
	} else {
		err = o.acceptCM(ctx, c, console)
	}
	if err != nil {
		_ = c.Close() // The first error says more.
		return nil, err
	}
	return c, nil
}

func (o Options) dialCM(ctx context.Context, c *CMConn, source netip.Addr) error {
	ctx, cancel := answerDue(ctx, o.Timeout)
	defer cancel()
	route, err := cm.Resolve(ctx, o.server, cm.Options{Source: netip.AddrPortFrom(source, 0)})
	if err != nil {
		return err
	}
	if err := c.prepare(route); err != nil {
		return err
	}
	c.conn, err = route.Connect(ctx, nil)
	if err != nil {
		return err
	}
	if err := c.send(ctx, []byte(greeting)); err != nil {
		return err
	}
	if err := c.receive(ctx); err != nil {
		return err
	}
	return c.checkGreeting()
}

func (o Options) acceptCM(ctx context.Context, c *CMConn, console cli.Console) error {
	listener, err := cm.Listen(o.address(o.bind), cm.Options{})
	if err != nil {
		return err
	}
	defer listener.Close()
	fmt.Fprintf(console.Err, "Waiting for a client on %v, through rdma_cm\n", listener.Addr())
	request, err := listener.Next(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := answerDue(ctx, o.Timeout)
	defer cancel()
	if err := c.prepare(request); err != nil {
		return err
	}
	c.conn, err = request.Accept(ctx, nil)
	if err != nil {
		return err
	}
	if err := c.receive(ctx); err != nil {
		return err
	}
	unsent := c.send(ctx, []byte(greeting))
	return cmp.Or(c.checkGreeting(), unsent)
}

func (c *CMConn) checkGreeting() error {
	if sent := c.unread.Next(slotLen); string(sent) != greeting {
		return Stranger("is not goverbs", sent)
	}
	return nil
}

// pending is a cm.Route or a cm.Request.
type pending interface {
	io.Closer
	Device() (*uverbs.Device, error)
	DevicePort() (netlink.DeviceIndex, int)
	NewQP(*uverbs.PD, uverbs.QPConfig) (*uverbs.QP, error)
}

// prepare makes the QP, with a CQ for the reader and one for the writer.
func (c *CMConn) prepare(p pending) error {
	c.owned = append(c.owned, p)
	c.Device, c.Port = p.DevicePort()
	dev, err := p.Device()
	if err != nil {
		return err
	}
	config := uverbs.QPConfig{SendDepth: 1, RecvDepth: slots}
	for _, cq := range []**uverbs.CQ{&config.SendCQ, &config.RecvCQ} {
		*cq, err = dev.NewCQ(uverbs.CQConfig{Depth: slots})
		if err != nil {
			return err
		}
		c.owned = append(c.owned, *cq)
	}
	c.qp, err = p.NewQP(nil, config)
	if err != nil {
		return err
	}
	c.mr, err = c.qp.PD().Alloc((slots+1)*slotLen, uverbs.LocalWrite)
	if err != nil {
		return err
	}
	c.owned = append(c.owned, c.mr)
	for i := range slots {
		if err := c.qp.Recv(uint64(i), c.slot(i, slotLen)); err != nil {
			return err
		}
	}
	return nil
}

func (c *CMConn) slot(i, length int) uverbs.Slice { return c.mr.Slice(i*slotLen, i*slotLen+length) }

// receive adds a message to what is unread.
func (c *CMConn) receive(ctx context.Context) error {
	wc, err := c.qp.RecvCQ().Next(ctx)
	if errors.Is(err, cm.ErrDisconnected) {
		return errGone
	} else if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	c.unread.Write(c.slot(int(wc.ID), wc.Len).Bytes())
	// If the QP has failed, the other receives tell of that once their messages are read.
	_ = c.qp.Recv(wc.ID, c.slot(int(wc.ID), slotLen))
	return nil
}

func (c *CMConn) send(ctx context.Context, message []byte) error {
	out := c.slot(slots, len(message))
	copy(out.Bytes(), message)
	err := c.qp.Send(0, out)
	if err == nil {
		_, err = c.qp.SendCQ().Next(ctx)
	}
	// A peer that has read its last message may leave before the acknowledgement
	// arrives. As with TCP, it is the reader that learns of the end.
	if errors.Is(c.conn.Err(), cm.ErrDisconnected) {
		return nil
	}
	return err
}

func (c *CMConn) Read(p []byte) (int, error) {
	for c.unread.Len() == 0 {
		err := c.receive(context.Background())
		if errors.Is(err, errGone) {
			return 0, io.EOF
		} else if err != nil {
			return 0, err
		}
	}
	return c.unread.Read(p)
}

func (c *CMConn) Write(p []byte) (n int, err error) {
	ctx, cancel := context.WithDeadline(context.Background(), c.deadline)
	defer cancel()
	for message := range slices.Chunk(p, slotLen) {
		if err := c.send(ctx, message); err != nil {
			return n, err
		}
		n += len(message)
	}
	return n, nil
}

// SetWriteDeadline must precede Write.
func (c *CMConn) SetWriteDeadline(t time.Time) error {
	c.deadline = t
	return nil
}

// LocalAddr returns our address, in the type that TCP uses.
func (c *CMConn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.conn.LocalAddr()) }

// Addrs returns the IP addresses of the two ends.
func (c *CMConn) Addrs() (local, remote netip.Addr) {
	return c.conn.LocalAddr().Addr(), c.conn.RemoteAddr().Addr()
}

// Close ends the connection, and wakes a reader.
func (c *CMConn) Close() (err error) {
	if c.conn != nil {
		err = c.conn.Close()
	}
	for _, object := range c.owned {
		err = errors.Join(err, object.Close())
	}
	return err
}
