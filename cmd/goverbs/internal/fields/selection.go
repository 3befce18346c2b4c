package fields

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
	"github.com/goverbs/goverbs/netlink"
)

// Selection is what the flags and the arguments of a listing ask for.
type Selection struct {
	Format listing.Format
	Device string
	// port is that of Device, once Devices has found it.
	port    int
	filters []filter
}

// Declare adds the flags.
func (s *Selection) Declare(flags *cli.Flags) {
	flags.String(&s.Device, "d,ib-dev", adapter.DeviceUsage+" (default: all)")
	s.Format.Declare(flags)
}

// CutShow takes rdma(8)'s verb for listing off the front of args, if it is there.
func CutShow(args []string) (rest []string, found bool) {
	if len(args) > 0 && (cli.Abbreviates(args[0], "show") || cli.Abbreviates(args[0], "list")) {
		return args[1:], true
	}
	return args, false
}

// ShowDevice takes the arguments [show [DEVICE]].
func (s *Selection) ShowDevice(args []string) error {
	rest, show := CutShow(args)
	switch {
	case len(rest) == 0:
		return nil
	case show && len(rest) == 1:
		return s.choose(rest[0])
	}
	return cli.Usagef("want show [DEVICE] or no argument, not %q", args)
}

func (s *Selection) choose(device string) error {
	if s.Device != "" && s.Device != device {
		return cli.Usagef("want one device, not %q and %q", s.Device, device)
	}
	s.Device = device
	return nil
}

// Filter takes rdma(8)'s pairs of a name and a value. A name is "link", "dev" or a key of like.
func (s *Selection) Filter(args []string, like Row) error {
	names := append([]string{"link", "dev"}, like.filterNames()...)
	for pair := range slices.Chunk(args, 2) {
		name, device := pair[0], pair[0] == "link" || pair[0] == "dev"
		switch {
		case !slices.Contains(names, name) && !strings.HasPrefix(name, DriverPrefix):
			return cli.Usagef("there is no filter %q; there are %s", name, strings.Join(names, ", "))
		case len(pair) == 1 && device: // All devices, as in rdma(8).
		case len(pair) == 1:
			return cli.Usagef("the filter %s needs a value", name)
		case device:
			text, portless := strings.CutSuffix(pair[1], "/"+listing.Absent)
			if portless {
				s.filters = append(s.filters, filter{"port", []string{listing.Absent}})
			}
			if err := s.choose(text); err != nil {
				return err
			}
		default:
			f, err := newFilter(name, pair[1])
			if err != nil {
				return err
			}
			s.filters = append(s.filters, f)
		}
	}
	return nil
}

// Keeps reports whether a row of a selected device is selected. What belongs to a
// whole device belongs to each of its ports.
func (s *Selection) Keeps(row Row) bool {
	if port, has := row.field("port"); has && s.port != 0 && port.value != s.port {
		return false
	}
	return !slices.ContainsFunc(s.filters, func(f filter) bool { return !f.passes(row) })
}

// Devices returns the selected devices.
func (s *Selection) Devices(ctx context.Context, conn *netlink.Conn) ([]netlink.Device, error) {
	if s.Device == "" {
		return conn.Devices(ctx)
	}
	info, port, err := adapter.Find(s.Device)
	if err != nil {
		return nil, err
	}
	s.port = port
	device, err := conn.DeviceByName(ctx, info.Name)
	if err != nil {
		return nil, err
	}
	return []netlink.Device{device}, nil
}

// Skips reports whether err says only that a device, not asked for by name, has
// gone since it was listed.
func (s *Selection) Skips(err error) bool { return s.Device == "" && errors.Is(err, syscall.ENODEV) }

// Lister returns the rows for one device.
type Lister func(context.Context, *netlink.Conn, netlink.Device) ([]Row, error)

// List prints the rows of each selected device.
func (s *Selection) List(ctx context.Context, w io.Writer, list Lister) error {
	conn, err := netlink.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	devices, err := s.Devices(ctx, conn)
	if err != nil {
		return err
	}
	var all []Row
	for _, device := range devices {
		rows, err := list(ctx, conn, device)
		if s.Skips(err) {
			continue
		} else if err != nil {
			return err
		}
		for _, row := range rows {
			if s.Keeps(row) {
				all = append(all, append(Device(device), row...))
			}
		}
	}
	return Print(w, s.Format, all)
}
