package main

import (
	"context"
	"errors"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

func TestPeerDiesAndReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		simulate(t.Context(), &out)
		const good = `\S+: every byte verified\n`
		want := `^` + good + good + `\S+ dies.*\n` + good + `\S+: .*context deadline exceeded\n\S+ returns.*\n` + good + good + `$`
		if !regexp.MustCompile(want).MatchString(out.String()) {
			t.Errorf("got:\n%s", &out)
		}
	})
}

func TestOnADevice(t *testing.T) {
	addr := testenv.Addr(t)
	defer func(before time.Duration) { *timeout = before }(*timeout)
	*timeout = time.Minute
	listener := rdmatest.Must(cm.Listen(netip.AddrPortFrom(addr, 0).String(), cm.Options{}))(t)
	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- serve(ctx, listener) }()
	e := rdmatest.Must(newEngine(addr))(t)
	p := e.peer(listener.Addr().String())
	err := exercise(ctx, t.Output(), p)
	p.Close()
	stop()
	if stopped := <-served; errors.Join(err, e.Close()) != nil || !errors.Is(stopped, context.Canceled) {
		t.Errorf("got %v, and %v from the store", errors.Join(err, e.Close()), stopped)
	}
}
