package netlink

import (
	"context"
	"errors"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// System holds the settings of the RDMA subsystem.
type System struct {
	_             struct{}
	NamespaceMode NamespaceMode
	// CopyOnFork says that registered memory stays with the parent across a fork.
	CopyOnFork Optional[bool]
	// PrivilegedQKey says that any user may choose a controlled Q_Key.
	PrivilegedQKey Optional[bool]
	// Events says that [Conn.Events] works.
	Events bool
}

// System returns the subsystem's settings.
func (c *Conn) System(ctx context.Context) (System, error) {
	return get(ctx, c, request{what: "read the RDMA settings", command: abi.RDMA_NLDEV_CMD_SYS_GET}, decodeSystem)
}

func decodeSystem(r record) System {
	r.require(abi.RDMA_NLDEV_SYS_ATTR_NETNS_MODE)
	return System{
		NamespaceMode:  u8[NamespaceMode](r, abi.RDMA_NLDEV_SYS_ATTR_NETNS_MODE).Value,
		CopyOnFork:     r.flag(abi.RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK),
		PrivilegedQKey: r.flag(abi.RDMA_NLDEV_SYS_ATTR_PRIVILEGED_QKEY_MODE),
		Events:         r.flag(abi.RDMA_NLDEV_SYS_ATTR_MONITOR_MODE).Value,
	}
}

// SetNamespaceMode changes the mode, which it can only while the machine has a
// single network namespace.
func (c *Conn) SetNamespaceMode(ctx context.Context, mode NamespaceMode) error {
	return c.change(ctx, request{
		what: "set the RDMA namespace mode", command: abi.RDMA_NLDEV_CMD_SYS_SET,
		attrs:  func(attrs *netlink.AttributeEncoder) { attrs.Uint8(abi.RDMA_NLDEV_SYS_ATTR_NETNS_MODE, uint8(mode)) },
		causes: map[syscall.Errno]error{syscall.EBUSY: errors.New("other network namespaces exist")},
	})
}
