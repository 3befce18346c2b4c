// Package devices lists RDMA devices with their ports, GIDs and limits.
package devices

import (
	"context"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
)

// Command is goverbs devices.
var Command = cli.Command{
	Name:      "devices",
	Object:    "devices",
	Resembles: `devinfo|^ibv_devices|^ibstat|^ibdev2netdev|^show_gids`,
	Summary:   "list devices with their ports, GIDs and limits",
	Arguments: "[flags] [show [DEVICE]]",
	About: `Lists each device with its PCI address, NUMA node, ports and GIDs, and marks the GID
that a port uses by default. A device that cannot be opened is listed with the reason.`,
	Examples: []string{"", "-v -d mlx5_0", "--json", "show mlx5_0/1"},
	Setup: func(flags *cli.Flags) cli.Action {
		var (
			selection fields.Selection
			verbose   bool
		)
		selection.Declare(flags)
		flags.Bool(&verbose, "v,verbose", "print every attribute and limit, as --json does")
		flags.Refuse("-i --ib-port", "give -d DEVICE/PORT")
		flags.Refuse("-l --list", "for names, take ifname from --json")
		return func(ctx context.Context, console cli.Console, args []string) error {
			if err := selection.ShowDevice(args); err != nil {
				return err
			}
			devices, err := list(ctx, selection.Device)
			if len(devices) > 0 {
				console.NoteMissing(deviceClass, "PCI addresses, NUMA nodes, boards or names of the GIDs' interfaces")
			}
			switch {
			case err != nil:
				return err
			case selection.Format.JSON:
				return listing.JSON(console.Out, devices)
			}
			return printAll(console, devices, verbose)
		}
	},
}
