//go:build linux

package efa_test

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/outside"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestPingPongWithLibefa(t *testing.T) {
	testenv.Guest(t)
	first, second := rdmatest.Open(t, uverbs.FeatureSRD).Name(), os.Getenv(testenv.DeviceVar+"2")
	theirs := []string{testenv.Program(t, "ibv_ud_pingpong"), "-g", "0", "-n", "100", "-c", "-d"}
	ours := []string{testenv.Built(t, "goverbs"), "pingpong", "--type", "ud", "-n", "100", "-c", "-d"}
	for _, ends := range [][2][]string{{theirs, ours}, {ours, theirs}} {
		out := outside.Converse(t, outside.ListensOnTCP, "env", append(ends[0], first), append(ends[1], second, "127.0.0.1"))
		if !strings.Contains(out, "100 iters") || strings.Contains(out, "invalid") {
			t.Errorf("with %s as the server:\n%s", ends[0][0], out)
		}
	}
}

func TestTool(t *testing.T) {
	testenv.Guest(t)
	first, second := rdmatest.Open(t, uverbs.FeatureSRD).Name(), os.Getenv(testenv.DeviceVar+"2")
	tool := testenv.Built(t, "goverbs")
	if out := outside.Run(t, tool, "doctor"); strings.Count(out, "4 KiB by SRD") != 2 {
		t.Errorf("doctor did not try both adapters:\n%s", out)
	}
	for _, test := range []string{"send_lat", "send_bw -l 20", "write_lat", "write_bw -q 2", "read_lat -e", "read_bw", "send_lat -c UD"} {
		client := slices.Concat([]string{tool, "perf", "-c", "SRD"}, strings.Fields(test), []string{"-n", "150", "--json", "-d", second, "127.0.0.1"})
		out := outside.Converse(t, outside.ListensOnTCP, "env", []string{tool, "perf", "--json", "-d", first}, client)
		if len(regexp.MustCompile(`"iterations": ?(150|300)\b`).FindAllString(out, -1)) < 2 {
			t.Errorf("%s:\n%s", test, out)
		}
	}
}
