package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/netif"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	"github.com/goverbs/goverbs/uverbs"
)

func firstPort(t *testing.T) (uverbs.Port, []uverbs.GIDEntry) {
	t.Helper()
	dev := rdmatest.Open(t)
	return rdmatest.Must(dev.Port(1))(t), rdmatest.Must(dev.GIDs(1))(t)
}

// gidFlag returns the -g that the C programs need on this port: on RoCE, for the
// v2 entry of the device's address.
func gidFlag(t *testing.T) string {
	t.Helper()
	port, gids := firstPort(t)
	switch {
	case port.LinkLayer == uverbs.Ethernet:
		addr := testenv.Addr(t)
		i := slices.IndexFunc(gids, func(e uverbs.GIDEntry) bool { return e.Type == uverbs.GIDTypeRoCEv2 && e.GID.Addr() == addr })
		if i < 0 {
			t.Fatalf("%v is not among %v", addr, gids)
		}
		return fmt.Sprint(" -g ", gids[i].Index)
	case port.GRHRequired:
		return " -g 0"
	}
	return ""
}

func original(t *testing.T, transport string) program {
	t.Helper()
	device := testenv.Device(t)
	return program{testenv.Program(t, "ibv_"+transport+"_pingpong"), "-d", device}
}

// agree checks that two ends succeeded, and printed the same but for the times.
func agree(t *testing.T, a, b *process) string {
	t.Helper()
	// ibv_ud_pingpong has a colon for one comma.
	first, second := a.succeed(t), b.succeed(t)
	first, second = strings.ReplaceAll(first, ": GID", ", GID"), strings.ReplaceAll(second, ": GID", ", GID")
	swapped := regexp.MustCompile(`^(  local address:  )(.*\n)(  remote address: )(.*\n)`).ReplaceAllString(second, "$1$4$3$2")
	times := regexp.MustCompile(` \d+\.\d\d `)
	if times.ReplaceAllString(first, " T ") != times.ReplaceAllString(swapped, " T ") {
		t.Errorf("the two ends disagree:\n%s\n%s", first, second)
	}
	match(t, first, `\n\d+ bytes in .* Mbit/sec\n\d+ iters in .* usec/iter\n$`)
	return first
}

func TestPingPongWithC(t *testing.T) {
	gid := gidFlag(t)
	for _, transport := range []string{"rc", "uc", "ud"} {
		// Fewer receives than exchanges, so that they must be replaced.
		for mode, flags := range map[string]string{"polling": "-c -n 6 -r 4", "events": "--chk --iters=6 --rx-depth 4 --events"} {
			ours := tool(t, "pingpong").with("--type " + transport).with(flags)
			theirs := original(t, transport).with(flags + gid)
			t.Run(transport+"/"+mode+"/client", func(t *testing.T) {
				server, client := converse(t, theirs, ours)
				agree(t, client, server)
			})
			t.Run(transport+"/"+mode+"/server", func(t *testing.T) {
				server, client := converse(t, ours, theirs)
				agree(t, client, server)
			})
		}
	}
}

func TestPingPongXRC(t *testing.T) {
	ours := tool(t, "pingpong").with("--type XRC -c -e -r 2")
	if !rdmatest.Open(t).Supports(uverbs.FeatureXRC) {
		ours.start(t).expect(t, cli.ExitFailure, "has no XRC")
		return
	}
	theirs := original(t, "xsrq").with("-e" + gidFlag(t))
	check := func(goverbs, c *process) {
		t.Helper()
		output := goverbs.succeed(t)
		address := regexp.MustCompile(`LID .*\n`).FindAllString(output, 2)
		match(t, c.succeed(t), "remote: "+address[0])
		match(t, c.succeed(t), "(?s)local: "+address[1]+".*success\n$")
		match(t, output, "\n5 iters in ")
	}
	check(converse(t, ours, theirs))
	// The C server sends without waiting for its client, and gives up after half a second, so it must not run ahead.
	server, client := converse(t, append(program{testenv.Program(t, "nice"), "-n", "19"}, theirs...), ours)
	check(client, server)

	server, client = converse(t, tool(t, "pingpong").with("--type xrc -e"), ours)
	agree(t, client, server)
	server, _ = converse(t, ours, tool(t, "pingpong"))
	server.expect(t, cli.ExitFailure, "not a pingpong program of this --type")
}

