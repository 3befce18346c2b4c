// Package link lists RDMA ports, and adds and deletes software devices.
package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/netlink"
)

// Command is "goverbs link".
var Command = cli.Command{
	Name:      "link",
	Object:    "link",
	Summary:   "list ports, or add or delete a software device",
	Arguments: "[flags] [show [DEVICE] | add NAME INTERFACE | del NAME]",
	About: `Without arguments, list the ports. Adding and deleting need CAP_NET_ADMIN.

If processes have the device open, del names them and stops, unless given --wait.
Then Linux 7.3 takes the device from them; 6.12 waits until they have closed it, and
nothing can interrupt that.`,
	Examples: []string{
		"                               # ports and their state",
		"show rxe0/1                    # one port",
		"add rxe0 eth0                  # Soft-RoCE on eth0",
		"add rxe0 type rxe netdev eth0  # the same, as rdma(8) spells it",
		"del rxe0",
	},
	Setup: func(flags *cli.Flags) cli.Action {
		var o options
		o.Declare(flags)
		flags.String(&o.driver, "type", "the `driver` to add: rxe or siw (default rxe)")
		flags.Bool(&o.wait, "wait", "delete even if processes hold the device, and wait for them")
		return o.run
	},
}

type options struct {
	fields.Selection
	driver string
	wait   bool
}

func (o *options) run(ctx context.Context, console cli.Console, args []string) error {
	var change func(*netlink.Conn) error
	_, show := fields.CutShow(args)
	switch {
	case len(args) == 0 || show:
		if err := o.ShowDevice(args); err != nil {
			return err
		}
		return o.List(ctx, console.Out, ports)
	case len(args) == 3 && args[0] == "add":
		change = func(conn *netlink.Conn) error { return conn.AddLink(ctx, args[1], cmp.Or(o.driver, "rxe"), args[2]) }
	case len(args) == 6 && args[0] == "add" && args[2] == "type" && args[4] == "netdev":
		change = func(conn *netlink.Conn) error { return conn.AddLink(ctx, args[1], args[3], args[5]) }
	case len(args) == 2 && cli.Abbreviates(args[0], "delete"):
		change = func(conn *netlink.Conn) error { return o.remove(ctx, console, conn, args[1]) }
	default:
		return cli.Usagef("want add NAME INTERFACE, del NAME, show [DEVICE] or no argument, not %q", args)
	}
	conn, err := netlink.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	return change(conn)
}

func ports(ctx context.Context, conn *netlink.Conn, device netlink.Device) (rows []fields.Row, err error) {
	ports, err := conn.Ports(ctx, device.Index)
	for _, p := range ports {
		rows = append(rows, fields.Row{
			fields.Of("port", p.Number), fields.Maybe("subnet_prefix", p.SubnetPrefix),
			fields.Maybe("lid", p.LID), fields.Maybe("sm_lid", p.ManagerLID), fields.Maybe("lmc", p.LMC),
			fields.Of("state", p.State), fields.Of("physical_state", p.PhysicalState),
			fields.If(p.Interface.Valid, "netdev", p.Interface.Value.Name), fields.If(p.Interface.Valid, "netdev_index", p.Interface.Value.Index),
		})
	}
	return rows, err
}

func (o *options) remove(ctx context.Context, console cli.Console, conn *netlink.Conn, name string) error {
	if strings.Contains(name, "/") {
		return cli.Usagef("del takes a whole device, not the port %q", name)
	}
	device, err := conn.DeviceByName(ctx, name)
	if err != nil {
		return err
	}
	held, err := holders(ctx, conn, device.Index)
	// Before Linux 5.13 the kernel does not list them.
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	if len(held) > 0 {
		// Nobody should end a process for a deletion that would be refused anyway.
		if err := deletable(ctx, conn, device); err != nil {
			return err
		}
		who := strings.Join(held, ", ")
		if !o.wait {
			return fmt.Errorf("%s is held by %s; end them first, or use --wait", name, who)
		}
		fmt.Fprintln(console.Err, cli.Text(fmt.Sprintf("goverbs link: waiting for %s to close %s", who, name)))
	}
	return conn.DeleteLink(ctx, device.Index)
}

// deletable foresees the kernel's refusal, without starting a deletion.
func deletable(ctx context.Context, conn *netlink.Conn, device netlink.Device) error {
	node, err := conn.Uverbs(ctx, device.Index)
	if err != nil {
		return err
	}
	if driver := node.Driver.String(); driver != "rxe" && driver != "siw" {
		return fmt.Errorf("%s is not a software device: its driver is %s", device.Name, driver)
	}
	// The kernel checks privilege before it looks for the device, and its indices have 31 bits.
	const noDevice = math.MaxUint32
	if errors.Is(conn.DeleteLink(ctx, noDevice), syscall.EPERM) {
		return fmt.Errorf("deleting %s needs CAP_NET_ADMIN", device.Name)
	}
	return nil
}

func holders(ctx context.Context, conn *netlink.Conn, device netlink.DeviceIndex) (names []string, err error) {
	for opened, err := range conn.Contexts(ctx, device) {
		if err != nil {
			return nil, err
		}
		holder := "a process that is not visible from here"
		if pid, name, err := opened.Owner.Process(); err == nil {
			holder = fmt.Sprintf("%s (pid %d)", name, pid)
		}
		if !slices.Contains(names, holder) {
			names = append(names, holder)
		}
	}
	return names, nil
}
