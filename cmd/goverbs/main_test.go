package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
)

func run(t *testing.T, args ...string) (status int, stdout, stderr string) {
	var out, err strings.Builder
	status = cli.Run(t.Context(), cli.Console{Out: &out, Err: &err}, commands, args)
	return status, out.String(), err.String()
}

func TestBadUsage(t *testing.T) {
	for args, want := range map[string]string{
		"":                                  "Commands:",
		"pong":                              `no command "pong"`,
		"pingpong --odp":                    "--odp is not supported: messages are in",
		"pingpong -eq":                      "not defined: -eq",
		"perf -Fg3":                         "-g is not supported: .* is -x",
		"perf --output=bandwidth":           "use --json",
		"ib_write_bw":                       "goverbs perf --help",
		"pingpong -s":                       "needs an argument",
		"pingpong -s -1":                    "from 0 to 1073741824",
		"pingpong -n 0":                     "from 1 to",
		"pingpong -p 65536":                 "from 0 to 65535",
		"pingpong -m 1500":                  "want 256, 512",
		"pingpong --type dc":                "want rc, uc, ud or xrc",
		"pingpong --type UD -m 1024":        "does not apply",
		"pingpong --timeout 0":              "1ms or more",
		"pingpong ::1 ::1":                  "at most one host",
		"pingpong --bind ::1 ::1":           "for a server",
		"pingpong localhost:99999":          "port from 1 to 65535",
		"perf localhost":                    `no test "localhost"`,
		"perf atomic_bw -s 16":              "has 8 bytes",
		"perf read_bw -A swap":              "want FETCH_AND_ADD",
		"perf write_lat -s 7":               "at least 8",
		"perf write_lat -e":                 "cannot use -e",
		"perf read_lat -q 2":                "for bandwidth tests",
		"perf read_lat -n 1G":               "keeps every sample",
		"perf send_bw -l 9 -t 8":            "cannot exceed",
		"perf send_lat -b":                  "for bandwidth tests",
		"perf ib_send_lat --run_infinitely": "for bandwidth tests",
		"perf send_bw -a --run_infinitely":  "one size",
		"perf send_bw -RS1":                 "use -T",
		"perf send_bw -c RD":                "want RC, UC",
		"perf send_bw -R -c dc":             "-R connects only RC; for DC use -z",
		"perf read_bw -c UC":                "UC has no read_bw",
		"perf write_lat -c UD":              "UD has no write_lat",
		"pingpong -d absent/0":              "port from 1 to 255",
		"pingpong -d /1":                    "want DEVICE or DEVICE/PORT",
		"pingpong -d absent/1 -i2":          "-d names port 1, and -i port 2",
		"-x":                                "flags follow its name",
		"selftest --server ::1":             "takes no host",
		"selftest -\x1b[2J":                 `-\\x1b\[2J`,
	} {
		// Should a check let one through, there is no such device to run it on.
		words := strings.Fields(args)
		if len(words) > 1 {
			words = append([]string{words[0], "-d", "absent"}, words[1:]...)
		}
		status, stdout, stderr := run(t, words...)
		if status != cli.ExitUsage || stdout != "" {
			t.Errorf("%q: status %d and output %q", args, status, stdout)
		}
		match(t, stderr, want)
	}
}

// takesDevice is false where an address chooses the device, or none is meant.
func takesDevice(c cli.Command) bool {
	return !slices.Contains([]string{"cat", "system", "version"}, c.Name)
}

func TestOtherSpellings(t *testing.T) {
	match(t, answer(t, "version"), `^goverbs \S*, go1\.\S+\n$`)
	for usual, others := range map[string][]string{
		"version":        {"--version", "-version", "-V", "perf -V", "res --version"},
		"--help":         {"help", "-h", "-help"},
		"res --help":     {"help res", "--help res", "resource help", "r -h", "-j res help"},
		"stat --help":    {"statistic help", "st help"},
		"system --help":  {"sys help", "s help"},
		"devices --help": {"dev help", "d help"},
	} {
		for _, other := range others {
			if got := answer(t, other); got != answer(t, usual) {
				t.Errorf("%s is not %s:\n%s", other, usual, got)
			}
		}
	}
}

func TestUnknownDevice(t *testing.T) {
	for _, c := range commands {
		if !takesDevice(c) {
			continue
		}
		status, stdout, stderr := run(t, c.Name, "-d", "absent")
		if status != cli.ExitFailure || stdout != "" || strings.Count(stderr, "\n") != 1 {
			t.Errorf("%s: status %d, output %q, errors %q", c.Name, status, stdout, stderr)
		}
	}
}

func TestHelp(t *testing.T) {
	_, overview, _ := run(t, "--help")
	for _, c := range commands {
		match(t, overview, c.Name+" +"+c.Summary)
		status, stdout, stderr := run(t, c.Name, "--help")
		if status != cli.ExitOK || stderr != "" {
			t.Errorf("%s: status %d, errors %q", c.Name, status, stderr)
		}
		if takesDevice(c) {
			match(t, stdout, "-d, --ib-dev device")
		}
		match(t, stdout, "Examples:\n  goverbs "+c.Name)
		for _, example := range c.Examples {
			example, _, _ = strings.Cut(example, "#")
			flags := cli.NewFlags()
			c.Setup(flags)
			if _, err := flags.Parse(strings.Fields(example)); err != nil {
				t.Errorf("%s %s: %v", c.Name, example, err)
			}
		}
	}
}
