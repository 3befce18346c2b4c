package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
	"github.com/goverbs/goverbs/uverbs"
)

func TestPerf(t *testing.T) {
	atomics := rdmatest.Open(t).Supports(uverbs.FeatureAtomics)
	for _, test := range []struct {
		args       string
		sizes      []int
		iterations int
	}{
		{"send_lat -e -n 5 -r 2 -a -s 5", []int{2, 4, 5}, 5},
		{"write_lat -n 2 -a -s 13 -I 8", []int{8, 13}, 2},
		{"read_lat -n 5 -s 5K -m 512", []int{5120}, 5},
		{"atomic_lat -n 5 -A CMP_AND_SWAP", []int{8}, 5},
		{"send_bw -e -n 50 -q 3 -t 8 -r 16 -l 3 -Q 5 -s 100", []int{100}, 150},
		{"write_bw -n 21 -t 4 -a -s 8 -q 2", []int{2, 4, 8}, 42},
		{"read_bw -e -n 10 -o 2", []int{65536}, 10},
		{"atomic_bw -n 300 -Q 100", []int{8}, 300},
	} {
		t.Run(strings.Fields(test.args)[0], func(t *testing.T) {
			perf := tool(t, "perf").with("--json")
			server, client := converse(t, perf.with("--bind "+loopback), perf.with(test.args))
			if strings.HasPrefix(test.args, "atomic") && !atomics {
				client.expect(t, cli.ExitFailure, "has no atomics")
				return
			}
			output := client.succeed(t)
			if diff := cmp.Diff(output, server.succeed(t)); diff != "" {
				t.Errorf("-client +server:\n%s", diff)
			}
			type row struct{ Bytes, Iterations int }
			var got, want struct{ Results []row }
			rdmatest.Check(t, json.Unmarshal([]byte(output), &got))
			for _, size := range test.sizes {
				want.Results = append(want.Results, row{size, test.iterations})
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

// The adapter's own count of requests is the one that perf reports.
func TestPerfDuration(t *testing.T) {
	m := model(t)
	rdmatest.Check(t, m.Start())
	perf := tool(t, "perf")
	server, client := converse(t, perf, perf.with("write_bw -D 10ms -q 2 -t 8 -Q 3 -s 100"))
	output := client.succeed(t)
	server.succeed(t)
	requests := 0
	for _, r := range rdmatest.Must(m.Stop())(t) {
		if r.Kind == record.Send {
			requests++
		}
	}
	match(t, output, fmt.Sprintf(`MsgRate\[Mpps\]\n +100 +%d `, requests))
}

func TestPerfDifferentTests(t *testing.T) {
	perf := tool(t, "perf")
	server, client := converse(t, perf.with("read_bw"), perf.with("send_lat"))
	const reason = "the server was started for read_bw, and the client for send_lat"
	server.expect(t, cli.ExitFailure, reason)
	client.expect(t, cli.ExitFailure, "the peer failed: "+reason)
}

func TestInterruptWhileListening(t *testing.T) {
	server, _ := tool(t, "pingpong").serve(t)
	rdmatest.Check(t, server.cmd.Process.Signal(os.Interrupt))
	server.expect(t, cli.ExitInterrupted, "interrupted")
}

// Both ends of write_lat spin on memory, where no completion can end the wait.
func TestPerfEndsWhileSpinning(t *testing.T) {
	for signal, status := range map[os.Signal]int{os.Interrupt: cli.ExitInterrupted, os.Kill: -1} {
		perf := tool(t, "perf")
		server, client := converse(t, perf, perf.with("write_lat -n 1M"))
		client.until(t, client.stdout.written.Load)
		rdmatest.Check(t, client.cmd.Process.Signal(signal))
		client.expect(t, status, "")
		server.expect(t, cli.ExitFailure, "the peer (hung up|failed)|retr")
	}
}
