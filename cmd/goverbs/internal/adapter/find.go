package adapter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// DeviceUsage begins the help for -d.
const DeviceUsage = "RDMA `device`, by its name, an IP address or an interface, with an optional /PORT"

// Split takes the port off DEVICE/PORT. It is zero if there is none. The name of
// neither a device nor an interface can have a slash.
func Split(text string) (device string, port int, err error) {
	device, digits, slash := strings.Cut(text, "/")
	number, _ := strconv.ParseUint(digits, 10, 8)
	if slash && device == "" || digits != "" && number == 0 {
		return "", 0, cli.Usagef("want DEVICE or DEVICE/PORT, with a port from 1 to 255, not %q", text)
	}
	return device, int(number), nil
}

// Find returns the device that -d names: by its name, or by an address or an
// interface as [uverbs.Open] does. The device need not be one that can be opened.
// The port is as [Split] gives it.
func Find(text string) (info uverbs.DeviceInfo, port int, err error) {
	name, port, err := Split(text)
	if err != nil {
		return info, 0, err
	}
	info, err = find(name)
	if err == nil && port > info.Ports {
		err = fmt.Errorf("%s has no port %d; its last is %d", info.Name, port, info.Ports)
	}
	return info, port, err
}

func find(name string) (uverbs.DeviceInfo, error) {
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
