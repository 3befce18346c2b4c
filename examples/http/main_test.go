package main

import (
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// fetched matches the last line, with the hosts of the server and the client.
const fetched = `GET http://(\S+):\d+/: 200 "hello over RDMA, (\S+):\d+"\n$`

func output(t *testing.T, address, pattern string) []string {
	t.Helper()
	var out strings.Builder
	rdmatest.Check(t, run(&out, address))
	match := regexp.MustCompile(pattern).FindStringSubmatch(out.String())
	if match == nil {
		t.Fatalf("the output is:\n%s", &out)
	}
	return match
}

func TestSimulated(t *testing.T) {
	match := output(t, "", `^Simulating a client, \w+ at (\S+), and a server, \w+ at (\S+)\.\n`+fetched)
	if client, server := match[1], match[2]; match[3] != server || match[4] != client {
		t.Errorf("the request did not go from the client to the server:\n%s", match[0])
	}
}

func TestRealDevice(t *testing.T) {
	addr := testenv.Addr(t)
	if match := output(t, netip.AddrPortFrom(addr, 0).String(), "^"+fetched); strings.Trim(match[1], "[]") != addr.String() {
		t.Errorf("the server is not at %v:\n%s", addr, match[0])
	}
}
