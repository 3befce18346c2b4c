// Package system shows the settings of the kernel's RDMA subsystem.
package system

import (
	"context"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
	"github.com/goverbs/goverbs/netlink"
)

// Command is "goverbs system".
var Command = cli.Command{
	Name:      "system",
	Object:    "system",
	Summary:   "show the settings of the RDMA subsystem",
	Arguments: "[flags] [show [netns]]",
	About:     "Show whether network namespaces share devices, and whether registered memory survives a fork.",
	Examples:  []string{"", "show --json"},
	Setup: func(flags *cli.Flags) cli.Action {
		var format listing.Format
		format.Declare(flags)
		return func(ctx context.Context, console cli.Console, args []string) error {
			if rest, _ := fields.CutShow(args); len(rest) > 1 || len(rest) == 1 && rest[0] != "netns" {
				return cli.Usagef("want show or no argument, not %q", args)
			}
			conn, err := netlink.Dial()
			if err != nil {
				return err
			}
			defer conn.Close()
			s, err := conn.System(ctx)
			if err != nil {
				return err
			}
			return fields.Print(console.Out, format, []fields.Row{{fields.Of("netns", s.NamespaceMode), fields.Maybe("copy-on-fork", s.CopyOnFork)}})
		}
	},
}
