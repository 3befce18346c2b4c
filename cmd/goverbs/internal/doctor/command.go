// Package doctor finds out why RDMA does not work on a machine, and what would fix it.
package doctor

import (
	"context"
	"errors"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
)

// Command is goverbs doctor.
var Command = cli.Command{
	Name:      "doctor",
	Summary:   "find out why RDMA does not work here, and how to fix it",
	Arguments: "[flags]",
	About: `Checks modules, device nodes, providers, the locked-memory limit, ports, GIDs and
MTUs, then moves data between two QPs on each port, and connects through rdma_cm. It
prints the commands that fix what it finds, and runs none of them. The status is 1 if
no port works.

Run it as the user, and in the container, that your program runs in.`,
	Examples: []string{"", "-d mlx5_0 --json", "-d 192.0.2.1"},
	Setup: func(flags *cli.Flags) cli.Action {
		var format listing.Format
		e := &exam{timeout: 10 * time.Second}
		flags.String(&e.only, "d,ib-dev", adapter.DeviceUsage+" (default: all)")
		flags.Duration(&e.timeout, "timeout", "`time` that a port has for its transfer")
		format.Declare(flags)
		return func(ctx context.Context, console cli.Console, args []string) error {
			if len(args) > 0 {
				return cli.Usagef("unexpected argument %q; name a device with -d", args[0])
			}
			if err := e.checkMachine(ctx); err != nil {
				return err
			}
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := e.print(console.Out, format); err != nil {
				return err
			}
			if len(e.working()) == 0 {
				return errors.New("RDMA cannot work until the problems are fixed")
			}
			return nil
		}
	},
}
