// Package cli is what the commands share towards their user: dispatch, flags,
// help, exit statuses and safe output.
package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// The exit statuses.
const (
	ExitOK          = 0
	ExitFailure     = 1
	ExitUsage       = 2
	ExitInterrupted = 130
)

// Command is a subcommand.
type Command struct {
	Name, Summary string
	// Object is the command's name in rdma(8), if it has one. As there, any beginning
	// of it will do, and means the first command that has it.
	Object string
	// Resembles matches the names of other programs that do the same job.
	Resembles string
	// Arguments follows the name in the usage line, and About follows that line.
	Arguments, About string
	// Examples are command lines, without the program's and the command's name.
	Examples []string
	// Setup declares the flags, and returns what to run once they are parsed.
	Setup func(*Flags) Action
}

// Action does a command's work, given the arguments that are not flags.
type Action func(ctx context.Context, console Console, args []string) error

type usageError struct{ error }

// Usagef returns an error that blames the command line.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Run runs the command that args name, and returns the exit status.
func Run(ctx context.Context, console Console, commands []Command, args []string) int {
	line := args
	args, err := commandFirst(args)
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(console.Out, overview(commands))
		return ExitOK
	case err != nil:
		fmt.Fprintf(console.Err, "goverbs: %s\nA command's flags follow its name. Run 'goverbs --help' for a list.\n", Text(err.Error()))
		return ExitUsage
	case len(args) == 0:
		fmt.Fprint(console.Err, overview(commands))
		return ExitUsage
	}
	name := args[0]
	i := slices.IndexFunc(commands, func(c Command) bool { return c.Name == name || Abbreviates(name, c.Object) })
	if i < 0 {
		fmt.Fprintf(console.Err, "goverbs: there is no command %q\n%s\n", name, advice(commands, name, line))
		return ExitUsage
	}

	name = commands[i].Name
	err = commands[i].run(ctx, console, args[1:])
	switch {
	case err == nil:
		return ExitOK
	case ctx.Err() != nil:
		fmt.Fprintf(console.Err, "goverbs %s: interrupted\n", name)
		return ExitInterrupted
	}
	fmt.Fprintf(console.Err, "goverbs %s: %s\n", name, Text(err.Error()))
	if errors.As(err, new(usageError)) {
		fmt.Fprintf(console.Err, "Run 'goverbs %s --help' for usage.\n", name)
		return ExitUsage
	}
	return ExitFailure
}

// advice is for a line whose command does not exist.
func advice(commands []Command, name string, line []string) string {
	for _, c := range commands {
		if c.Resembles != "" && regexp.MustCompile(c.Resembles).MatchString(name) {
			return fmt.Sprintf("For its like, run 'goverbs %s --help'.", c.Name)
		}
	}
	if line[0] == "-d" {
		return "Before a command, -d asks for details, as in rdma(8). To name a device, put it after the command."
	}
	return "Run 'goverbs --help' for a list."
}

// Abbreviates reports whether word is full, or its beginning.
func Abbreviates(word, full string) bool { return word != "" && strings.HasPrefix(full, word) }

// commandFirst rewrites a line that begins with "help", or with the options that
// rdma(8) takes before its object. Help without a command is flag.ErrHelp.
func commandFirst(args []string) ([]string, error) {
	n := 0
	for n < len(args) && (args[n] == "help" || strings.HasPrefix(args[n], "-")) {
		n++
	}
	var json bool
	flags := NewFlags()
	flags.Bool(&json, "j,json", "")
	flags.Ignore("p,pretty", "")
	flags.Ignore("d,details", "")
	words, err := flags.Parse(args[:n])
	if slices.Contains(words, "help") {
		err = flag.ErrHelp
	}
	switch {
	case errors.Is(err, errVersion):
		return []string{Version.Name}, nil
	case errors.Is(err, flag.ErrHelp) && n < len(args):
		return []string{args[n], "--help"}, nil
	case json && n < len(args):
		return slices.Concat(args[n:n+1], []string{"--json"}, args[n+1:]), err
	}
	return args[n:], err
}

// withoutDetails drops rdma(8)'s -d and -dd, where they cannot be naming a device.
func withoutDetails(args []string) (rest []string) {
	for i, word := range args {
		valueless := i+1 == len(args) || strings.HasPrefix(args[i+1], "-")
		if word != "-dd" && word != "--details" && (word != "-d" || !valueless) {
			rest = append(rest, word)
		}
	}
	return rest
}

func (c Command) run(ctx context.Context, console Console, args []string) error {
	if c.Object != "" {
		args = withoutDetails(args)
	}
	flags := NewFlags()
	action := c.Setup(flags)
	args, err := flags.Parse(args)
	if errors.Is(err, errVersion) {
		return printVersion(ctx, console, nil)
	}
	if errors.Is(err, flag.ErrHelp) || c.Object != "" && slices.Equal(args, []string{"help"}) {
		fmt.Fprintf(console.Out, "Usage: goverbs %s %s\n\n%s\n\n%sExamples:\n", c.Name, c.Arguments, c.About, flags.help())
		for _, example := range c.Examples {
			fmt.Fprintf(console.Out, "  goverbs %s %s\n", c.Name, example)
		}
		return nil
	}
	if err != nil {
		return usageError{err}
	}
	return action(ctx, console, args)
}

func overview(commands []Command) string {
	var b strings.Builder
	b.WriteString("Usage: goverbs COMMAND [flags] [arguments]\n\nCommands:\n")
	for _, c := range commands {
		fmt.Fprintf(&b, "  %-10s %s\n", c.Name, c.Summary)
	}
	b.WriteString("\nRun 'goverbs COMMAND --help' for its flags and examples.\n")
	return b.String()
}
