package devices

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// list describes the device with the given name, or for "" all of them.
func list(ctx context.Context, only string) ([]device, error) {
	conn, err := netlink.Dial()
	if only == "" && errors.Is(err, netlink.ErrNoRDMA) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	listed, err := conn.Devices(ctx)
	if err != nil {
		return nil, err
	}
	if only != "" {
		if listed = slices.DeleteFunc(listed, func(d netlink.Device) bool { return d.Name != only }); len(listed) == 0 {
			return nil, fmt.Errorf("there is no RDMA device %q", only)
		}
	}
	infos, err := uverbs.Devices()
	if err != nil {
		return nil, err
	}
	devices := make([]device, len(listed))
	for i, l := range listed {
		d := &devices[i]
		*d = device{
			Name: l.Name, Index: l.Index, NodeType: l.NodeType.String(), Protocol: l.Protocol, Firmware: l.Firmware,
			NodeGUID: l.NodeGUID.String(), SystemImageGUID: l.SystemImageGUID.String(), Ports: []port{},
		}
		for _, info := range infos {
			if info.Index == l.Index && info.Node != "" {
				d.Driver, d.Path = info.Driver.String(), info.Node
			}
		}
		d.locate(deviceClass)
		if err := d.query(ctx, conn); err != nil {
			d.Error = err.Error()
		}
	}
	return devices, ctx.Err()
}

// query keeps what it has learnt when it fails.
func (d *device) query(ctx context.Context, conn *netlink.Conn) error {
	ports, err := conn.Ports(ctx, d.Index)
	if err != nil {
		return err
	}
	for _, p := range ports {
		d.Ports = append(d.Ports, newPort(p))
	}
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
