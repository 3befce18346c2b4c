package outside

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

// Pyverbs runs the tests of rdma-core's suite whose names match groups. Exclusions
// maps patterns of names to why they are left out. Any other test has to pass,
// and may not skip itself.
func Pyverbs(t *testing.T, device, gid string, groups *regexp.Regexp, exclusions map[string]string) {
	t.Helper()
	runner := unpackSuite(t)
	var selected []string
tests:
	for name := range strings.FieldsSeq(Run(t, systemPython, runner, "--list-tests")) {
		if !groups.MatchString(name) {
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

	args := append([]string{runner, "-v", "--dev", device, "--gid", gid}, selected...)
	out, err := exec.CommandContext(limit(t, 8*time.Minute), systemPython, args...).CombinedOutput()
	// With skipped tests, unittest's verdict is "OK (skipped=1)".
	if err != nil || !regexp.MustCompile(`(?m)^OK$`).Match(out) {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("%d tests passed", len(selected))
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

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
