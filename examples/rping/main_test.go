package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// original returns the command for rdma-core's rping.
func original(ctx context.Context, t *testing.T, args string) *exec.Cmd {
	return exec.CommandContext(ctx, testenv.Program(t, "rping"), strings.Fields(args)...)
}

func TestServer(t *testing.T) {
	for _, size := range []int{64, maxSize} {
		ctx, addr := rdmatest.Context(t), testenv.Addr(t)
		reader, writer := io.Pipe()
		go func() { writer.CloseWithError(run(ctx, strings.Fields("-s -V -p 7175"), writer)) }()
		output := bufio.NewReader(reader)
		rdmatest.Must(output.ReadString('\n'))(t)

		out, err := original(ctx, t, fmt.Sprintf("-c -V -v -C 4 -p 7175 -S %d -a %v", size, addr)).Output()
		if n := strings.Count(string(out), "ping data: rdma-ping-"); err != nil || n != 4 {
			t.Fatalf("rping verified %d pings of %d bytes: %v", n, size, err)
		}
		if rest := rdmatest.Must(io.ReadAll(output))(t); !strings.HasPrefix(string(rest), "served 4 pings") {
			t.Errorf("the server says %q", rest)
		}
	}
}

func TestClient(t *testing.T) {
	for _, size := range []int{64, maxSize} {
		ctx, args := rdmatest.Context(t), fmt.Sprintf("-V -C 4 -S %d -a %v", size, testenv.Addr(t))
		var out strings.Builder
		server := original(ctx, t, "-s -v "+args)
		server.Stdout = &out
		rdmatest.Check(t, server.Start())
		awaitListener(ctx, t, 7174)
		rdmatest.Check(t, run(ctx, strings.Fields("-c "+args), io.Discard))
		rdmatest.Check(t, server.Wait())
		if n := strings.Count(out.String(), "server ping data: rdma-ping-"); n != 4 {
			t.Errorf("rping read %d pings of %d bytes", n, size)
		}
	}
}

func awaitListener(ctx context.Context, t *testing.T, port uint16) {
	kernel := rdmatest.Must(netlink.Dial())(t)
	defer kernel.Close()
	device := rdmatest.Must(kernel.DeviceByName(ctx, testenv.Device(t)))(t)
	for ; ; time.Sleep(10 * time.Millisecond) {
		for id, err := range kernel.CMIDs(ctx, device.Index) {
			if rdmatest.Check(t, err); id.State == netlink.CMListen && id.Source.Port() == port {
				return
			}
		}
	}
}

func TestValidation(t *testing.T) {
	ctx, addr := rdmatest.Context(t), testenv.Addr(t)
	listener := rdmatest.Must(cm.Listen(":0", cm.Options{}))(t)
	defer listener.Close()
	result := make(chan error)
	go func() {
		result <- run(ctx, strings.Fields(fmt.Sprintf("-c -V -C 1 -a %v -p %d", addr, listener.Addr().Port())), io.Discard)
	}()
	request := rdmatest.Must(listener.Next(ctx))(t)
	l := rdmatest.Must(newLink(rdmatest.Must(request.NewQP(nil, config))(t)))(t)
	defer l.inbox.Close()
	conn := rdmatest.Must(request.Accept(ctx, nil))(t)
	defer conn.Close()
	for range 2 { // This server answers without having done anything.
		rdmatest.Must(l.receive(ctx))(t)
		rdmatest.Check(t, l.send(uverbs.Remote{}))
	}
	if err := <-result; err == nil || !strings.Contains(err.Error(), "ping 0 came back changed") {
		t.Errorf("got %v", err)
	}
}

func TestUsage(t *testing.T) {
	for args, want := range map[string]string{
		"": "one of -s and -c", "-s -c": "one of -s and -c", "-c": "needs -a", "-s extra": `"extra"`,
		"-s -S 0": "from 1 to 65535", "-s -S 65536": "from 1 to 65535", "-s -p 65536": "invalid port",
	} {
		if err := run(t.Context(), strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", args, err, want)
		}
	}
}
