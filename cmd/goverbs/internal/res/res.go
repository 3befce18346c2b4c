// Package res lists what has been made on RDMA devices, and by whom.
package res

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/netlink"
)

// Command is "goverbs res".
var Command = cli.Command{
	Name:      "res",
	Object:    "resource",
	Summary:   "list queues, regions and other resources, with their owners",
	Arguments: "[flags] [show] [qp|cq|mr|pd|srq|ctx|cm_id [FILTER VALUE]...]",
	About: `Without a kind, count each device's resources. PID is the thread that created a
resource and TGID its process; a name without them is a kernel module's.
Memory keys are shown only with CAP_NET_ADMIN.

A filter is link, dev or a column's name in lower case. Its value may be a list, and
a number may be a range. The filter pid takes a thread or a process.`,
	Examples: []string{
		"              # how many of each",
		"ctx           # who has a device open",
		"qp -d mlx5_0  # one device's queue pairs",
		"mr --json",
		"show qp link rxe0/1 lqpn 17-20 state RTS,ERR",
	},
	Setup: func(flags *cli.Flags) cli.Action {
		var selection fields.Selection
		var all bool
		selection.Declare(flags)
		flags.Bool(&all, "a,all", "with qp, include the types that are a driver's own, such as DC")
		return func(ctx context.Context, console cli.Console, args []string) error {
			k, err := choose(&selection, args, all)
			if err != nil {
				return err
			}
			if err := selection.List(ctx, console.Out, k.list); err != nil || k.like == nil {
				return err
			}
			console.NoteMissing("/proc/self", "names of processes")
			return nil
		}
	},
}

// choose returns the kind that args name, and gives the rest of them to selection.
func choose(selection *fields.Selection, args []string, all bool) (kind, error) {
	rest, show := fields.CutShow(args)
	var name string
	if len(rest) > 0 {
		name = rest[0]
	}
	k, named := kinds[name]
	switch {
	case all && name != "qp":
		return k, cli.Usagef("--all goes with qp")
	case all:
		k = each((*netlink.Conn).AllQPs, qp)
	case !named && (len(rest) == 0 || show && len(rest) == 1):
		return kind{list: summary}, selection.ShowDevice(args)
	case !named:
		return k, cli.Usagef("want one of qp, cq, mr, pd, srq, ctx and cm_id, not %q", name)
	}
	return k, selection.Filter(rest[1:], k.like)
}

type kind struct {
	list fields.Lister
	// like has the keys of a resource's row.
	like fields.Row
}

var kinds = map[string]kind{
	"qp":    each((*netlink.Conn).QPs, qp),
	"cq":    each((*netlink.Conn).CQs, cq),
	"mr":    each((*netlink.Conn).MRs, mr),
	"pd":    each((*netlink.Conn).PDs, pd),
	"srq":   each((*netlink.Conn).SRQs, srq),
	"ctx":   each((*netlink.Conn).Contexts, userContext),
	"cm_id": each((*netlink.Conn).CMIDs, cmID),
}

func summary(ctx context.Context, conn *netlink.Conn, device netlink.Device) ([]fields.Row, error) {
	s, err := conn.Summary(ctx, device.Index)
	return []fields.Row{{
		fields.Maybe("pd", s.PDs), fields.Maybe("cq", s.CQs), fields.Maybe("qp", s.QPs), fields.Maybe("cm_id", s.CMIDs),
		fields.Maybe("mr", s.MRs), fields.Maybe("ctx", s.Contexts), fields.Maybe("srq", s.SRQs),
	}}, err
}

// A description is a resource's own fields, and what all kinds have.
type description struct {
	owner   netlink.Owner
	details []netlink.Detail
	row     fields.Row
}

