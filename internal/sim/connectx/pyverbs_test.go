//go:build linux

package connectx_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

// Debian's python3-pyverbs installs rdma-core's suite here, partly compressed.
const (
	suiteDir     = "/usr/share/doc/rdma-core/tests"
	systemPython = "/usr/bin/python3"
)

// suiteGroups matches the groups that are run. The SRQ cases are in
// parent_domain, and the window cases in mr.
var suiteGroups = regexp.MustCompile(
	`^tests\.test_(pd|mr|addr|cq|cq_events|cqex|qp|qpex|atomic|device|parent_domain|relaxed_ordering|mlx5_cq|mlx5_timestamp)\.`)

// exclusions maps patterns of test names to why they are left out. Any other
// test has to pass, and may not skip itself.
func (a adapter) exclusions() map[string]string {
	left := map[string]string{
		`xrc`:                       "the model has no XRC QPs",
		`_raw_`:                     "the model carries no Ethernet frames",
		`_dm($|_)`:                  "the model has no device memory",
		`dmabuf`:                    "needs a GPU; model_memory.c uses a udmabuf",
		`atomic_write`:              "mlx5 has no atomic write",
		`dv_cq_(compression|padd)`:  "the model neither compresses nor pads CQEs",
		`scatter_to_cqe_control_by`: "needs DC QPs; model_transport.c covers scatter-to-CQE",
		`huge_page`:                 "guests reserve no huge pages",
	}
	if !a.RealTime {
		left[`real_time`] = "this profile has no real-time clock"
	}
	if a.InfiniBand {
		left[`create_ah_roce`] = "is for RoCE"
	}
	if a.NoAtomics {
		left[`atomic`] = "this profile has no atomics"
	}
	return left
}

func unpackSuite(t *testing.T) (runner string) {
	t.Helper()
	files, err := os.ReadDir(suiteDir)
	must(t, err)
	dir := filepath.Join(t.TempDir(), "tests")
	must(t, os.Mkdir(dir, 0o755))
	for _, file := range files {
		text, err := os.ReadFile(filepath.Join(suiteDir, file.Name()))
		must(t, err)
		name, compressed := strings.CutSuffix(file.Name(), ".gz")
		if compressed {
			r, err := gzip.NewReader(bytes.NewReader(text))
			must(t, err)
			text, err = io.ReadAll(r)
			must(t, err)
		}
		must(t, os.WriteFile(filepath.Join(dir, name), text, 0o644))
	}
	return filepath.Join(dir, "run_tests.py")
}

func TestPyverbs(t *testing.T) {
	a := model(t)
	runner := unpackSuite(t)
	var selected []string
	exclusions := a.exclusions()
tests:
	for name := range strings.FieldsSeq(run(t, systemPython, runner, "--list-tests")) {
		if !suiteGroups.MatchString(name) {
			continue
		}
		for pattern, reason := range exclusions {
			if regexp.MustCompile(pattern).MatchString(name) {
				t.Logf("left out %s: %s", name, reason)
				continue tests
			}
		}
		selected = append(selected, name)
	}
	if len(selected) == 0 {
		t.Fatal("the suite has none of the tests")
	}

	gid := a.gid(t)
	if a.InfiniBand {
		gid = "0"
	}
	args := append([]string{runner, "-v", "--dev", a.device, "--gid", gid}, selected...)
	out, err := exec.CommandContext(limit(t, 8*time.Minute), systemPython, args...).CombinedOutput()
	// With skipped tests, unittest's verdict is "OK (skipped=1)".
	if err != nil || !regexp.MustCompile(`(?m)^OK$`).Match(out) {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("%d tests passed", len(selected))
}
