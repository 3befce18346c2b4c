package container

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

func anyPort(addr netip.Addr) string { return netip.AddrPortFrom(addr, 0).String() }

func sideOf(t *testing.T, conn *cm.Conn) *rdmatest.Side {
	t.Helper()
	qp := conn.QP()
	mr := rdmatest.Must(qp.PD().Alloc(rdmatest.RegionSize, uverbs.LocalWrite|uverbs.RemoteWrite))(t)
	return &rdmatest.Side{PD: qp.PD(), CQ: qp.Config().SendCQ, QP: qp, MR: mr}
}

// connect moves data through cm and then through rdmanet, from addr to itself.
func connect(t *testing.T, addr netip.Addr) {
	ctx := rdmatest.Context(t)
	t.Run("cm", func(t *testing.T) {
		listener := rdmatest.Must(cm.Listen(anyPort(addr), cm.Options{}))(t)
		defer listener.Close()
		early := rdmatest.Must(cm.NewPD(addr.String()))(t)
		defer early.Close()
		var server *cm.Conn
		accepted := make(chan error, 1)
		go func() {
			request, err := listener.Next(ctx)
			if err == nil {
				server, err = request.Accept(ctx, nil)
			}
			accepted <- err
		}()
		client := rdmatest.Must(cm.Dial(ctx, listener.Addr().String(), nil, cm.Options{}))(t)
		defer client.Close()
		rdmatest.Check(t, <-accepted)
		defer server.Close()
		if client.QP().PD().Device() != early.Device() {
			t.Error("NewPD has opened another device than the connections use")
		}
		a, b := sideOf(t, client), sideOf(t, server)
		defer a.MR.Close()
		defer b.MR.Close()
		write(t, a, b)
	})

	t.Run("rdmanet", func(t *testing.T) {
		listener := rdmatest.Must(rdmanet.Listen(anyPort(addr)))(t)
		defer listener.Close()
		sent := make([]byte, 300<<10)
		rdmatest.Fill(sent, 2)
		served := make(chan error, 1)
		go func() {
			conn, err := listener.Accept()
			if err == nil {
				err = errors.Join(errorOf(conn.Write(sent)), conn.Close())
			}
			served <- err
		}()
		conn := rdmatest.Must(rdmanet.Dial(ctx, listener.Addr().String()))(t)
		defer conn.Close()
		if got := rdmatest.Must(io.ReadAll(conn))(t); !bytes.Equal(got, sent) {
			t.Errorf("%d bytes arrived, which are not the %d that were sent", len(got), len(sent))
		}
		rdmatest.Check(t, <-served)
	})
}

// dials returns the errors of dialing addr with each package.
func dials(t *testing.T, addr netip.Addr) []error {
	ctx, address := rdmatest.Context(t), net.JoinHostPort(addr.String(), "7471")
	return []error{errorOf(cm.Dial(ctx, address, nil, cm.Options{})), errorOf(rdmanet.Dial(ctx, address))}
}

// listens returns the errors of listening on addr with each package.
func listens(addr netip.Addr) []error {
	return []error{errorOf(cm.Listen(anyPort(addr), cm.Options{})), errorOf(rdmanet.Listen(anyPort(addr)))}
}

func TestConnections(t *testing.T) {
	testenv.Guest(t)
	addr := testenv.Addr(t)
	if !inside() {
		withNodes(node{host: rdmatest.Open(t).Info().Node}, node{host: cmNode}).rerun(t)
		return
	}
	connect(t, addr)
}

func TestConnectionsWithoutTheirNode(t *testing.T) {
	testenv.Guest(t)
	addr := testenv.Addr(t)
	if !inside() {
		for _, c := range []container{{}, asService(t)} {
			c.nodes = []node{{host: rdmatest.Open(t).Info().Node}}
			c.rerun(t)
		}
		return
	}
	for _, err := range append(dials(t, addr), listens(addr)...) {
		refused(t, err, fs.ErrNotExist, cmNode, "pass the device node in")
	}
}

func TestConnectionsWithoutTheDevicesNode(t *testing.T) {
	testenv.Guest(t)
	addr := testenv.Addr(t)
	if !inside() {
		withNodes(node{host: cmNode}).rerun(t)
		return
	}
	for _, err := range dials(t, addr) {
		refused(t, err, fs.ErrNotExist, testenv.Device(t), nodeDir+"/uverbs", "pass the device node in")
	}
}

// cannotConnect checks the errors in a namespace whose one interface, which has
// the bridged address and a route to addr, is no RDMA device's.
func cannotConnect(t *testing.T, addr netip.Addr) {
	bridged, unrouted := netip.MustParseAddr(bridgedAddress), netip.MustParseAddr(podAddress)
	for _, c := range []struct {
		errs  []error
		errno syscall.Errno
		addr  netip.Addr
	}{
		{dials(t, addr), syscall.ENODEV, addr},
		{dials(t, unrouted), syscall.ENETUNREACH, unrouted},
		{listens(addr), syscall.EADDRNOTAVAIL, addr},
		{listens(bridged), syscall.ENODEV, bridged},
	} {
		for _, err := range c.errs {
			refused(t, err, c.errno, c.addr.String(), "network namespace")
		}
	}
}
