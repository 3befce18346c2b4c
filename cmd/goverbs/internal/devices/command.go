// Package devices lists RDMA devices with their ports, GIDs and limits.
package devices

import (
	"context"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
)

// Command is goverbs devices.
var Command = cli.Command{
	Name:      "devices",
	Summary:   "list devices with their ports, GIDs and limits",
	Arguments: "[flags]",
	About: `Lists each device with its PCI address, NUMA node, ports and GIDs, and marks the GID
that a port uses by default. A device that cannot be opened is listed with the reason.`,
	Examples: []string{"", "-v -d mlx5_0", "--json"},
	Setup: func(flags *cli.Flags) cli.Action {
		var (
			only    string
			verbose bool
			format  listing.Format
		)
		flags.String(&only, "d,ib-dev", adapter.DeviceUsage+" (default: all)")
		flags.Bool(&verbose, "v,verbose", "print every attribute and limit, as --json does")
		format.Declare(flags)
		return func(ctx context.Context, console cli.Console, args []string) error {
			if len(args) > 0 {
				return cli.Usagef("unexpected argument %q; name a device with -d", args[0])
			}
			devices, err := list(ctx, only)
			if len(devices) > 0 {
				console.NoteMissing(deviceClass, "PCI addresses, NUMA nodes, boards or names of the GIDs' interfaces")
			}
			switch {
			case err != nil:
				return err
			case format.JSON:
				return listing.JSON(console.Out, devices)
			}
			return printAll(console, devices, verbose)
		}
	},
}
