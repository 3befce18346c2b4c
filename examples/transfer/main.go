// Transfer is an engine that moves large blocks to and from the memory of several peers. With
// no arguments it shows that on simulated adapters, with a peer that dies and returns.
//
//	go run ./examples/transfer
//	transfer -serve 192.0.2.2:7471                      # on each peer
//	transfer 192.0.2.1 192.0.2.2:7471 192.0.2.3:7471    # our address, and theirs
package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

const workers, blockSize = 4, 500_000

var (
	listen  = flag.String("serve", "", "offer memory at this `address:port`")
	timeout = flag.Duration("timeout", 2*time.Second, "how long a write and its read may take")
)

func main() {
	flag.Parse()
	switch ctx, args := context.Background(), flag.Args(); {
	case *listen != "":
		log.Fatal(serve(ctx, must(cm.Listen(*listen, cm.Options{}))))
	case len(args) == 0:
		simulate(ctx, os.Stdout)
	case len(args) == 1:
		log.Fatal("after our address, give the peers' with their ports")
	default:
		e := must(newEngine(must(netip.ParseAddr(args[0]))))
		for _, address := range args[1:] {
			must(0, exercise(ctx, os.Stdout, e.peer(address)))
		}
	}
}

// serve lets whoever connects read and write a region, until ctx ends. The adapter does all the work.
func serve(ctx context.Context, listener *cm.Listener) error {
	defer listener.Close()
	pd := must(cm.NewPD(listener.Addr().Addr().String()))
	defer pd.Close()
	mr := must(pd.Alloc(workers*blockSize, uverbs.RemoteRead|uverbs.RemoteWrite))
	defer mr.Close()
	var conns sync.WaitGroup
	defer conns.Wait()
	for {
		request, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		conns.Go(func() {
			if _, err := request.NewQP(pd, uverbs.QPConfig{}); err != nil {
				_ = request.Close()
			} else if conn, err := request.Accept(ctx, must(mr.Remote().MarshalBinary())); err == nil {
				defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
				<-conn.Done()
				_ = conn.Close()
			}
		})
	}
}

// exercise has several goroutines for each peer write to it at once, and read that back.
func exercise(ctx context.Context, out io.Writer, peers ...*peer) error {
	errs := make([]error, len(peers)*workers)
	var all sync.WaitGroup
	for i := range errs {
		all.Go(func() { errs[i] = roundTrip(ctx, peers[i/workers], uint64(i%workers*blockSize)) })
	}
	all.Wait()
	for i, p := range peers {
		outcome := "every byte verified"
		if err := cmp.Or(errs[i*workers:][:workers]...); err != nil {
			outcome = err.Error()
		}
		fmt.Fprintf(out, "%s: %s\n", p.address, outcome)
	}
	return cmp.Or(errs...)
}

func roundTrip(ctx context.Context, p *peer, offset uint64) error {
	block := must(p.engine.pool.Alloc(blockSize))
	defer func() { must(0, block.Free()) }()
	ctx, cancel := context.WithTimeout(ctx, *timeout)
	defer cancel()
	must(rand.Read(block.Bytes()))
	want := bytes.Clone(block.Bytes())
	if err := p.transfer(ctx, uverbs.OpWrite, block, offset); err != nil {
		return err
	}
	clear(block.Bytes())
	if err := p.transfer(ctx, uverbs.OpRead, block, offset); err != nil || bytes.Equal(block.Bytes(), want) {
		return err
	}
	return errors.New("other bytes came back than were written")
}

func simulate(ctx context.Context, out io.Writer) {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	defer fabric.Close()
	e, mortal := must(newEngine(fabric.NewAdapter().Addr())), fabric.NewAdapter()
	defer e.Close()
	start := func(a *uverbstest.Adapter) (address string, stop func()) {
		listener := must(cm.Listen(netip.AddrPortFrom(a.Addr(), 7471).String(), cm.Options{}))
		ctx, cancel := context.WithCancel(ctx)
		var serving sync.WaitGroup
		serving.Go(func() { _ = serve(ctx, listener) })
		return listener.Addr().String(), func() { cancel(); serving.Wait() }
	}
	first, stop := start(fabric.NewAdapter())
	defer stop()
	second, kill := start(mortal)
	peers := []*peer{e.peer(first), e.peer(second)}
	defer func() { peers[0].Close(); peers[1].Close() }()
	must(0, exercise(ctx, out, peers...))

	fmt.Fprintln(out, second, "dies without a word")
	mortal.SetReachable(false)
	kill()
	_ = exercise(ctx, out, peers...) // It prints the timeout.

	fmt.Fprintln(out, second, "returns, with new memory")
	mortal.SetReachable(true)
	_, stop = start(mortal)
	defer stop()
	must(0, exercise(ctx, out, peers...))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
