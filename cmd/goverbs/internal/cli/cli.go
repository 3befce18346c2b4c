// Package cli is what the commands share towards their user: dispatch, flags,
// help, exit statuses and safe output.
package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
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
	if len(args) == 0 {
		fmt.Fprint(console.Err, overview(commands))
		return ExitUsage
	}
	name, args := args[0], args[1:]
	if slices.Contains([]string{"help", "-h", "-help", "--help"}, name) {
		if len(args) == 0 {
			fmt.Fprint(console.Out, overview(commands))
			return ExitOK
		}
		name, args = args[0], []string{"--help"}
	}
	i := slices.IndexFunc(commands, func(c Command) bool { return c.Name == name })
	if i < 0 {
		fmt.Fprintf(console.Err, "goverbs: there is no command %q\nRun 'goverbs --help' for a list.\n", name)
		return ExitUsage
	}

	err := commands[i].run(ctx, console, args)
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

func (c Command) run(ctx context.Context, console Console, args []string) error {
	flags := NewFlags()
	action := c.Setup(flags)
	args, err := flags.Parse(args)
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprintf(console.Out, "Usage: goverbs %s %s\n\n%s\n\nFlags:\n%s\nExamples:\n", c.Name, c.Arguments, c.About, flags.help())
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
