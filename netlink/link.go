package netlink

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// The longest names, beyond which the kernel would cut or refuse them.
const (
	maxDeviceName = 63 // IB_DEVICE_NAME_MAX
	maxShortName  = 15 // IFNAMSIZ
)

func checkName(kind, name string, longest int) error {
	// The kernel expands a percent sign, and sysfs cannot hold the others.
	if name == "" || name == "." || name == ".." || len(name) > longest || strings.ContainsAny(name, "%/\x00") {
		return fmt.Errorf("%q is no %s name: want 1 to %d bytes without %% or /: %w", name, kind, longest, syscall.EINVAL)
	}
	return nil
}

// AddLink creates a software device on a network interface. The driver is "rxe"
// for Soft-RoCE or "siw" for Soft-iWARP; the kernel loads its module.
func (c *Conn) AddLink(ctx context.Context, name, driver, netdev string) error {
	r := request{
		what: fmt.Sprintf("add RDMA link %q on %q", name, netdev), command: abi.RDMA_NLDEV_CMD_NEWLINK,
		attrs: func(attrs *netlink.AttributeEncoder) {
			attrs.String(abi.RDMA_NLDEV_ATTR_DEV_NAME, name)
			attrs.String(abi.RDMA_NLDEV_ATTR_LINK_TYPE, driver)
			attrs.String(abi.RDMA_NLDEV_ATTR_NDEV_NAME, netdev)
		},
		causes: map[syscall.Errno]error{
			syscall.ENODEV: errors.New("there is no such network interface"),
			syscall.EEXIST: errors.New("the interface has such a link already"),
			syscall.ENFILE: errors.New("the name is taken"),
			syscall.EINVAL: fmt.Errorf("the kernel has no driver %q for this interface", driver),
			syscall.EPERM:  errors.New("this needs CAP_NET_ADMIN, and for rxe an interface that is no VLAN"),
		},
	}
	for _, err := range []error{
		checkName("device", name, maxDeviceName), checkName("driver", driver, maxShortName), checkName("interface", netdev, maxShortName),
	} {
		if err != nil {
			return fmt.Errorf("add an RDMA link: %w", err)
		}
	}
	return c.change(ctx, r)
}

// DeleteLink removes a software device. Linux 7.3 takes Soft-RoCE from the
// processes that have it open (see [Conn.Contexts]). Older kernels wait until they
// have closed it; if ctx ends first, the removal still goes on, and this process
// cannot finish exiting before it is done.
func (c *Conn) DeleteLink(ctx context.Context, device DeviceIndex) error {
	return c.change(ctx, request{
		what: "delete", command: abi.RDMA_NLDEV_CMD_DELLINK, device: some(device),
		causes: map[syscall.Errno]error{syscall.EINVAL: fmt.Errorf("it is not a software device: %w", errors.ErrUnsupported)},
	})
}

// Rename gives a device another name.
func (c *Conn) Rename(ctx context.Context, device DeviceIndex, name string) error {
	if err := checkName("device", name, maxDeviceName); err != nil {
		return fmt.Errorf("rename RDMA device %d: %w", device, err)
	}
	return c.change(ctx, request{
		what: "rename", command: abi.RDMA_NLDEV_CMD_SET, device: some(device),
		attrs:  func(attrs *netlink.AttributeEncoder) { attrs.String(abi.RDMA_NLDEV_ATTR_DEV_NAME, name) },
		causes: map[syscall.Errno]error{syscall.EEXIST: fmt.Errorf("the name %q is taken", name)},
	})
}

// Move moves a device to the network namespace at path, such as /run/netns/blue.
// The mode must be [NamespaceExclusive]. To those who have the device open, it is
// as if it had been removed. Once begun, a move may outlast ctx.
func (c *Conn) Move(ctx context.Context, device DeviceIndex, path string) error {
	namespace, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("move RDMA device %d: %w", device, err)
	}
	defer namespace.Close()
	return c.change(ctx, request{
		what: "move", command: abi.RDMA_NLDEV_CMD_SET, device: some(device), destination: namespace,
		causes: map[syscall.Errno]error{
			syscall.EINVAL:     fmt.Errorf("%s is not a network namespace", path),
			syscall.EOPNOTSUPP: errors.New("the namespace mode is shared, or the driver cannot move its devices"),
		},
	})
}
