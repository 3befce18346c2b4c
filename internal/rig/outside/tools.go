package outside

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

// overTCP runs a command against itself, from one device to another or the same.
func overTCP(t *testing.T, command []string, server, client string) string {
	t.Helper()
	args := slices.Concat(command[1:], []string{"-d"})
	return Converse(t, ListensOnTCP, command[0], slices.Concat(args, []string{server}), append(args, client, "127.0.0.1"))
}

// PingPong runs one of rdma-core's pingpong programs between two devices, and
// has it check the data.
func PingPong(t *testing.T, command, server, client string) {
	t.Helper()
	out := overTCP(t, strings.Fields(command+" -c -n 40"), server, client)
	if strings.Count(out, "40 iters in") != 2 || strings.Contains(out, "invalid data") {
		t.Errorf("want both sides to finish with valid data:\n%s", out)
	}
}

const perftestFlags = " -n 50 -F"

// Perftest runs one of perftest's programs on a device, for 8 or 4096 bytes.
func Perftest(t *testing.T, command, device string) {
	t.Helper()
	checkPerftest(t, overTCP(t, strings.Fields(command+perftestFlags), device, device))
}

// PerftestCM is like [Perftest], through the connection manager.
func PerftestCM(t *testing.T, command, device, address string) {
	t.Helper()
	args := strings.Fields(command + perftestFlags + " -R -d " + device)
	checkPerftest(t, Converse(t, ListensOnCM, args[0], args[1:], slices.Concat(args[1:], []string{address})))
}

var perftestResult = regexp.MustCompile(`(?m)^ (4096|8) +50 `) // bytes and iterations

func checkPerftest(t *testing.T, out string) {
	t.Helper()
	if !perftestResult.MatchString(out) {
		t.Errorf("no result:\n%s", out)
	}
}

// RPing runs rping at a local address, and has it check the data.
func RPing(t *testing.T, address string) {
	t.Helper()
	out := Converse(t, ListensOnCM, "rping",
		[]string{"-s", "-V", "-C", "10", "-a", address}, []string{"-c", "-V", "-v", "-C", "10", "-a", address})
	if strings.Count(out, "ping data: rdma-ping-") != 10 || strings.Contains(out, "mismatch") {
		t.Errorf("want ten verified pings:\n%s", out)
	}
}
