package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// background runs serve until the test ends.
func background(t *testing.T, serve func(context.Context) error) {
	var server sync.WaitGroup
	server.Go(func() {
		if err := serve(t.Context()); !errors.Is(err, context.Canceled) {
			t.Errorf("the server ended with %v", err)
		}
	})
	t.Cleanup(server.Wait)
}

func start(t *testing.T, qp *uverbs.QP) *client {
	c := rdmatest.Must(newClient(rdmatest.Context(t), qp))(t)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// simulated returns a client of a server whose adapter reorders bytes.
func simulated(t *testing.T, table *table) *client {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	t.Cleanup(fabric.Close)
	var qps [2]*uverbs.QP
	for i := range qps {
		adapter := fabric.NewAdapter()
		adapter.SetReordering(true)
		dev := rdmatest.Must(uverbs.Open(adapter.Name()))(t)
		t.Cleanup(func() { _ = dev.Close() })
		qps[i] = rdmatest.NewSide(t, dev, options.QP).QP
	}
	rdmatest.Connect(t, qps[0], qps[1], uverbs.ConnectOptions{})
	background(t, func(ctx context.Context) error { return table.serve(ctx, qps[0]) })
	return start(t, qps[1])
}

// dialled returns a client of a server on the device under test.
func dialled(t *testing.T, table *table) *client {
	listener := rdmatest.Must(cm.Listen(netip.AddrPortFrom(testenv.Addr(t), 0).String(), options))(t)
	t.Cleanup(func() { _ = listener.Close() })
	background(t, func(ctx context.Context) error { return table.serveAll(ctx, listener) })
	conn := rdmatest.Must(cm.Dial(rdmatest.Context(t), listener.Addr().String(), nil, options))(t)
	t.Cleanup(func() { _ = conn.Close() })
	return start(t, conn.QP())
}

func onEachDevice(t *testing.T, slots int, test func(*testing.T, *table, *client)) {
	run := func(connect func(*testing.T, *table) *client) func(*testing.T) {
		return func(t *testing.T) {
			table := newTable(slots)
			test(t, table, connect(t, table))
		}
	}
	t.Run("simulated", run(simulated))
	t.Run("device", run(dialled))
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestFullTable(t *testing.T) {
	const slots = 8
	onEachDevice(t, slots, func(t *testing.T, _ *table, c *client) {
		ctx := rdmatest.Context(t)
		key := func(n int) string { return strings.Repeat("k", maxKey-n) }
		for n := range slots {
			rdmatest.Check(t, c.put(ctx, key(n), version(n)))
		}
		wantError(t, c.put(ctx, "one more", ""), errFull.Error())
		wantError(t, c.put(ctx, "", ""), "a key has 1 to 54 bytes, not 0")
		wantError(t, c.put(ctx, key(-1), ""), "a key has 1 to 54 bytes, not 55")
		wantError(t, c.put(ctx, key(0), version(0)+"x"), "a value has at most 192 bytes, not 193")
		if _, err := c.get(ctx, "one more"); !errors.Is(err, errNotFound) {
			t.Errorf("get of a missing key: %v", err)
		}
		for n := range slots {
			for _, want := range []string{version(n), ""} {
				if got := rdmatest.Must(c.get(ctx, key(n)))(t); got != want {
					t.Errorf("key %d has %q, want %q", n, got, want)
				}
				rdmatest.Check(t, c.put(ctx, key(n), ""))
			}
		}
	})
}

// The test stands in for a server that is descheduled in the middle of a put.
func TestGetOutwaitsHalfAPut(t *testing.T) {
	onEachDevice(t, 1, func(t *testing.T, table *table, c *client) {
		ctx := rdmatest.Context(t)
		rdmatest.Check(t, c.put(ctx, "key", version(0)))
		next := rdmatest.Must(encode("key", version(1)))(t)
		write := func(from, to int) {
			table.mu.Lock()
			defer table.mu.Unlock()
			copy(table.memory[from:to], next[from:to])
		}

		write(0, slotSize/2)
		result := make(chan string, 1)
		go func() { result <- fmt.Sprint(c.get(ctx, "key")) }()
		for c.torn.Load() < 3 {
			select {
			case got := <-result:
				t.Fatalf("get of half a record returned %s", got)
			case <-time.After(time.Millisecond):
			}
		}
		write(slotSize/2, slotSize)
		if got, want := <-result, fmt.Sprint(version(1), nil); got != want {
			t.Errorf("get returned %s, want %s", got, want)
		}
	})
}

// Here the adapter does the tearing, by taking a READ's bytes at different times.
func TestGetsAmongPuts(t *testing.T) {
	table := newTable(1)
	reader, writer := simulated(t, table), simulated(t, table)
	ctx := rdmatest.Context(t)
	rdmatest.Check(t, writer.put(ctx, "key", version(0)))

	var puts sync.WaitGroup
	defer puts.Wait()
	var done atomic.Bool
	defer done.Store(true)
	puts.Go(func() {
		for n := 1; !done.Load(); n++ {
			if err := writer.put(ctx, "key", version(n)); err != nil {
				t.Errorf("after %d torn reads: %v", reader.torn.Load(), err)
				return
			}
		}
	})
	for reader.torn.Load() < 20 {
		got := rdmatest.Must(reader.get(ctx, "key"))(t)
		if got == "" || got != strings.Repeat(got[:1], maxValue) {
			t.Fatalf("get returned %q, which nobody put", got)
		}
	}
}
