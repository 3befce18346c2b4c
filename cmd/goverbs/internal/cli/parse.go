package cli

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// errVersion is to -V what flag.ErrHelp is to -h.
var errVersion = errors.New("version requested")

// Parse sets the flags in args, and returns the other arguments. It reads them as
// getopt_long does, except that a long name may also have one dash and cannot be cut
// short, and that "--" shields only the next word.
func (f *Flags) Parse(args []string) (rest []string, err error) {
	for len(args) > 0 && err == nil {
		word := args[0]
		args = args[1:]
		switch {
		case word == "--" && len(args) > 0:
			rest, args = append(rest, args[0]), args[1:]
		case word == "--":
		case word == "-" || !strings.HasPrefix(word, "-"):
			rest = append(rest, word)
		default:
			args, err = f.parseWord(word, args)
		}
	}
	return rest, err
}

// parseWord sets the flag in word, or the bundle of letters. It returns args
// without the value that it took from them.
func (f *Flags) parseWord(word string, args []string) ([]string, error) {
	text, long := strings.CutPrefix(word[1:], "-")
	for first := true; ; first = false {
		name, value, attached := strings.Cut(text, "=")
		// Within a bundle, every name is one letter.
		known := (first || len(name) == 1) && (f.set.Lookup(name) != nil || f.stops[name] != nil)
		bundled := !long && !known
		if bundled {
			_, size := utf8.DecodeRuneInString(text)
			name, value, attached = text[:size], text[size:], true
		}
		if err := f.stops[name]; err != nil {
			return nil, err
		}
		declared := f.set.Lookup(name)
		if declared == nil {
			return nil, fmt.Errorf("flag not defined: %s", word)
		}
		_, isSwitch := declared.Value.(interface{ IsBoolFlag() bool })
		switch {
		case isSwitch && (bundled || !attached):
			text, value = value, "true"
		case !attached && len(args) == 0:
			return nil, fmt.Errorf("flag %s needs an argument", word)
		case !attached:
			value, args = args[0], args[1:]
		}
		if err := declared.Value.Set(value); err != nil {
			return nil, fmt.Errorf("invalid value %q for flag -%s: %w", value, name, err)
		}
		if !isSwitch || !bundled || text == "" {
			return args, nil
		}
	}
}
