package main

import (
	"bufio"
	"errors"
	"io"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

const (
	netdev = `$(cat /sys/class/infiniband/$` + testenv.DeviceVar + `/parent)`
	// lose drops a share of all that a guest sends.
	lose = `modprobe sch_netem && tc qdisc add dev ` + netdev + ` root netem loss 2%`
	// loseData spares what goes to QP 1, the connection manager's. rdma-core's client
	// says only once that it disconnects, and no server could get over losing that.
	loseData = `modprobe -a sch_netem sch_prio cls_u32 && printf '%s\n' \
		"qdisc add dev ` + netdev + ` root handle 1: prio bands 2 priomap 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0" \
		"qdisc add dev ` + netdev + ` parent 1:1 netem loss 2%" \
		"filter add dev ` + netdev + ` parent 1: protocol ip u32 match u32 1 0x00ffffff at 32 flowid 1:2" | tc -batch -`

	pings = " -V -C 20 -S 8192"
	peer  = " -a $" + testenv.PeerVar
)

func TestBetweenGuestsWithLoss(t *testing.T) {
	testenv.Host(t)
	binary := testenv.Built(t, "rping")
	ours, theirs, err := guest.BootPair(rdmatest.Context(t), guest.Config{}, guest.Config{})
	rdmatest.Check(t, err)
	t.Cleanup(func() { rdmatest.Check(t, errors.Join(ours.Close(), theirs.Close())) })

	shell := func(g *guest.Guest, script string, stdout io.Writer) {
		var stderr strings.Builder
		status, err := g.Run(rdmatest.Context(t), guest.Command{Args: []string{"sh", "-c", script, binary}, Stdout: stdout, Stderr: &stderr})
		if status != 0 || err != nil {
			t.Errorf("%s: status %d, %v\n%s", script, status, err, &stderr)
		}
	}
	// converse starts the client once the server has printed a line, and returns all other output.
	converse := func(server *guest.Guest, serve string, client *guest.Guest, ping string) string {
		reader, writer := io.Pipe()
		go func() {
			defer writer.Close()
			shell(server, serve, writer)
		}()
		var serverOutput, clientOutput strings.Builder
		lines := bufio.NewReader(reader)
		rdmatest.Must(lines.ReadString('\n'))(t)
		var running sync.WaitGroup
		running.Go(func() { shell(client, ping, &clientOutput) })
		_, _ = io.Copy(&serverOutput, lines) // The pipe ends without an error.
		running.Wait()
		return serverOutput.String() + clientOutput.String()
	}

	var impairing sync.WaitGroup
	impairing.Go(func() { shell(ours, lose, nil) })
	shell(theirs, loseData, nil)
	impairing.Wait()

	out := converse(ours, `"$0" -s`, theirs, "rping -c -v"+pings+peer)
	if n := strings.Count(out, "ping data: rdma-ping-"); n != 20 || !strings.Contains(out, "served 20 pings") {
		t.Errorf("rping's client verified %d pings:\n%.200s", n, out)
	}
	const announce = ` & until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done; echo; wait $!`
	out = converse(theirs, "rping -s -v"+pings+announce, ours, `"$0" -c`+pings+peer)
	if n := strings.Count(out, "server ping data: rdma-ping-"); n != 20 || !strings.Contains(out, "sent 20 pings") {
		t.Errorf("rping's server read %d pings:\n%.200s", n, out)
	}

	for _, g := range []*guest.Guest{ours, theirs} {
		var counters strings.Builder
		shell(g, "tc -s qdisc show dev "+netdev, &counters)
		if t.Log(&counters); !regexp.MustCompile(`\(dropped [1-9]`).MatchString(counters.String()) {
			t.Error("a guest lost no packet")
		}
	}
}
