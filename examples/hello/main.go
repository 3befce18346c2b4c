// Hello moves data by RDMA between two queue pairs of one device, with a WRITE, a
// READ and a SEND, and verifies each. If the machine has no RDMA device that it can
// use, it says why and uses a simulated one.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"time"

	_ "github.com/goverbs/goverbs/provider/all"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

const size = 64 << 10

func main() {
	name := flag.String("d", "", "the RDMA `device` (default: the first with an active port)")
	flag.Parse()
	if flag.NArg() != 0 {
		fmt.Fprintf(os.Stderr, "hello: unexpected argument %q; name a device with -d\n", flag.Arg(0))
		os.Exit(2)
	}
	if err := run(os.Stdout, *name); err != nil {
		fmt.Fprintln(os.Stderr, "hello:", err)
		os.Exit(1)
	}
}

// side is one end of the connection. In a real program, the other is on another host.
type side struct {
	mr       *uverbs.MR
	cq       *uverbs.CQ
	qp       *uverbs.QP
	endpoint uverbs.Endpoint
}

func newSide(dev *uverbs.Device) (s side, err error) {
	pd, err := dev.NewPD()
	if err != nil {
		return s, err
	}
	if s.mr, err = pd.Alloc(size, uverbs.LocalWrite|uverbs.RemoteWrite|uverbs.RemoteRead); err != nil {
		return s, err
	}
	if s.cq, err = dev.NewCQ(uverbs.CQConfig{}); err != nil {
		return s, err
	}
	if s.qp, err = pd.NewQP(uverbs.QPConfig{Type: uverbs.RC, SendCQ: s.cq, ScatterToCQE: true}); err != nil {
		return s, err
	}
	s.endpoint, err = s.qp.Endpoint()
	return s, err
}

// connect opens a device, and connects two sides on it. The caller closes the device.
func connect(name string) (dev *uverbs.Device, us, peer side, err error) {
	if dev, err = uverbs.Open(name); err != nil {
		return nil, us, peer, err
	}
	if us, err = newSide(dev); err == nil {
		peer, err = newSide(dev)
	}
	if err == nil {
		err = errors.Join(us.qp.Connect(peer.endpoint), peer.qp.Connect(us.endpoint))
	}
	if err != nil {
		return nil, us, peer, errors.Join(err, dev.Close())
	}
	return dev, us, peer, nil
}

// excuse explains the failure to connect on any of the machine's devices.
func excuse(failure error) string {
	devices, err := uverbs.Devices()
	if len(devices) == 0 && (err == nil || errors.Is(err, errors.ErrUnsupported)) {
		return "This machine has no RDMA device."
	}
	return "This machine's RDMA cannot be used: " + failure.Error()
}

func run(out io.Writer, name string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	kind := "device"
	dev, us, peer, err := connect(name)
	// Nothing stands in for a device that was asked for.
	if err != nil && name == "" {
		fmt.Fprintln(out, excuse(err))
		fabric := uverbstest.NewFabric(uverbstest.Config{})
		defer fabric.Close()
		kind = "simulated device"
		dev, us, peer, err = connect(fabric.NewAdapter().Name())
	}
	if err != nil {
		return err
	}
	defer dev.Close() // closes everything made from it
	fmt.Fprintf(out, "Using %s %q, driver %v.\n", kind, dev.Name(), dev.Info().Driver)

	for _, op := range []uverbs.Opcode{uverbs.OpWrite, uverbs.OpRead, uverbs.OpSend} {
		if err := transfer(ctx, op, us, peer); err != nil {
			return err
		}
		fmt.Fprintf(out, "%-5v  %d bytes verified\n", op, size)
	}
	return nil
}

// transfer fills the two buffers with different bytes, and has op make them equal.
func transfer(ctx context.Context, op uverbs.Opcode, us, peer side) error {
	rand.Read(us.mr.Bytes())
	rand.Read(peer.mr.Bytes())
	if err := post(op, us, peer); err != nil {
		return err
	}
	if _, err := us.cq.Next(ctx); err != nil {
		return err
	}
	if op == uverbs.OpSend {
		if _, err := peer.cq.Next(ctx); err != nil {
			return err
		}
	}
	if !bytes.Equal(us.mr.Bytes(), peer.mr.Bytes()) {
		return fmt.Errorf("after the %v, the two buffers differ", op)
	}
	return nil
}

// post starts the transfer. Each request's ID comes back in its completion.
func post(op uverbs.Opcode, us, peer side) error {
	const id = 1
	switch op {
	case uverbs.OpWrite:
		return us.qp.Write(id, us.mr.All(), peer.mr.Remote())
	case uverbs.OpRead:
		return us.qp.Read(id, us.mr.All(), peer.mr.Remote())
	default:
		// A send needs a receive at the peer.
		if err := peer.qp.Recv(id, peer.mr.All()); err != nil {
			return err
		}
		return us.qp.Send(id, us.mr.All())
	}
}
