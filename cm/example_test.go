package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

func ExampleDial() {
	ctx := context.Background()
	conn, err := cm.Dial(ctx, "192.0.2.1:7471", []byte("hello"), cm.Options{})
	if refusal, ok := errors.AsType[*cm.RejectError](err); ok {
		log.Fatalf("%v: %q", refusal, bytes.TrimRight(refusal.PrivateData, "\x00"))
	} else if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	if err = conn.QP().SendInline(1, []byte("ping")); err == nil {
		_, err = conn.QP().SendCQ().Next(ctx)
	}
	fmt.Println("sent:", err)
}

func ExampleListen() {
	ctx := context.Background()
	serve := func(request *cm.Request) error {
		defer request.Close()
		if !bytes.HasPrefix(request.PrivateData(), []byte("hello")) {
			return request.Reject([]byte("who are you?"))
		}
		// A receive posted now is there for the client's first message.
		qp, err := request.NewQP(nil, uverbs.QPConfig{})
		if err != nil {
			return err
		}
		mr, err := qp.PD().Alloc(4096, uverbs.LocalWrite)
		if err != nil {
			return err
		}
		defer mr.Close()
		if err := qp.Recv(1, mr.All()); err != nil {
			return err
		}
		conn, err := request.Accept(ctx, nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		wc, err := qp.RecvCQ().Next(ctx)
		if err == nil {
			fmt.Printf("%v says %q\n", conn.RemoteAddr(), mr.Bytes()[:wc.Len])
		}
		return err
	}

	listener, err := cm.Listen(":7471", cm.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()
	for {
		request, err := listener.Next(ctx)
		if err != nil {
			log.Print(err)
			return
		}
		go func() {
			if err := serve(request); err != nil {
				log.Print(err)
			}
		}()
	}
}

// One region and one CQ serve every connection. The listener has one address, and
// so one device.
func ExampleRequest_NewQP() {
	const clients, size = 100, 4096
	ctx := context.Background()
	listener, err := cm.Listen("192.0.2.1:7471", cm.Options{})
	exitOn(err)
	request, err := listener.Next(ctx)
	exitOn(err)

	dev, err := request.Device()
	exitOn(err)
	pd, err := dev.NewPD()
	exitOn(err)
	cq, err := dev.NewCQ(uverbs.CQConfig{Depth: 2 * clients})
	exitOn(err)
	mr, err := pd.Alloc(clients*size, uverbs.LocalWrite)
	exitOn(err)

	var conns []*cm.Conn
	for i := range clients {
		if i > 0 {
			request, err = listener.Next(ctx)
			exitOn(err)
		}
		qp, err := request.NewQP(pd, uverbs.QPConfig{SendCQ: cq, SendDepth: 1, RecvDepth: 1})
		exitOn(err)
		err = qp.Recv(uint64(i), mr.Slice(i*size, (i+1)*size))
		exitOn(err)
		conn, err := request.Accept(ctx, nil)
		exitOn(err)
		conns = append(conns, conn)
	}
	for range clients {
		wc, err := cq.Next(ctx)
		exitOn(err)
		fmt.Printf("%v says %q\n", conns[wc.ID].RemoteAddr(), mr.Bytes()[wc.ID*size:][:wc.Len])
		exitOn(conns[wc.ID].Close())
	}
	exitOn(errors.Join(listener.Close(), mr.Close(), cq.Close(), pd.Close()))
}

func ExampleUDConn() {
	ctx := context.Background()
	conn, err := cm.DialUD(ctx, "192.0.2.1:7471", cm.Options{})
	exitOn(err)
	defer conn.Close()
	qp, err := conn.NewQP(nil, uverbs.QPConfig{})
	exitOn(err)

	// The server answers this with Next and Accept.
	server, _, err := conn.Lookup(ctx, "192.0.2.1:7471", nil)
	exitOn(err)
	defer server.AH.Close()
	group, err := conn.Join(ctx, netip.MustParseAddr("233.252.0.1"), cm.JoinOptions{SendOnly: true})
	exitOn(err)

	_, err = qp.PostSend(
		uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("to one"), To: server},
		uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("to all"), To: group.Destination()})
	exitOn(err)
	exitOn(qp.Drain(ctx))
}

func exitOn(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
