package cli

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

func TestNumbers(t *testing.T) {
	for text, want := range map[string]int{"12": 12, "0x1b": 27, "010": 8, "4k": 4096, "4KB": 4096, "2MiB": 2 << 20, "1G": 1 << 30} {
		if got, err := parseInt(text, 1, 1<<30); got != want || err != nil {
			t.Errorf("%q: %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "K", "0", "-1", "1.5", "2G", "4x", "2147483647G", "18446744073709551617"} {
		if got, err := parseInt(text, 1, 1<<30); err == nil {
			t.Errorf("%q is accepted as %d", text, got)
		}
	}
}

func TestFlagSpellings(t *testing.T) {
	for _, args := range []string{
		"-s 7 -e -D 90 host", "--size=7 host --events --duration 1m30s", "host -size 7 -e -D=1.5m",
		"-es7 -D90 host", "-es 7 -duration=90 -- host", "-ees=7 host -eD 90", "-events=true -s=7 -D1m30s host --",
	} {
		var size int
		var events bool
		var duration time.Duration
		flags := NewFlags()
		flags.Int(&size, "s,size", 0, 9, "")
		flags.Bool(&events, "e,events", "")
		flags.Duration(&duration, "D,duration", "")
		rest, err := flags.Parse(strings.Fields(args))
		if err != nil || size != 7 || !events || duration != 90*time.Second || !slices.Equal(rest, []string{"host"}) {
			t.Errorf("%s: %d %t %v %q, %v", args, size, events, duration, rest, err)
		}
	}
}

func TestBundles(t *testing.T) {
	for args, want := range map[string]string{
		"-ec": "e c", "-ce": "c e", "-ecsl": "e c s=l", "-sl 3": "sl=3", "-esl": "e s=l", "-s -e": "s=-e", "-sa=b": "s=a=b",
		"-ex": "not defined: -ex", "--ec": "not defined: --ec", "-e\xff": "not defined", "-es": "-es needs an argument",
		"-eh": "help requested", "-eV": "version requested", "-=": "not defined", "-e=maybe": "invalid value",
	} {
		var seen []string
		flags := NewFlags()
		for _, name := range []string{"e", "c"} {
			flags.set.BoolFunc(name, "", func(text string) error {
				seen = append(seen, name)
				_, err := strconv.ParseBool(text)
				return err
			})
		}
		for _, name := range []string{"s", "sl"} {
			flags.Func(name, "", func(text string) error {
				seen = append(seen, name+"="+text)
				return nil
			})
		}
		_, err := flags.Parse(strings.Fields(args))
		if err == nil && strings.Join(seen, " ") != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %q, %v; want %s", args, seen, err, want)
		}
	}
}

func TestText(t *testing.T) {
	for text, want := range map[string]string{
		`mlx5_0 "é" it's`: `mlx5_0 "é" it's`,
		"\x1b[2J\r\n\x7f": `\x1b[2J\r\n\x7f`,
		"\u009b\u202e":    `\u009b\u202e`,
		"\x9b":            "\ufffd",
	} {
		if got := Text(text); got != want {
			t.Errorf("%q: %q, want %q", text, got, want)
		}
	}
}

func TestProgressOnlyOnATerminal(t *testing.T) {
	for _, terminal := range []bool{false, true} {
		var screen strings.Builder
		Console{Err: &screen, Terminal: terminal}.Progress(func() string { return "busy" })()
		if got := screen.String(); terminal != strings.HasSuffix(got, "busy\r\x1b[K") || !terminal && got != "" {
			t.Errorf("terminal %t: %q", terminal, got)
		}
	}
}
