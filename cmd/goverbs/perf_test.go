package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
	"github.com/goverbs/goverbs/uverbs"
)

func TestPerf(t *testing.T) {
	dev := rdmatest.Open(t)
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
		{"send_bw -Fbe -n40 -q2 -t8 -r2 -as4", []int{2, 4}, 80},
		{"ib_send_lat --reversed -en5 -cRC -u18 -T32", []int{2}, 5},
		{"send_bw -R -be -n40 -q3 -t8 -r4 -s100", []int{100}, 120},
		{"read_bw -R -e -n10 -o2 -m512 -u18 -T32", []int{65536}, 10},
		{"write_bw -z -e -n2 -q40 -t2 -s8", []int{8}, 80},
		{"send_lat -c uc -en3", []int{2}, 3},
		{"send_bw -c UD -ben5 -q2 -r8", []int{1024}, 10},
		{"send_bw -c XRC -ben20 -q2 -t8 -r2 -s100", []int{100}, 40},
		{"atomic_lat -c xrc -en2", []int{8}, 2},
		{"send_lat -c Dc -en3 -r2 -m512 -s2K", []int{2048}, 3},
		{"read_bw -c DC -en9 -q2 -l3 -o2 -T32 -s5K", []int{5120}, 18},
	} {
		t.Run(strings.Fields(test.args)[0], func(t *testing.T) {
			perf := tool(t, "perf").with("--json")
			serving := "--bind " + loopback
			if flag := strings.Fields(test.args)[1]; flag == "-R" || flag == "-z" {
				serving = flag
			}
			server, client := converse(t, perf.with(serving), perf.with(test.args))
			for _, needed := range []struct {
				word, name string
				feature    uverbs.Features
			}{{"ATOMIC", "atomics", uverbs.FeatureAtomics}, {"-C XRC", "XRC", uverbs.FeatureXRC}, {"-C DC", "DC", uverbs.FeatureDC}} {
				if strings.Contains(strings.ToUpper(test.args), needed.word) && !dev.Supports(needed.feature) {
					client.expect(t, cli.ExitFailure, "has no "+needed.name)
					return
				}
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

// The adapter sees which ends make requests.
func TestPerfDirections(t *testing.T) {
	m := model(t)
	perf := tool(t, "perf")
	rdmatest.Check(t, m.Start())
	server, client := converse(t, perf, perf.with("write_bw -be -n 7 -s 100"))
	match(t, client.succeed(t), `Bidirectional\n.*\n +100 +7 `)
	server.succeed(t)
	requests := map[uint64]int{}
	for _, r := range rdmatest.Must(m.Stop())(t) {
		if r.Kind == record.Send {
			requests[r.Value("qpn")]++
		}
	}
	if got := slices.Collect(maps.Values(requests)); !slices.Equal(got, []int{7, 7}) {
		t.Errorf("requests by QP: %v, want 7 on each of two", requests)
	}
}

// The kernel has the QPs that -c asks for, and res shows their types. It keeps no list of DC targets.
func TestPerfTransportsInRes(t *testing.T) {
	rdmatest.Open(t, uverbs.FeatureXRC|uverbs.FeatureDC)
	perf := tool(t, "perf")
	for transport, types := range map[string][]string{"XRC": {"XRC_INI", "XRC_TGT"}, "DC": {"DCI"}} {
		server, client := converse(t, perf, perf.with("write_bw --run_infinitely -et1 -s8 -c "+transport))
		client.until(t, client.stdout.written.Load)
		listed := answer(t, "res qp -a")
		rdmatest.Check(t, client.cmd.Process.Signal(os.Interrupt))
		match(t, client.succeed(t), "Connection: "+transport)
		server.succeed(t)
		for _, name := range types {
			match(t, listed, " "+name+" ")
		}
	}
}

func TestPerfRunsInfinitely(t *testing.T) {
	for _, test := range []struct {
		both, client string
		stopServer   bool
		signal       os.Signal
		lines        int64 // of more than two reports
	}{
		{"", "write_bw", false, os.Interrupt, 5},
		{"--json", "read_bw", true, syscall.SIGTERM, 40},
		{"-R", "send_bw -b -r8", true, os.Interrupt, 5},
	} {
		t.Run(test.client, func(t *testing.T) {
			perf := tool(t, "perf").with(test.both)
			server, client := converse(t, perf, perf.with(test.client+" --run_infinitely -D 10ms -eq2 -t4 -s100"))
			client.until(t, func() bool { return min(client.stdout.lines.Load(), server.stdout.lines.Load()) >= test.lines })
			if test.both == "-R" {
				// The kernel's connection manager has the pair that talks, and the two that are measured.
				ids := jsonObjects(t, answer(t, fmt.Sprint("res cm_id -j state CONNECT lqpn 1- pid ", client.cmd.Process.Pid)))
				if len(ids) != 3 {
					t.Errorf("the client's connections: %v", ids)
				}
			}
			stopped := client
			if test.stopServer {
				stopped = server
			}
			rdmatest.Check(t, stopped.cmd.Process.Signal(test.signal))
			const whole = `(?s)(\n +100 +\d+ [ .\d]+){3}\n$|^(\{\n.*?"bytes": 100.*?\n\}\n){2,}$`
			match(t, client.expect(t, cli.ExitOK, "^$"), whole)
			match(t, server.expect(t, cli.ExitOK, "^Waiting.*\n$"), whole)
		})
	}
}

func TestPerftestIsNamed(t *testing.T) {
	perftest := program{testenv.Program(t, "ib_write_bw"), "-F", "-d", testenv.Device(t)}
	version, _ := exec.CommandContext(t.Context(), perftest[0], "-V").Output() // Its status is 1.
	named := "the peer is perftest " + regexp.QuoteMeta(strings.TrimSpace(strings.TrimPrefix(string(version), "Version:"))) + " "
	for _, test := range []struct{ command, args, both string }{{"perf", "write_bw", ""}, {"perf", "write_bw", "-R"}, {"pingpong", "", ""}} {
		t.Run(test.command+test.both, func(t *testing.T) {
			ours, theirs := tool(t, test.command).with(test.args).with(test.both), perftest.with(test.both)
			server, theirClient := converse(t, ours, theirs)
			server.expect(t, cli.ExitFailure, named)
			theirClient.expect(t, 1, "")
			theirServer, client := converse(t, theirs, ours)
			client.expect(t, cli.ExitFailure, named)
			theirServer.expect(t, 1, "")
		})
	}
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
		server.expect(t, cli.ExitFailure, "the peer (hung up|was interrupted)|retr")
	}
}
