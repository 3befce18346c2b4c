package main

import (
	"fmt"
	"os"
	"regexp"
	"testing"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	"github.com/goverbs/goverbs/uverbs"
)

func TestSelftestOneHost(t *testing.T) {
	// A round verifies a send, a write with immediate, a write read back, and an atomic.
	const qps, rounds = 2 * 40, 10
	perRound := 3
	dev := rdmatest.Open(t)
	if dev.Supports(uverbs.FeatureAtomics) {
		perRound++
	}
	report := tool(t, "selftest").with("-q 40 -n 10").start(t).succeed(t)
	match(t, report, fmt.Sprintf(`(?s)adapter .*firmware .*CPU .*%d QPs.* of %d operations.*\nPASS\n$`, qps, qps*rounds*perRound))
	match(t, report, "kernel +"+regexp.QuoteMeta(string(rdmatest.Must(os.ReadFile("/proc/sys/kernel/osrelease"))(t))))
	for _, feature := range []uverbs.Features{
		uverbs.FeatureXRC, uverbs.FeatureDC, uverbs.FeatureOnDemand, uverbs.FeatureImplicit,
		uverbs.FeatureWindowList, uverbs.FeatureReregister, uverbs.FeatureModeration, uverbs.FeatureRawPacket,
	} {
		if regexp.MustCompile("\n  "+feature.String()+" +(passed|made a QP)").MatchString(report) != dev.Supports(feature) {
			t.Errorf("Supports(%v) is %t, but the report is:\n%s", feature, dev.Supports(feature), report)
		}
	}
}

func TestSelftestTwoProcesses(t *testing.T) {
	selftest := tool(t, "selftest")
	server, client := converse(t, selftest.with("--server --json"), selftest.with("-D 300ms -s 70000 -q 4 --seed 7"))
	match(t, client.succeed(t), `(?s)\nPeer\n.*4 QPs.*\nPASS\n$`)
	match(t, server.succeed(t), `(?s)"peer": .*"qps": 4,.*"seed": 7,.*"passed": true`)
}

func TestSelftestCatchesCorruption(t *testing.T) {
	// A round's five requests in turn. Both ends send, so they may be either end's.
	for spare := range 5 {
		disturb(t, remote.Mischief{Spare: spare, Corrupt: 1})
		report := tool(t, "selftest").with("-q 1 -n 3 --seed 1").start(t).expect(t, cli.ExitFailure, "corrupt data")
		match(t, report, "\nFAIL: QP 1 of 1, round .*: corrupt data")
	}
}

func TestSelftestCatchesCorruptionInAFeature(t *testing.T) {
	rdmatest.Open(t, uverbs.FeatureXRC|uverbs.FeatureDC|uverbs.FeatureAtomics)
	// One round of five requests at each end, and then the four on XRC.
	disturb(t, remote.Mischief{Spare: 2*5 + 4, Corrupt: 1})
	report := tool(t, "selftest").with("-q 1 -n 1").start(t).expect(t, cli.ExitFailure, "corrupt data")
	match(t, report, "\n  xrc +passed\n  dc +failed\nFAIL: dc: corrupt data after a write")
}

func TestSelftestCatchesOneLoss(t *testing.T) {
	disturb(t, remote.Mischief{Spare: 100, Drop: 1})
	report := tool(t, "selftest").with("-n 3 --timeout 8").start(t).expect(t, cli.ExitFailure, "a message was lost")
	match(t, report, "\nFAIL: .*a message was lost")
}
