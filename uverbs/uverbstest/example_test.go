package uverbstest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// Each adapter stands for one machine. The code under test needs only its name.
func Example() {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	defer fabric.Close()
	for range 2 {
		dev := must(uverbs.Open(fabric.NewAdapter().Name()))
		port := must(dev.Port(1))
		fmt.Println(port.LinkLayer, port.State, must(dev.SourceGID(1, uverbs.GID{})).GID.Addr())
		check(dev.Close())
	}
	// Output:
	// Ethernet active 198.18.0.1
	// Ethernet active 198.18.0.2
}

// Programs on cm and rdmanet need only an address.
func ExampleAdapter_Addr() {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	defer fabric.Close()
	address := netip.AddrPortFrom(fabric.NewAdapter().Addr(), 7471).String()
	listener := must(rdmanet.Listen(address))
	defer listener.Close()

	client := must(rdmanet.Dial(context.Background(), address))
	server := must(listener.Accept())
	defer server.Close()
	fmt.Fprint(client, "hello")
	check(client.Close())
	fmt.Printf("%s\n", must(io.ReadAll(server)))
	// Output: hello
}

func ExampleAdapter_SetReachable() {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	defer fabric.Close()
	peer := fabric.NewAdapter()
	c := dial(fabric.NewAdapter(), peer)
	defer c.close()

	fmt.Println(c.write(context.Background()))
	peer.SetReachable(false)
	fmt.Println(errors.Is(c.write(context.Background()), uverbs.StatusRetryExceeded))
	// Output:
	// <nil>
	// true
}

// A request that timed out may still have had its effect.
func ExampleAdapter_HoldCompletions() {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	defer fabric.Close()
	ours := fabric.NewAdapter()
	c := dial(ours, fabric.NewAdapter())
	defer c.close()

	release := ours.HoldCompletions()
	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	fmt.Println(c.write(ctx))
	release()
	fmt.Printf("%s\n", c.target.Bytes())
	// Output:
	// context deadline exceeded
	// data
}

func ExampleAdapter_SetLink() {
	fabric := uverbstest.NewFabric(uverbstest.Config{InfiniBand: true})
	defer fabric.Close()
	adapter := fabric.NewAdapter()
	dev := must(uverbs.Open(adapter.Name()))
	defer dev.Close()

	for _, up := range []bool{false, true} {
		adapter.SetLink(up)
		fmt.Println(must(dev.NextEvent(context.Background())))
	}
	// Output:
	// port error on port 1
	// port active on port 1
}

func ExampleAdapter_Remove() {
	adapter := uverbstest.NewFabric(uverbstest.Config{}).NewAdapter()
	dev := must(uverbs.Open(adapter.Name()))
	defer dev.Close()

	adapter.Remove()
	fmt.Println(must(dev.NextEvent(context.Background())))
	_, err := dev.NewPD()
	fmt.Println(errors.Is(err, uverbs.ErrDeviceRemoved))
	// Output:
	// device fatal error
	// true
}

// connection stands for the code under test.
type connection struct {
	qps    [2]*uverbs.QP
	target *uverbs.MR
}

func dial(from, to *uverbstest.Adapter) (c connection) {
	for i, adapter := range []*uverbstest.Adapter{from, to} {
		dev := must(uverbs.Open(adapter.Name()))
		c.qps[i] = must(must(dev.NewPD()).NewQP(uverbs.QPConfig{SendCQ: must(dev.NewCQ(uverbs.CQConfig{}))}))
	}
	for i, qp := range c.qps {
		check(qp.ConnectWithOptions(must(c.qps[1-i].Endpoint()), uverbs.ConnectOptions{AckTimeout: time.Millisecond}))
	}
	c.target = must(c.qps[1].PD().Alloc(len("data"), uverbs.RemoteWrite))
	return c
}

func (c connection) write(ctx context.Context) error {
	check(c.qps[0].WriteInline(1, []byte("data"), c.target.Remote()))
	_, err := c.qps[0].SendCQ().Next(ctx)
	return err
}

func (c connection) close() {
	for _, qp := range c.qps {
		check(qp.PD().Device().Close())
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
