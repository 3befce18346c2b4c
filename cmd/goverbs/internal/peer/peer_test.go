package peer

import (
	"context"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestHosts(t *testing.T) {
	for host, want := range map[string]string{
		"node1": "node1:18515", "node1:7": "node1:7", "192.0.2.1": "192.0.2.1:18515",
		"::1": "[::1]:18515", "[::1]": "[::1]:18515", "[::1]:7": "[::1]:7", "fe80::1%eth0": "[fe80::1%eth0]:18515",
		"": "", ":7": "", "node1:": "", "node1:0": "",
	} {
		o := Options{port: 18515}
		if err := o.SetHost([]string{host}); (err != nil) != (want == "") || err == nil && o.server != want {
			t.Errorf("%q: %q, %v; want %q", host, o.server, err, want)
		}
	}
}

func TestWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var progress atomic.Int64
		ctx, stop := Watch(t.Context(), time.Minute, &progress)
		defer stop()
		for range 5 {
			time.Sleep(59 * time.Second)
			progress.Add(1)
		}
		if ctx.Err() != nil {
			t.Fatal("gave up in spite of progress")
		}
		time.Sleep(70 * time.Second)
		if ctx.Err() == nil {
			t.Fatal("still waiting")
		}
	})
}

func TestBadPeers(t *testing.T) {
	for sent, want := range map[string]string{
		"":                            "has not answered for 1m0s",
		"hello\n":                     `does not speak "test": it sent "hello"`,
		`{"Protocol":"other"}` + "\n": `does not speak "test" but "other"`,
		`{"Protocol":"test","Error":"no"}` + "\n":                "the peer failed: no",
		`{"Protocol":"test","Body":"x"}` + "\n":                  "bad message",
		"6.06" + strings.Repeat("\x00", 12):                      "is perftest 6.06",
		"0000:000011:abcdef:" + strings.Repeat("0", 32) + "\x00": "is a pingpong program",
		"\x1b[2J":                  "it sent binary data",
		strings.Repeat("{", 5<<20): "too long",
	} {
		synctest.Test(t, func(t *testing.T) {
			ours, theirs := net.Pipe()
			go func() { _, _ = io.WriteString(theirs, sent) }()
			var told strings.Builder
			go func() { _, _ = io.Copy(&told, theirs) }()
			err := Converse(t.Context(), ours, "test", time.Minute, func(ctx context.Context, c *Channel) error {
				_, err := Swap(ctx, c, 1)
				return err
			})
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%.40q: %v, want %q", sent, err, want)
			}
			synctest.Wait()
			if mayBeOurs := sent == "" || sent[0] == '{'; strings.Contains(told.String(), "Error") != mayBeOurs {
				t.Errorf("%.40q was told %q", sent, &told)
			}
		})
	}
}

func TestLastMessageOutlivesThePeer(t *testing.T) {
	ours, theirs := net.Pipe()
	go func() {
		_ = Converse(t.Context(), theirs, "test", time.Minute, func(_ context.Context, c *Channel) error { return Send(c, 42) })
	}()
	err := Converse(t.Context(), ours, "test", time.Minute, func(ctx context.Context, c *Channel) error {
		<-ctx.Done()
		if got, err := Await[int](ctx, c); got != 42 {
			t.Errorf("got %d, %v", got, err)
		}
		_, err := Await[int](ctx, c)
		return err
	})
	if err == nil || err.Error() != "the peer hung up" {
		t.Errorf("got %v", err)
	}
}
