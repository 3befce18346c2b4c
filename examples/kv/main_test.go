package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

func TestCommands(t *testing.T) {
	listen := netip.AddrPortFrom(testenv.Addr(t), 0).String()
	ctx, stop := context.WithCancel(rdmatest.Context(t))
	defer stop()
	output, writer := io.Pipe()
	served := make(chan error, 1)
	go func() {
		err := run(ctx, []string{"serve", listen}, writer)
		writer.CloseWithError(err)
		served <- err
	}()
	line := rdmatest.Must(bufio.NewReader(output).ReadString('\n'))(t)
	address := strings.TrimSpace(strings.TrimPrefix(line, "listening at"))

	var out strings.Builder
	rdmatest.Check(t, run(ctx, []string{"put", address, "colour", "\x1b[34mblue"}, &out))
	rdmatest.Check(t, run(ctx, []string{"get", address, "colour"}, &out))
	if want := `"\x1b[34mblue"` + "\n"; out.String() != want {
		t.Errorf("printed %q, want %q", out.String(), want)
	}
	if err := run(ctx, []string{"get", address, "shape"}, &out); !errors.Is(err, errNotFound) {
		t.Errorf("get of a missing key: %v", err)
	}
	stop()
	if err := <-served; !errors.Is(err, context.Canceled) {
		t.Errorf("the server ended with %v", err)
	}
}

func TestBadArguments(t *testing.T) {
	for _, args := range [][]string{nil, {"serve"}, {"get", "a:1"}, {"put", "a:1", "key"}, {"delete", "a:1", "key"}} {
		if err := run(t.Context(), args, io.Discard); !errors.Is(err, errUsage) {
			t.Errorf("%q: %v", args, err)
		}
	}
}
