// Package stat shows the counters of ports and QPs, and how fast they grow.
package stat

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/netlink"
)

// Command is "goverbs stat".
var Command = cli.Command{
	Name:      "stat",
	Object:    "statistic",
	Summary:   "show counters, or watch their rates",
	Arguments: "[flags] [qp] [show] [link DEVICE] [FILTER VALUE]...",
	About: `Show each port's counters: its driver's, and those of traffic and link errors where
sysfs has them. With qp, show the counters that are bound to QPs. Watching prints a
report after each interval, with the increase per second. The filters are those of res.`,
	Examples: []string{
		"-d mlx5_0           # one device's totals",
		"show link mlx5_0/1  # one port's",
		"-w 1s               # rates, until interrupted",
		"-w 10s -n 1 --json  # one measurement, for a script",
	},
	Setup: func(flags *cli.Flags) cli.Action {
		var o options
		o.Declare(flags)
		flags.Duration(&o.interval, "w,watch", "report rates at this `interval`")
		flags.Int(&o.count, "n,count", 1, math.MaxInt32, "stop watching after this `number` of reports")
		return o.run
	},
}

type options struct {
	fields.Selection
	interval time.Duration
	count    int
	read     func(context.Context, *netlink.Conn, netlink.Device) ([]group, error)
}

// A group is the counters of a port, or of a set of QPs, at one time.
type group struct {
	id       groupID
	about    fields.Row
	counters []netlink.Counter
	read     time.Time
}

type groupID struct {
	device netlink.DeviceIndex
	port   int
	set    netlink.CounterSetID
}

func (o *options) run(ctx context.Context, console cli.Console, args []string) error {
	if o.count != 0 && o.interval == 0 {
		return cli.Usagef("--count goes with --watch")
	}
	o.read = readPorts
	var like fields.Row
	args, _ = fields.CutShow(args)
	sets := len(args) > 0 && args[0] == "qp"
	if sets {
		o.read, like = readSets, describeSet(netlink.CounterSet{}, fields.Owners{})
		args, _ = fields.CutShow(args[1:])
	}
	switch {
	case len(args) == 0:
	case slices.Contains([]string{"mode", "set", "unset", "bind", "unbind"}, args[0]):
		return cli.Usagef("stat only shows counters; for %s, use rdma statistic", args[0])
	case !sets && args[0] != "link" && args[0] != "dev":
		return cli.Usagef("want qp, show, link DEVICE or no argument, not %q", args)
	}
	if err := o.Filter(args, like); err != nil {
		return err
	}
	conn, err := netlink.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	first, err := o.sample(ctx, conn)
	if err != nil {
		return err
	}
	if !sets {
		console.NoteMissing("/sys/class/infiniband", "counters of traffic or link errors")
	} else {
		console.NoteMissing("/proc/self", "names of processes")
	}
	if o.interval == 0 {
		return o.print(console.Out, nil, first)
	}
	if err := o.watch(ctx, console.Out, conn, first); ctx.Err() == nil {
		return err
	}
	return nil // An interrupt is how watching ends.
}

func (o *options) watch(ctx context.Context, w io.Writer, conn *netlink.Conn, before []group) error {
	tick := time.Tick(o.interval)
	for n := 0; o.count == 0 || n < o.count; n++ {
		select {
		case <-tick:
		case <-ctx.Done():
		}
		now, err := o.sample(ctx, conn)
		if err != nil {
			return err
		}
		if n > 0 && !o.Format.JSON {
			fmt.Fprintln(w)
		}
		if err := o.print(w, before, now); err != nil {
			return err
		}
		before = now
	}
	return nil
}

func (o *options) sample(ctx context.Context, conn *netlink.Conn) (all []group, err error) {
	devices, err := o.Devices(ctx, conn)
	if err != nil {
		return nil, err
	}
	for _, device := range devices {
		groups, err := o.read(ctx, conn, device)
		if o.Skips(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		all = append(all, slices.DeleteFunc(groups, func(g group) bool { return !o.Keeps(g.about) })...)
	}
	return all, nil
}

func readPorts(ctx context.Context, conn *netlink.Conn, device netlink.Device) (groups []group, err error) {
	for port := 1; port <= device.Ports; port++ {
		traffic, sysfsErr := netlink.TrafficCounters(device.Name, port)
		driver, err := conn.Counters(ctx, device.Index, port)
		if err != nil && !errors.Is(err, errors.ErrUnsupported) {
			return nil, err
		}
		// The device is still there, so if sysfs lacks it, it has been renamed or
		// sysfs is another namespace's.
		if sysfsErr != nil && !errors.Is(sysfsErr, errors.ErrUnsupported) && !errors.Is(sysfsErr, syscall.ENODEV) {
			return nil, sysfsErr
		}
		about := append(fields.Device(device), fields.Of("port", port))
		groups = append(groups, group{groupID{device.Index, port, 0}, about, slices.Concat(traffic, driver), time.Now()})
	}
	return groups, nil
}

func readSets(ctx context.Context, conn *netlink.Conn, device netlink.Device) (groups []group, err error) {
	owners := fields.Owners{}
	for set, err := range conn.CounterSets(ctx, device.Index) {
		if err != nil {
			return nil, err
		}
		about := append(fields.Device(device), describeSet(set, owners)...)
		groups = append(groups, group{groupID{device.Index, set.Port, set.ID}, about, set.Counters, time.Now()})
	}
	return groups, nil
}

func describeSet(set netlink.CounterSet, owners fields.Owners) fields.Row {
	return append(fields.Row{
		fields.Of("port", set.Port), fields.Of("cntn", set.ID), fields.Maybe("qp-type", set.QPType), fields.If(set.QPs != nil, "lqpn", set.QPs),
	}, owners.Row(set.Owner)...)
}

// rate is absent for a counter that is new, or that has been reset or has wrapped.
func (g group) rate(counter netlink.Counter, before group) netlink.Optional[float64] {
	i := slices.IndexFunc(before.counters, func(c netlink.Counter) bool { return c.Name == counter.Name })
	if i < 0 || counter.Value < before.counters[i].Value || !g.read.After(before.read) {
		return netlink.Optional[float64]{}
	}
	return netlink.Optional[float64]{Value: float64(counter.Value-before.counters[i].Value) / g.read.Sub(before.read).Seconds(), Valid: true}
}

// print gives each group an object, or each counter a line.
func (o *options) print(w io.Writer, before, now []group) error {
	earlier := map[groupID]group{}
	for _, g := range before {
		earlier[g.id] = g
	}
	var objects, lines []fields.Row
	for _, g := range now {
		var values, rates fields.Row
		for _, counter := range g.counters {
			rate := g.rate(counter, earlier[g.id])
			values = append(values, fields.Of(counter.Name, counter.Value))
			rates = append(rates, fields.Maybe(counter.Name, rate))
			lines = append(lines, slices.Concat(g.about, fields.Row{
				fields.Of("counter", counter.Name), fields.Of("value", counter.Value),
				fields.If(rate.Valid, "per second", fmt.Sprintf("%.1f", rate.Value)),
			}))
		}
		objects = append(objects, slices.Concat(g.about, values, fields.Row{fields.If(o.interval != 0, "rates", rates)}))
	}
	if o.Format.JSON {
		return fields.Print(w, o.Format, objects)
	}
	return fields.Print(w, o.Format, lines)
}
