package main

import (
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// announcement calls a function when it is written to.
type announcement struct {
	strings.Builder
	announce func()
}

func (a *announcement) Write(b []byte) (int, error) {
	a.announce()
	return a.Builder.Write(b)
}

// Only between two machines do the ends have different addresses, and packets a wire to cross.
func TestTwoHosts(t *testing.T) {
	testenv.Host(t)
	binary := testenv.Built(t, "goverbs")
	a, b, err := guest.BootPair(rdmatest.Context(t), guest.Config{Kernel: "6.1"}, guest.Config{Kernel: "6.12"})
	rdmatest.Check(t, err)
	t.Cleanup(func() { rdmatest.Check(t, errors.Join(a.Close(), b.Close())) })

	run := func(g *guest.Guest, args string, announce func()) string {
		defer announce()
		var stdout strings.Builder
		stderr := announcement{announce: announce}
		status, err := g.Run(rdmatest.Context(t), guest.Command{Args: []string{"sh", "-c", `"$0" ` + args, binary}, Stdout: &stdout, Stderr: &stderr})
		if status != 0 || err != nil {
			t.Errorf("%s: status %d, %v\n%s%s", args, status, err, &stdout, &stderr)
		}
		return stdout.String()
	}
	const peer = " $" + testenv.PeerVar
	for _, test := range []struct{ server, client, want string }{
		{"pingpong -c -e -n 20", "pingpong -c -e -n 20" + peer, "\n20 iters in"},
		{"pingpong -c -n 20 --type ud", "pingpong -c -n 20 --type ud [fd00:4791::1]", "local address: .* GID fd00:4791::"},
		{"perf", "perf write_lat -n 20 -s 3000" + peer, `\n +3000 +20 `},
		{"perf -x 2", "perf read_bw -n 20 -q 2 -s 3000" + peer, `\n +3000 +40 `},
		{"selftest --server", "selftest -n 3" + peer, `(?s)kernel +6\.12\..*Peer.*kernel +6\.1\..*32 QPs.*PASS`},
	} {
		var server sync.WaitGroup
		listening := make(chan struct{})
		server.Go(func() { run(a, test.server, sync.OnceFunc(func() { close(listening) })) })
		<-listening
		match(t, run(b, test.client, func() {}), test.want)
		server.Wait()
	}
}
