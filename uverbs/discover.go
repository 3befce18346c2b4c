package uverbs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net"
	"path"
	"syscall"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/netif"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/netlink"
)

// DeviceInfo identifies a device that can be asked for by name.
type DeviceInfo struct {
	_    struct{}
	Name string
	// Index is [UnknownIndex] in a process that may not use netlink.
	Index netlink.DeviceIndex
	// NodeGUID may be zero, or another device's too.
	NodeGUID GUID
	// Ports is the number of ports, which count from 1.
	Ports int
	// Driver is the kernel driver, and Node the path of the device node. Both are zero if
	// the kernel offers the device no node. In a container, the node may be
	// missing, or be in /dev/infiniband under another name than the kernel's.
	Driver netlink.DriverID
	Node   string
}

// UnknownIndex is no device's index. Only netlink tells the real one.
const UnknownIndex netlink.DeviceIndex = math.MaxUint32

// maxPorts is as many as uverbs can name, though a switchdev adapter has more.
const maxPorts = 255

// found is a listed device with what it takes to open it.
type found struct {
	DeviceInfo
	// node is the kernel's name for the device node.
	node string
	abi  uint64
	open func() (kernel.Node, error)
	// ownProvider, if set, takes the place of the one registered for Driver.
	ownProvider driver.Provider
	// err says why the device has no node.
	err error
}

func (f *found) setNode(node netlink.CharDevice) {
	file := sys.FindDevice(path.Join("/dev/infiniband", node.Name), node.Number)
	f.Driver, f.Node, f.node, f.abi = node.Driver, file, node.Name, node.ABI
	f.open = func() (kernel.Node, error) { return openNode(file, node.Number) }
}

// Devices lists the machine's RDMA devices without opening them, by netlink or,
// where that is forbidden, from sysfs. On a machine that has none, the list is
// empty and the error nil. Elsewhere than on Linux, the error matches
// [errors.ErrUnsupported].
func Devices() ([]DeviceInfo, error) {
	devices, err := discover()
	if err != nil && !errors.Is(err, netlink.ErrNoRDMA) {
		return nil, &Error{Op: "list devices", Err: err}
	}
	infos := make([]DeviceInfo, len(devices))
	for i, device := range devices {
		infos[i] = device.DeviceInfo
	}
	return infos, nil
}

func discover() ([]found, error) {
	devices, err := discoverByNetlink()
	// A sandbox may have devices in its sysfs, and no RDMA netlink.
	absent := errors.Is(err, netlink.ErrNoRDMA)
	if !absent && !netif.NetlinkForbidden(err) {
		return devices, err
	}
	devices, sysfsErr := systemSysfs.devices()
	switch {
	case sysfsErr == nil:
		return devices, nil
	case absent, errors.Is(sysfsErr, netlink.ErrNoRDMA):
		return nil, netlink.ErrNoRDMA
	}
	return nil, fmt.Errorf("%w; or else mount /sys (%w)", err, sysfsErr)
}

// discoverByNetlink dials anew each time, so that it sees the caller's network namespace.
func discoverByNetlink() ([]found, error) {
	if err := sys.Injected("socket"); err != nil {
		return nil, err
	}
	conn, err := netlink.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx := context.Background()
	listed, err := conn.Devices(ctx)
	err = firstError(err, sys.Injected("recvmsg"))
	if err != nil {
		return nil, err
	}
	var devices []found
	for _, device := range listed {
		f := found{DeviceInfo: DeviceInfo{Name: device.Name, Index: device.Index, NodeGUID: device.NodeGUID, Ports: min(device.Ports, maxPorts)}}
		node, err := conn.Uverbs(ctx, device.Index)
		switch {
		case errors.Is(err, syscall.ENODEV):
			continue // It has just been removed.
		case err != nil:
			f.err = err
		default:
			f.setNode(node)
		}
		devices = append(devices, f)
	}
	return devices, nil
}

// portOf returns the number of the port that an interface itself belongs to, or
// zero if there is none or that cannot be told.
func (f found) portOf(ifi net.Interface) int {
	if f.Index == UnknownIndex {
		// The adapter's other ports may be other devices.
		if port := systemSysfs.portOf(f.Name, ifi.Name); port <= f.Ports {
			return port
		}
		return 0
	}
	conn, err := netlink.Dial()
	if err != nil {
		return 0
	}
	defer conn.Close()
	ports, _ := conn.Ports(context.Background(), f.Index)
	for _, port := range ports {
		if port.Interface.Valid && port.Interface.Value.Index == ifi.Index && port.Number <= f.Ports {
			return port.Number
		}
	}
	return 0
}

// exclusiveHint explains a device's absence if the kernel is known to hide other
// namespaces' devices, and is otherwise empty.
func exclusiveHint() string {
	conn, err := netlink.Dial()
	if err != nil {
		return ""
	}
	defer conn.Close()
	system, err := conn.System(context.Background())
	if err != nil || system.NamespaceMode != netlink.NamespaceExclusive {
		return ""
	}
	return "; each device is exclusive to one network namespace, and `rdma dev set DEVICE netns NAMESPACE` moves it"
}

// errNotPassedIn ends the error of a device that has no node here.
var errNotPassedIn = errors.New("pass the device node in")

func openNode(path string, number uint64) (kernel.Node, error) {
	node, err := kernel.OpenNode(path, number)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = fmt.Errorf("%w; in a container, %w", err, errNotPassedIn)
	case errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.ENXIO):
		err = fmt.Errorf("%w; the node is stale or another device's: make it anew or, in a container, %w", err, errNotPassedIn)
	case errors.Is(err, syscall.EACCES):
		err = fmt.Errorf("%w; this user needs read and write access to the node", err)
	case errors.Is(err, syscall.EPERM):
		err = fmt.Errorf("%w; a device cgroup forbids it, or the device belongs to another network namespace", err)
	}
	return node, err
}