func each[T any](dump func(*netlink.Conn, context.Context, netlink.DeviceIndex) iter.Seq2[T, error], describe func(T) description) kind {
	list := func(ctx context.Context, conn *netlink.Conn, device netlink.Device) (rows []fields.Row, err error) {
		owners := fields.Owners{}
		for resource, err := range dump(conn, ctx, device.Index) {
			if err != nil {
				return nil, err
			}
			d := describe(resource)
			row := slices.Concat(d.row, owners.Row(d.owner))
			for _, detail := range d.details {
				row = append(row, driverField(detail))
			}
			rows = append(rows, row)
		}
		return rows, nil
	}
	var zero T
	return kind{list, slices.Concat(describe(zero).row, fields.Owners{}.Row(netlink.Owner{}))}
}

// driverField makes a decimal value a number in JSON.
func driverField(detail netlink.Detail) fields.Field {
	name := fields.DriverPrefix + detail.Name
	if n, err := strconv.ParseUint(detail.Value, 10, 64); err == nil {
		return fields.Of(name, n)
	}
	if n, err := strconv.ParseInt(detail.Value, 10, 64); err == nil {
		return fields.Of(name, n)
	}
	return fields.Of(name, detail.Value)
}

func key[T netlink.LKey | netlink.RKey](name string, value netlink.Optional[T]) fields.Field {
	return fields.If(value.Valid, name, fmt.Sprintf("%#x", value.Value))
}

func qp(q netlink.QP) description {
	return description{q.Owner, q.Details, fields.Row{
		fields.Maybe("port", q.Port), fields.Of("lqpn", q.Number), fields.Maybe("rqpn", q.PeerQP),
		fields.Of("type", q.Type), fields.If(q.Subtype != "", "subtype", q.Subtype), fields.Of("state", q.State),
		fields.Maybe("rq-psn", q.RecvPSN), fields.Of("sq-psn", q.SendPSN), fields.Maybe("path-mig-state", q.Migration),
		fields.Maybe("pdn", q.PD),
	}}
}

func cq(c netlink.CQ) description {
	return description{c.Owner, c.Details, fields.Row{
		fields.Of("cqn", c.ID), fields.Of("cqe", c.Depth), fields.Of("users", c.Users), fields.Maybe("poll-ctx", c.PollContext),
		fields.Maybe("adaptive-moderation", c.AdaptiveModeration), fields.Maybe("ctxn", c.Context),
	}}
}

func mr(m netlink.MR) description {
	return description{m.Owner, m.Details, fields.Row{
		fields.Of("mrn", m.ID), key("rkey", m.RKey), key("lkey", m.LKey), fields.Of("mrlen", m.Len), fields.Maybe("pdn", m.PD),
	}}
}

func pd(p netlink.PD) description {
	return description{p.Owner, nil, fields.Row{
		fields.Of("pdn", p.ID), key("local_dma_lkey", p.DMALKey), fields.Of("users", p.Users),
		key("unsafe_global_rkey", p.UnsafeGlobalRKey), fields.Maybe("ctxn", p.Context),
	}}
}

func srq(s netlink.SRQ) description {
	var ranges []string
	for _, r := range s.QPs {
		text := strconv.FormatUint(uint64(r.First), 10)
		if r.Last != r.First {
			text += fmt.Sprintf("-%d", r.Last)
		}
		ranges = append(ranges, text)
	}
	return description{s.Owner, s.Details, fields.Row{
		fields.Of("srqn", s.ID), fields.Of("type", s.Type), fields.If(ranges != nil, "lqpn", ranges),
		fields.Maybe("pdn", s.PD), fields.Maybe("cqn", s.CQ),
	}}
}

func userContext(c netlink.Context) description {
	return description{c.Owner, nil, fields.Row{fields.Of("ctxn", c.ID)}}
}

func cmID(c netlink.CMID) description {
	return description{c.Owner, c.Details, fields.Row{
		fields.Maybe("port", c.Port), fields.Of("cm-idn", c.ID), fields.Maybe("lqpn", c.QP), fields.Maybe("qp-type", c.QPType),
		fields.Of("state", c.State), fields.Of("ps", c.PortSpace),
		fields.If(c.Source.IsValid(), "src-addr", c.Source), fields.If(c.Destination.IsValid(), "dst-addr", c.Destination),
	}}
}
