// Package monitor reports RDMA devices as they come and go.
package monitor

import (
	"context"
	"fmt"
	"io"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// Command is "goverbs monitor".
var Command = cli.Command{
	Name:      "monitor",
	Object:    "monitor",
	Summary:   "report devices as they come and go",
	Arguments: "[flags]",
	About: `Print a line when a device is added or removed, or a port gains or loses its network
interface, until interrupted. This needs Linux 6.12.

That kernel reports neither a rename nor a move between network namespaces. It tells
only a device's own namespace, so a container that shares the host's devices hears nothing.`,
	Examples: []string{"        # for a person", "--json  # for a script"},
	Setup: func(flags *cli.Flags) cli.Action {
		var asJSON bool
		var device string
		flags.String(&device, "d,ib-dev", adapter.DeviceUsage+"; it must exist (default: all)")
		flags.Bool(&asJSON, "j,json", "print each event as a JSON object on one line")
		return func(ctx context.Context, console cli.Console, args []string) error {
			if len(args) > 0 {
				return cli.Usagef("want no argument, not %q", args)
			}
			show := printText
			if asJSON {
				show = printJSON
			}
			if err := run(ctx, console, device, show); ctx.Err() == nil {
				return err
			}
			return nil // An interrupt is how monitoring ends.
		}
	},
}

func run(ctx context.Context, console cli.Console, only string, show func(io.Writer, netlink.Event) error) error {
	conn, err := netlink.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	events, err := conn.Events(ctx)
	if err != nil {
		return err
	}
	var device uverbs.DeviceInfo
	var port int
	if only != "" {
		device, port, err = adapter.Find(only)
		if err != nil {
			return err
		}
	}
	fmt.Fprintln(console.Err, "goverbs monitor: waiting for events")
	for event, err := range events {
		if err != nil {
			return err
		}
		if only != "" && (!event.Device.Valid || event.Device.Value != device.Index) {
			continue
		}
		if port != 0 && event.Port.Valid && event.Port.Value != port {
			continue
		}
		if err := show(console.Out, event); err != nil {
			return err
		}
	}
	return nil
}

func printText(w io.Writer, event netlink.Event) error {
	line := fmt.Sprintf("%-13v  %s", event.Type, event.DeviceName)
	if event.Port.Valid {
		line += fmt.Sprintf(" port %d", event.Port.Value)
	}
	if event.Interface.Valid {
		line += " netdev " + event.Interface.Value.Name
	}
	_, err := fmt.Fprintln(w, cli.Text(line))
	return err
}

func printJSON(w io.Writer, event netlink.Event) error {
	netdev := event.Interface
	return listing.JSONLine(w, fields.Row{
		fields.Of("event_type", event.Type), fields.Maybe("rdma_index", event.Device),
		fields.If(event.Device.Valid, "rdma_dev", event.DeviceName), fields.Maybe("port", event.Port),
		fields.If(netdev.Valid, "netdev_idx", netdev.Value.Index), fields.If(netdev.Valid, "netdev_name", netdev.Value.Name),
	})
}
