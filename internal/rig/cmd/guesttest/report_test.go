//go:build linux

package main

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
)

// The inputs are what a test binary prints under -test.v=test2json, with ^ for
// its framing byte.
func TestReport(t *testing.T) {
	const (
		pass = "^=== RUN   TestA\n    a_test.go:1: chatter\n^--- PASS: TestA (0.00s)\n^=== NAME  \n"
		fail = "^=== RUN   TestB\n    a_test.go:2: got 1, want 2\n^--- FAIL: TestB (0.00s)\n^=== NAME  \n"
		skip = "^=== RUN   TestC\n^=== ATTR  TestC need RoCE\n    a_test.go:3: needs RoCE\n^--- SKIP: TestC (0.00s)\n^=== NAME  \n"
		bare = "^=== RUN   TestD\n    a_test.go:4: needs RoCE\n^--- SKIP: TestD (0.00s)\n^=== NAME  \n"
		met  = "^=== RUN   TestF\n^=== ATTR  TestF need atomics\n    a_test.go:6: needs atomics\n^--- SKIP: TestF (0.00s)\n^=== NAME  \n"
		hang = "^=== RUN   TestE\n    a_test.go:5: last words\n"
	)
	for _, tt := range []struct {
		name, stdout, stderr string
		exitedBadly, verbose bool
		guestErr             error
		only                 []string
		want                 tally
		shown                []string
		hidden               string
	}{
		{name: "pass", stdout: pass, want: tally{passed: 1}, shown: []string{"ok    ./p"}, hidden: "chatter"},
		{name: "verbose", stdout: pass, verbose: true, want: tally{passed: 1}, shown: []string{"chatter"}, hidden: "FAIL"},
		{
			name: "fail", stdout: pass + fail, exitedBadly: true, want: tally{passed: 1, failed: 1},
			shown: []string{"got 1, want 2", "FAIL  ./p"}, hidden: "chatter",
		},
		{name: "expected skips", stdout: pass + skip + skip, want: tally{passed: 1, skipped: 2}, shown: []string{"2  RoCE"}, hidden: "TestC"},
		{
			name: "skip without a need", stdout: pass + bare, want: tally{passed: 1, failed: 1},
			shown: []string{"FAIL  row: ./p TestD skipped (a_test.go:4: needs RoCE), which names no need"}, hidden: "  RoCE",
		},
		{
			name: "skip for a need that is met", stdout: pass + met, want: tally{passed: 1, failed: 1},
			shown: []string{"FAIL  row: ./p TestF skipped", `should have "atomics"`, "expect.go"}, hidden: "  atomics",
		},
		{
			name: "renamed test", stdout: pass, only: []string{"A", "Z"}, want: tally{passed: 1, failed: 1},
			shown: []string{"asks for TestZ"}, hidden: "TestA",
		},
		{name: "only skips", stdout: skip, want: tally{failed: 1, skipped: 1}, shown: []string{"no test ran"}, hidden: "RUN"},
		{
			name: "crash", stdout: pass + fail + hang, stderr: "fatal error: boom\n", exitedBadly: true, want: tally{passed: 1, failed: 2},
			shown: []string{"last words", "fatal error: boom"}, hidden: "chatter",
		},
		{
			name: "bad exit after the tests", stdout: pass + "^PASS\nleaked a descriptor\n", exitedBadly: true,
			want: tally{passed: 1, failed: 1}, shown: []string{"leaked a descriptor"}, hidden: "chatter",
		},
		{
			name: "guest fails afterwards", stdout: pass, guestErr: errors.New("kernel fault"), want: tally{passed: 1, failed: 1},
			shown: []string{"FAIL  kernel fault"}, hidden: "chatter",
		},
	} {
		t.Run(tt.name, func(t *testing.T) {
			events, err := parse(t.Context(), strings.NewReader(strings.ReplaceAll(tt.stdout, "^", "\x16")))
			if err != nil {
				t.Fatal(err)
			}
			r := report{lacks: lacks{need.RoCE: true}, skips: skips{}, verbose: tt.verbose}
			r.addPackage("./p", events, tt.stderr, !tt.exitedBadly, 0)
			r.require("./p", tt.only, events)
			r.conclude(tt.guestErr)
			if r.tally != tt.want {
				t.Errorf("got %v, want %v", r.tally, tt.want)
			}
			total := summary{skips: skips{}}
			total.add("row", &r)
			text := r.text.String() + total.String()
			for _, s := range tt.shown {
				if !strings.Contains(text, s) {
					t.Errorf("%q is missing from:\n%s", s, text)
				}
			}
			if strings.Contains(text, tt.hidden) {
				t.Errorf("%q is in:\n%s", tt.hidden, text)
			}
		})
	}
}

func TestInterleavedPackages(t *testing.T) {
	r := report{skips: skips{}}
	r.addPackages([]event{
		{Action: "build-output", Output: "c.go:1: undefined: x\n"},
		{Action: "output", Package: "/a", Test: "TestA", Output: "chatter\n"},
		{Action: "output", Package: "/b", Test: "TestA", Output: "last words\n"},
		{Action: "pass", Package: "/a", Test: "TestA"},
		{Action: "pass", Package: "/a"},
		{Action: "fail", Package: "/b"},
		{Action: "fail", Package: "/c"},
		{Action: "skip", Package: "/untested"},
	})
	want := []string{"./b TestA did not end", "./c failed outside its tests"}
	if r.tally != (tally{passed: 1, failed: 2}) || !slices.Equal(r.faults, want) {
		t.Errorf("got %v and %q, want %q", r.tally, r.faults, want)
	}
	if text := r.text.String(); !strings.Contains(text, "undefined") || !strings.Contains(text, "last words") || strings.Contains(text, "chatter") {
		t.Errorf("got:\n%s", text)
	}
}