// A server answers with a GID like its client's: IPv6 on RoCE, and any at all on InfiniBand.
func TestPingPongServerFollowsGID(t *testing.T) {
	testenv.Guest(t)
	_, gids := firstPort(t)
	i := slices.IndexFunc(gids, func(e uverbs.GIDEntry) bool {
		return e.Type == uverbs.GIDTypeIB || e.Type == uverbs.GIDTypeRoCEv2 && e.GID.Addr().Is6() && e.GID.Addr().IsGlobalUnicast()
	})
	if i < 0 {
		t.Fatalf("no IPv6 address among %v", gids)
	}
	const flags = "-c -e -n 3 -s 9000 -m 512 -l 1"
	server, client := converse(t, tool(t, "pingpong").with(flags), original(t, "rc").with(flags).with(fmt.Sprint("-g ", gids[i].Index)))
	match(t, agree(t, client, server), "local address: .* GID "+gids[i].GID.String()+"\n")
}

func TestPingPongSmallMessages(t *testing.T) {
	const inline = "-c -e -n 3 -s 33"
	server, client := converse(t, tool(t, "pingpong").with(inline), original(t, "rc").with(inline+gidFlag(t)))
	agree(t, client, server)

	// The C programs cannot register an empty buffer.
	empty := tool(t, "pingpong").with("-c -e -n 3 -s 0")
	server, client = converse(t, empty, empty)
	match(t, agree(t, client, server), "\n0 bytes in")
}

func TestPingPongFailedCheck(t *testing.T) {
	server, _ := converse(t, tool(t, "pingpong").with("-c -e"), original(t, "rc").with("-e"+gidFlag(t)))
	server.expect(t, cli.ExitFailure, "invalid data.*give the client -c too")
}

func TestPingPongCorruption(t *testing.T) {
	disturb(t, remote.Mischief{Spare: 3, Corrupt: 1})
	_, client := converse(t, original(t, "rc").with("-c -e"+gidFlag(t)), tool(t, "pingpong").with("-c -e"))
	client.expect(t, cli.ExitFailure, "after 1 of 1000 exchanges: invalid data: byte 4095 of 4096 is 0x84")
}

func TestPingPongPeerLeaves(t *testing.T) {
	server, _ := converse(t, tool(t, "pingpong").with("-e --timeout 2"), original(t, "rc").with("-e -n 2"+gidFlag(t)))
	server.expect(t, cli.ExitFailure, "no progress for 2s|i/o timeout")
}

func TestDeviceByAddressOrInterface(t *testing.T) {
	testenv.Guest(t)
	dev, addr := rdmatest.Open(t), testenv.Addr(t)
	ifi := rdmatest.Must(netif.ByIndex(rdmatest.Must(netif.Find(addr))(t)[0].Interface))(t)
	for _, command := range []string{"devices", "link", "res qp"} {
		want := answer(t, command+" -d "+dev.Name())
		for _, name := range []string{addr.String(), ifi.Name} {
			if got := answer(t, command+" -d "+name); got != want {
				t.Errorf("%s -d %s printed\n%swant\n%s", command, name, got, want)
			}
		}
	}
	// The ends meet over IPv4, and the client follows the server's choice.
	server, client := converse(t, tool(t, "perf").with("-d [fd00:4791::1]"), tool(t, "perf").with("send_lat -n 1 -e -d "+ifi.Name))
	server.succeed(t)
	client.succeed(t)
	if port, _ := firstPort(t); port.LinkLayer == uverbs.InfiniBand {
		return // IPoIB's addresses are not GIDs.
	}
	server, client = converse(t, tool(t, "pingpong").with("-n 1 -e"), tool(t, "pingpong").with("-n 1 -e -d fd00:4791::1"))
	match(t, agree(t, server, client), `(?s)local address: .*GID fd00:4791::1\n.*remote address: .*GID fd00:4791::1\n`)
}
