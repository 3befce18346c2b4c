package cli

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// Flags is a flag set whose flags may have two names, given as "s,size", and may
// follow other arguments. A flag's default is its variable's value.
type Flags struct {
	set   *flag.FlagSet
	lines []string
	// stops has the flags that end parsing, and why.
	stops map[string]error
}

// NewFlags returns an empty set.
func NewFlags() *Flags {
	return &Flags{
		set:   flag.NewFlagSet("", flag.ContinueOnError),
		stops: map[string]error{"h": flag.ErrHelp, "help": flag.ErrHelp, "V": errVersion, "version": errVersion},
	}
}

// declare gives the flag that define creates its second name and its line of help.
func (f *Flags) declare(names string, define func(name string)) {
	short, long, two := strings.Cut(names, ",")
	spelling := "-" + short + ", --" + long
	if !two {
		long, spelling = names, "    --"+names
	}
	define(long)
	defined := f.set.Lookup(long)
	if two {
		f.set.Var(defined.Value, short, defined.Usage)
	}
	argument, usage := flag.UnquoteUsage(defined)
	f.lines = append(f.lines, fmt.Sprintf("  %s %s\t%s\n", spelling, argument, usage))
}

// Func declares a flag that parse interprets. As in package flag, a word of
// usage in back quotes names the argument.
func (f *Flags) Func(names, usage string, parse func(string) error) {
	f.declare(names, func(name string) { f.set.Func(name, usage, parse) })
}

// Bool declares a flag without an argument.
func (f *Flags) Bool(p *bool, names, usage string) {
	f.declare(names, func(name string) { f.set.BoolVar(p, name, *p, usage) })
}

// Ignore declares a flag of another program that asks for what is so anyway.
func (f *Flags) Ignore(names, why string) { f.Bool(new(bool), names, "no effect: "+why) }

// Refuse explains flags of another program that this one lacks. They are given as
// "-o --odp", and help leaves them out.
func (f *Flags) Refuse(spellings, why string) {
	for spelling := range strings.FieldsSeq(spellings) {
		f.stops[strings.TrimLeft(spelling, "-")] = fmt.Errorf("%s is not supported: %s", spelling, why)
	}
}

// String declares a flag for any text.
func (f *Flags) String(p *string, names, usage string) {
	f.declare(names, func(name string) { f.set.StringVar(p, name, *p, usage) })
}

// Int declares a flag for a number from lo to hi. Its help shows the default if
// that is such a number, and not zero.
func (f *Flags) Int(p *int, names string, lo, hi int, usage string) {
	if *p >= max(lo, 1) {
		usage += fmt.Sprintf(" (default %d)", *p)
	}
	f.Func(names, usage, func(text string) (err error) {
		*p, err = parseInt(text, lo, hi)
		return err
	})
}

// parseInt reads a number as C's strtol does, and a binary suffix such as K or MiB.
func parseInt(text string, lo, hi int) (int, error) {
	digits, unit := text, int64(1)
	for i, prefix := range []string{"K", "M", "G"} {
		for _, suffix := range []string{prefix, prefix + "B", prefix + "IB"} {
			if rest, ok := strings.CutSuffix(strings.ToUpper(text), suffix); ok {
				digits, unit = rest, 1<<(10*(i+1))
			}
		}
	}
	n, err := strconv.ParseInt(digits, 0, 32)
	n *= unit
	if err != nil || n < int64(lo) || n > int64(hi) {
		return 0, fmt.Errorf("want a number from %d to %d", lo, hi)
	}
	return int(n), nil
}

// Duration declares a flag for a time, in which a bare number means seconds.
func (f *Flags) Duration(p *time.Duration, names, usage string) {
	if *p != 0 {
		usage += fmt.Sprintf(" (default %v)", *p)
	}
	f.Func(names, usage, func(text string) error {
		withUnit, _ := time.ParseDuration(text)
		seconds, _ := time.ParseDuration(text + "s")
		*p = cmp.Or(withUnit, seconds)
		if *p < time.Millisecond {
			return errors.New("want a time of 1ms or more, such as 30s or 5m")
		}
		return nil
	})
}

func (f *Flags) help() string {
	if len(f.lines) == 0 {
		return ""
	}
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprint(w, strings.Join(f.lines, ""))
	_ = w.Flush() // A Builder never fails.
	return "Flags:\n" + b.String() + "\n"
}
