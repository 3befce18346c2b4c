package devices

import (
	"context"
	"errors"
	"slices"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// list describes the device that -d names, or for "" all of them.
func list(ctx context.Context, only string) ([]device, error) {
	infos, number, err := choose(only)
	if err != nil || len(infos) == 0 {
		return nil, err
	}
	conn, err := adapter.DialNetlink(ctx)
	if err == nil {
		defer conn.Close()
	} else if infos[0].Index != uverbs.UnknownIndex {
		return nil, err
	}
	devices := make([]device, len(infos))
	for i, info := range infos {
		d := &devices[i]
		*d = device{Name: info.Name, NodeGUID: info.NodeGUID.String(), Ports: []port{}}
		if info.Node != "" {
			d.Driver, d.Path = info.Driver.String(), info.Node
		}
		d.locate(deviceClass)
		if conn != nil {
			err = d.askNetlink(ctx, conn)
		} else {
			err = d.readSysfs(deviceClass, info.Ports)
		}
		d.Ports = slices.DeleteFunc(d.Ports, func(p port) bool { return number != 0 && p.Number != number })
		if err == nil {
			err = d.query()
		}
		if err != nil {
			d.Error = err.Error()
		}
	}
	return devices, ctx.Err()
}

func choose(only string) (infos []uverbs.DeviceInfo, port int, err error) {
	if only == "" {
		infos, err = uverbs.Devices()
		return infos, 0, err
	}
	info, port, err := adapter.Find(only)
	return []uverbs.DeviceInfo{info}, port, err
}

func (d *device) askNetlink(ctx context.Context, conn *netlink.Conn) error {
	l, err := conn.DeviceByName(ctx, d.Name)
	if err != nil {
		return err
	}
	d.Index, d.NodeType, d.Protocol = &l.Index, l.NodeType.String(), l.Protocol
	d.Firmware, d.SystemImageGUID = l.Firmware, l.SystemImageGUID.String()
	ports, err := conn.Ports(ctx, l.Index)
	for _, p := range ports {
		d.Ports = append(d.Ports, newPort(p))
	}
	return err
}

// query adds what takes an open device. It keeps what it has learnt when it fails.
func (d *device) query() error {
	dev, err := uverbs.Open(d.Name)
	if err != nil {
		return err
	}
	defer dev.Close()
	d.DeviceAttr = newDeviceAttr(dev.Attr())
	for i := range d.Ports {
		if err := d.Ports[i].query(dev); err != nil {
			return err
		}
	}
	return nil
}

func (p *port) query(dev *uverbs.Device) error {
	state, err := dev.Port(p.Number)
	if err != nil {
		return err
	}
	p.PortAttr = newPortAttr(state)
	table, err := dev.GIDs(p.Number)
	if err != nil {
		return err
	}
	chosen, err := dev.SourceGID(p.Number, uverbs.GID{})
	if err != nil && !errors.Is(err, uverbs.ErrNoGID) {
		return err
	}
	for _, entry := range table {
		p.GIDs = append(p.GIDs, gid{
			Index: entry.Index, GID: entry.GID, Type: entry.Type.String(), Default: entry == chosen,
			Netdev: gidNetdev(dev.Name(), p.Number, entry.Index), NetdevIndex: entry.Interface,
		})
	}
	return nil
}
