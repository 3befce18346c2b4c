package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// offer is the one message, in big-endian order. In an answer its contents mean nothing.
type offer struct {
	Addr uint64
	Key  uverbs.RKey
	Size uint32
}

const offerSize = 16

// link is a QP on which the two ends take turns, so one receive is enough.
type link struct {
	qp    *uverbs.QP
	inbox *uverbs.MR
}

// config lets an offer arrive within its completion, which spares the adapter a write.
var config = uverbs.QPConfig{ScatterToCQE: true}

func newLink(qp *uverbs.QP) (*link, error) {
	inbox, err := qp.PD().Alloc(offerSize, uverbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	l := &link{qp, inbox}
	return l, l.expect()
}

func (l *link) expect() error { return l.qp.Recv(0, l.inbox.All()) }

func (l *link) send(r uverbs.Remote) error {
	message, err := binary.Append(nil, binary.BigEndian, offer{r.Addr, r.Key, uint32(r.Len)})
	if err == nil {
		_, err = l.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: message})
	}
	return err
}

func (l *link) receive(ctx context.Context) (uverbs.Remote, error) {
	wc, err := l.qp.RecvCQ().Next(ctx)
	if err != nil {
		return uverbs.Remote{}, err
	}
	var o offer
	if _, err := binary.Decode(l.inbox.Bytes()[:min(wc.Len, offerSize)], binary.BigEndian, &o); err != nil || wc.Op != uverbs.OpRecv {
		return uverbs.Remote{}, fmt.Errorf("the peer is not rping: got a %v of %d bytes", wc.Op, wc.Len)
	}
	return uverbs.Remote{Addr: o.Addr, Key: o.Key, Len: uint64(o.Size)}, l.expect()
}

// lend offers a region to the server, and waits until that is done with it.
func (l *link) lend(ctx context.Context, mr *uverbs.MR) error {
	if err := l.send(mr.Remote()); err != nil {
		return err
	}
	_, err := l.receive(ctx)
	return err
}

// borrow reads or writes the region that the client offers next, and answers.
func (l *link) borrow(ctx context.Context, post func(uint64, uverbs.Slice, uverbs.Remote) error, buffer *uverbs.MR) error {
	theirs, err := l.receive(ctx)
	if err != nil {
		return err
	}
	if theirs.Len > maxSize {
		return fmt.Errorf("the client offers %d bytes, above the limit of %d", theirs.Len, maxSize)
	}
	if err := post(0, buffer.Slice(0, int(theirs.Len)), theirs); err != nil {
		return err
	}
	if _, err := l.qp.SendCQ().Next(ctx); err != nil {
		return err
	}
	return l.send(uverbs.Remote{})
}

func serve(ctx context.Context, address string, out io.Writer) error {
	listener, err := cm.Listen(address, cm.Options{})
	if err != nil {
		return err
	}
	defer listener.Close()
	fmt.Fprintln(out, "listening at", listener.Addr())
	request, err := listener.Next(ctx)
	if err != nil {
		return err
	}
	defer request.Close()

	// The client sends as soon as it is connected, so the receive comes first.
	qp, err := request.NewQP(nil, config)
	if err != nil {
		return err
	}
	l, err := newLink(qp)
	if err != nil {
		return err
	}
	defer l.inbox.Close()
	buffer, err := qp.PD().Alloc(maxSize, uverbs.LocalWrite)
	if err != nil {
		return err
	}
	defer buffer.Close()
	conn, err := request.Accept(ctx, nil)
	if err != nil {
		return err
	}
	defer conn.Close()

	for pings := 0; ; pings++ {
		err := l.borrow(ctx, qp.Read, buffer)
		if err == nil {
			err = l.borrow(ctx, qp.Write, buffer)
		}
		if errors.Is(err, cm.ErrDisconnected) {
			fmt.Fprintf(out, "served %d pings from %v\n", pings, conn.RemoteAddr())
			return nil
		} else if err != nil {
			return err
		}
	}
}

func ping(ctx context.Context, address string, count uint, size int, validate bool, out io.Writer) error {
	conn, err := cm.Dial(ctx, address, nil, cm.Options{QP: config})
	if err != nil {
		return err
	}
	defer conn.Close()
	l, err := newLink(conn.QP())
	if err != nil {
		return err
	}
	defer l.inbox.Close()
	source, err := conn.QP().PD().Alloc(size, uverbs.RemoteRead)
	if err != nil {
		return err
	}
	defer source.Close()
	sink, err := conn.QP().PD().Alloc(size, uverbs.RemoteWrite)
	if err != nil {
		return err
	}
	defer sink.Close()

	for n := uint(0); count == 0 || n < count; n++ {
		fill(source.Bytes(), n)
		for _, mr := range []*uverbs.MR{source, sink} {
			if err := l.lend(ctx, mr); err != nil {
				return err
			}
		}
		if validate && !bytes.Equal(source.Bytes(), sink.Bytes()) {
			return fmt.Errorf("ping %d came back changed", n)
		}
	}
	fmt.Fprintf(out, "sent %d pings of %d bytes to %v\n", count, size, conn.RemoteAddr())
	return conn.Disconnect(ctx)
}

// fill makes ping n a C string, since rping's server returns it up to its first zero.
func fill(b []byte, n uint) {
	for i := range b {
		b[i] = 'a' + byte((n+uint(i))%26)
	}
	copy(b, fmt.Sprintf("rdma-ping-%d: ", n))
	b[len(b)-1] = 0
}
