//go:build linux

package main

import (
	"errors"
	"strings"
	"testing"
)

// The inputs are what a test binary prints under -test.v=test2json, with ^ for
// its framing byte.
func TestReport(t *testing.T) {
	const (
		pass = "^=== RUN   TestA\n    a_test.go:1: chatter\n^--- PASS: TestA (0.00s)\n^=== NAME  \n"
		fail = "^=== RUN   TestB\n    a_test.go:2: got 1, want 2\n^--- FAIL: TestB (0.00s)\n^=== NAME  \n"
		skip = "^=== RUN   TestC\n    a_test.go:3: needs Linux 6.2\n^--- SKIP: TestC (0.00s)\n^=== NAME  \n"
		host = "^=== RUN   TestD\n    a_test.go:4: needs the host\n^--- SKIP: TestD (0.00s)\n^=== NAME  \n"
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
		{
			name: "skip", stdout: pass + skip + host, want: tally{passed: 1, skipped: 1},
			shown: []string{"skip  ./p TestC: a_test.go:3: needs Linux 6.2"}, hidden: "TestD",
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
			r := report{verbose: tt.verbose}
			r.addPackage("./p", events, tt.stderr, !tt.exitedBadly, 0)
			r.require("./p", tt.only, events)
			r.conclude(tt.guestErr)
			if r.tally != tt.want {
				t.Errorf("got %v, want %v", r.tally, tt.want)
			}
			text := r.text.String()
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
