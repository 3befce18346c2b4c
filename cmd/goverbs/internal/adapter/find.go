package adapter

import (
	"context"
	"errors"
	"slices"

	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// DeviceUsage begins the help for -d.
const DeviceUsage = "RDMA `device`, by its name, an IP address or an interface"

// Find returns the device that -d names: by its name, or by an address or an
// interface as [uverbs.Open] does. The device need not be one that can be opened.
func Find(name string) (uverbs.DeviceInfo, error) {
	devices, err := uverbs.Devices()
	if err != nil {
		return uverbs.DeviceInfo{}, err
	}
	named := func(d uverbs.DeviceInfo) bool { return d.Name == name }
	if i := slices.IndexFunc(devices, named); i >= 0 {
		return devices[i], nil
	}
	dev, err := uverbs.Open(name)
	if err == nil {
		return dev.Info(), dev.Close()
	}
	// If Open found the device and then failed, its error has the device's name.
	if refusal, ok := errors.AsType[*uverbs.Error](err); ok {
		name = refusal.Device
	}
	if i := slices.IndexFunc(devices, named); i >= 0 {
		return devices[i], nil
	}
	return uverbs.DeviceInfo{}, err
}

// DialNetlink also sends a request, which a security module may forbid though it
// allows the socket.
func DialNetlink(ctx context.Context) (*netlink.Conn, error) {
	conn, err := netlink.Dial()
	if err != nil {
		return nil, err
	}
	if _, err := conn.Devices(ctx); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}
