package cli

import (
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
)

// Version is "goverbs version".
var Version = Command{
	Name:     "version",
	Summary:  "print the version; so do -V and --version",
	About:    "Print the version of goverbs, and of the Go that built it.",
	Examples: []string{""},
	Setup:    func(*Flags) Action { return printVersion },
}

// Build names this program's version and its compiler's.
func Build() string {
	version := "(unknown)"
	if info, ok := debug.ReadBuildInfo(); ok {
		version = info.Main.Version
	}
	return fmt.Sprintf("goverbs %s, %s", version, runtime.Version())
}

func printVersion(_ context.Context, console Console, args []string) error {
	if len(args) > 0 {
		return Usagef("want no argument, not %q", args)
	}
	_, err := fmt.Fprintln(console.Out, Build())
	return err
}
