package uverbs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/netlink"
)

// DeviceInfo identifies a device that can be asked for by name.
type DeviceInfo struct {
	_     struct{}
	Name  string
	Index netlink.DeviceIndex
	// Ports is the number of ports, which count from 1.
	Ports int
	// Driver is the kernel driver, and Node the path of the device node. Both are zero if
	// the kernel offers the device no node. In a container, the node may be
	// missing, or be in /dev/infiniband under another name than the kernel's.
	Driver netlink.DriverID
	Node   string
}

// maxPorts is as many as uverbs can name, though a switchdev adapter has more.
const maxPorts = 255

// found is a listed device with what it takes to open it.
type found struct {
	DeviceInfo
	abi  uint64
	open func() (kernel.Node, error)
	err  error
}

// Devices lists the machine's RDMA devices without opening them. On a machine
// that has none, the list is empty and the error nil. Elsewhere than on Linux, the
// error matches [errors.ErrUnsupported].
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

// discover dials anew each time, so that it sees the caller's network namespace.
func discover() ([]found, error) {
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
	if err := firstError(err, sys.Injected("recvmsg")); err != nil {
		return nil, err
	}
	devices := make([]found, len(listed))
	for i, device := range listed {
		f := &devices[i]
		f.DeviceInfo = DeviceInfo{Name: device.Name, Index: device.Index, Ports: min(device.Ports, maxPorts)}
		var node netlink.CharDevice
		if node, f.err = conn.Uverbs(ctx, device.Index); f.err == nil {
			f.Driver, f.Node, f.abi = node.Driver, sys.FindDevice(path.Join("/dev/infiniband", node.Name), node.Number), node.ABI
			f.open = func() (kernel.Node, error) { return openNode(f.Node, node.Number) }
		}
	}
	return devices, nil
}

// Open opens the device with the given name. For "" it opens the first usable
// device that has an active port, preferring one that has an address in this
// network namespace.
func Open(name string) (*Device, error) { return OpenWithOptions(name, OpenOptions{}) }

// OpenWithOptions is [Open] with options.
func OpenWithOptions(name string, options OpenOptions) (*Device, error) {
	refuse := func(err error) (*Device, error) { return nil, &Error{Op: "open", Device: name, Err: err} }
	options, err := options.withEnvironment()
	if err != nil {
		return refuse(err)
	}
	if virtual, ok := driver.LookupVirtual(name); ok {
		info := DeviceInfo{Name: name, Index: netlink.DeviceIndex(virtual.Index), Ports: virtual.Ports, Driver: netlink.DriverID(virtual.Driver)}
		return open(found{DeviceInfo: info, abi: virtual.ABI, open: virtual.Open}, options)
	}
	devices, err := discover()
	switch {
	case errors.Is(err, netlink.ErrNoRDMA), errors.Is(err, errors.ErrUnsupported):
		return refuse(fmt.Errorf("%w: %w", ErrNoDevice, err))
	case err != nil:
		return refuse(err)
	case len(devices) == 0 && exclusiveMode():
		return refuse(fmt.Errorf("%w in this network namespace%s", ErrNoDevice, exclusiveHint))
	case len(devices) == 0:
		return refuse(fmt.Errorf("%w: the kernel lists none; for Soft-RoCE, run "+
			"`rdma link add rxe0 type rxe netdev INTERFACE`", ErrNoDevice))
	case name == "":
		return openActive(devices, options)
	}
	if i := slices.IndexFunc(devices, func(f found) bool { return f.Name == name }); i >= 0 {
		return open(devices[i], options)
	}
	err = fmt.Errorf("%w of that name; there is %s", ErrNoDevice, deviceNames(devices))
	if exclusiveMode() {
		err = fmt.Errorf("%w%s", err, exclusiveHint)
	}
	return refuse(err)
}

const exclusiveHint = "; each device is exclusive to one network namespace, " +
	"and `rdma dev set DEVICE netns NAMESPACE` moves it"

// exclusiveMode reports whether the kernel is known to hide other namespaces' devices.
func exclusiveMode() bool {
	conn, err := netlink.Dial()
	if err != nil {
		return false
	}
	defer conn.Close()
	system, err := conn.System(context.Background())
	return err == nil && system.NamespaceMode == netlink.NamespaceExclusive
}

// openActive prefers the reason why a device could not be opened to the
// observation that the others are down. A missing node is the reason only if all
// are missing: a container is not meant to use the devices that it was not given.
func openActive(devices []found, options OpenOptions) (*Device, error) {
	var (
		refusal, missing  error
		down, addressless []found
	)
	for _, f := range devices {
		d, err := open(f, options)
		switch {
		case errors.Is(err, errNotPassedIn):
			missing = firstError(missing, err)
			continue
		case err != nil:
			refusal = firstError(refusal, err)
			continue
		case !slices.ContainsFunc(d.ports, Port.active):
			down = append(down, f)
		case !slices.ContainsFunc(d.ports, Port.usable):
			refusal = firstError(refusal, d.fail("open", errRoCEOff))
		case len(devices) == 1 || slices.ContainsFunc(d.ports, d.hasSource):
			return d, nil
		default:
			addressless = append(addressless, f)
		}
		refusal = firstError(refusal, d.Close())
	}
	switch {
	case len(addressless) > 0:
		return open(addressless[0], options)
	case refusal != nil:
		return nil, refusal
	case len(down) == 0:
		return nil, missing
	}
	return nil, &Error{Op: "open", Err: fmt.Errorf("%w has an active port; there is %s", ErrNoDevice, deviceNames(down))}
}

func (d *Device) hasSource(port Port) bool {
	_, err := d.findGID(port.Number, GIDEntry{}, GID{})
	return port.active() && err == nil
}

func deviceNames(devices []found) string {
	names := make([]string, len(devices))
	for i, device := range devices {
		names[i] = printable(device.Name)
	}
	return strings.Join(names, ", ")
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
