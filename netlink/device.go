package netlink

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// DeviceIndex is the kernel's number for an RDMA device. Unlike the name, it
// does not change.
type DeviceIndex uint32

// Device describes an RDMA device.
type Device struct {
	_     [0]func()
	Index DeviceIndex
	Name  string
	// Ports is the number of ports, which count from 1.
	Ports    int
	NodeType NodeType
	// Protocol is that of the first port: "ib", "roce", "iw", "opa" or "usnic".
	Protocol string
	// Firmware is its version, or empty if the device has none.
	Firmware                  string
	NodeGUID, SystemImageGUID GUID
	// Capabilities has the bits of the kernel's enum ib_device_cap_flags.
	Capabilities uint64
	// AdaptiveModeration says whether the kernel's own CQs tune their interrupt rate.
	AdaptiveModeration Optional[bool]
	// Parent is empty, or names the device of which this is a part.
	Parent string
}

// hasPort allows for a switch, which reports no ports and has port 0.
func (d Device) hasPort(port int) bool { return min(1, d.Ports) <= port && port <= d.Ports }

// Devices lists the devices visible in the connection's network namespace.
func (c *Conn) Devices(ctx context.Context) ([]Device, error) {
	return list(ctx, c, request{what: "list RDMA devices", command: abi.RDMA_NLDEV_CMD_GET}, decodeDevice)
}

// DeviceByName finds one of [Conn.Devices].
func (c *Conn) DeviceByName(ctx context.Context, name string) (Device, error) {
	devices, err := c.Devices(ctx)
	if err != nil {
		return Device{}, err
	}
	for _, device := range devices {
		if device.Name == name {
			return device, nil
		}
	}
	return Device{}, fmt.Errorf("find RDMA device %q: %w", name, syscall.ENODEV)
}

func decodeDevice(r record) Device {
	r.require(abi.RDMA_NLDEV_ATTR_DEV_INDEX, abi.RDMA_NLDEV_ATTR_DEV_NAME, abi.RDMA_NLDEV_ATTR_PORT_INDEX)
	return Device{
		Index:              u32[DeviceIndex](r, abi.RDMA_NLDEV_ATTR_DEV_INDEX).Value,
		Name:               r.text(abi.RDMA_NLDEV_ATTR_DEV_NAME),
		Ports:              u32[int](r, abi.RDMA_NLDEV_ATTR_PORT_INDEX).Value,
		NodeType:           u8[NodeType](r, abi.RDMA_NLDEV_ATTR_DEV_NODE_TYPE).Value,
		Protocol:           r.text(abi.RDMA_NLDEV_ATTR_DEV_PROTOCOL),
		Firmware:           r.text(abi.RDMA_NLDEV_ATTR_FW_VERSION),
		NodeGUID:           decodeGUID(r, abi.RDMA_NLDEV_ATTR_NODE_GUID).Value,
		SystemImageGUID:    decodeGUID(r, abi.RDMA_NLDEV_ATTR_SYS_IMAGE_GUID).Value,
		Capabilities:       u64[uint64](r, abi.RDMA_NLDEV_ATTR_CAP_FLAGS).Value,
		AdaptiveModeration: r.flag(abi.RDMA_NLDEV_ATTR_DEV_DIM),
		Parent:             r.text(abi.RDMA_NLDEV_ATTR_PARENT_NAME),
	}
}

// Interface is a network interface.
type Interface struct {
	_     struct{}
	Index int
	Name  string
}

func decodeInterface(r record) Optional[Interface] {
	index := u32[int](r, abi.RDMA_NLDEV_ATTR_NDEV_INDEX)
	if !index.Valid {
		return Optional[Interface]{}
	}
	return some(Interface{Index: index.Value, Name: r.text(abi.RDMA_NLDEV_ATTR_NDEV_NAME)})
}

// Port describes a port of a device.
type Port struct {
	_             [0]func()
	Number        int
	State         PortState
	PhysicalState PhysicalState
	// Interface is absent if the port has none, or has it in another namespace.
	Interface Optional[Interface]

	// The rest is reported for InfiniBand only.

	SubnetPrefix Optional[GUID]
	// LID is the port's local identifier, and ManagerLID its subnet manager's.
	LID, ManagerLID Optional[LID]
	// LMC is the number of low bits of LID that select a path.
	LMC Optional[uint8]
	// Capabilities has PortInfo's CapabilityMask, and above it CapabilityMask2.
	Capabilities Optional[uint64]
}

// Ports lists a device's ports. It fails if the driver cannot describe one of them.
func (c *Conn) Ports(ctx context.Context, device DeviceIndex) ([]Port, error) {
	ports, err := list(ctx, c, request{what: "list the ports of", command: abi.RDMA_NLDEV_CMD_PORT_GET, device: some(device)}, decodePort)
	if err != nil {
		return nil, err
	}
	return c.completePorts(ctx, device, ports)
}

// completePorts asks singly for the ports that a dump lacks: the kernel ends it
// without an error at the first port that it fails to query (nldev_port_get_dumpit).
func (c *Conn) completePorts(ctx context.Context, device DeviceIndex, ports []Port) ([]Port, error) {
	described, err := get(ctx, c, request{what: "count the ports of", command: abi.RDMA_NLDEV_CMD_GET, device: some(device)}, decodeDevice)
	if err != nil {
		return nil, err
	}
	for len(ports) < described.Ports {
		port, err := get(ctx, c, request{
			what: "query", command: abi.RDMA_NLDEV_CMD_PORT_GET, device: some(device), port: some(len(ports) + 1),
		}, decodePort)
		if err != nil {
			return nil, err
		}
		ports = append(ports, port)
	}
	return ports, nil
}

func decodePort(r record) Port {
	r.require(abi.RDMA_NLDEV_ATTR_PORT_INDEX, abi.RDMA_NLDEV_ATTR_PORT_STATE, abi.RDMA_NLDEV_ATTR_PORT_PHYS_STATE)
	return Port{
		Number:        u32[int](r, abi.RDMA_NLDEV_ATTR_PORT_INDEX).Value,
		State:         u8[PortState](r, abi.RDMA_NLDEV_ATTR_PORT_STATE).Value,
		PhysicalState: u8[PhysicalState](r, abi.RDMA_NLDEV_ATTR_PORT_PHYS_STATE).Value,
		Interface:     decodeInterface(r),
		SubnetPrefix:  decodeGUID(r, abi.RDMA_NLDEV_ATTR_SUBNET_PREFIX),
		LID:           u32[LID](r, abi.RDMA_NLDEV_ATTR_LID),
		ManagerLID:    u32[LID](r, abi.RDMA_NLDEV_ATTR_SM_LID),
		LMC:           u8[uint8](r, abi.RDMA_NLDEV_ATTR_LMC),
		Capabilities:  u64[uint64](r, abi.RDMA_NLDEV_ATTR_CAP_FLAGS),
	}
}

// DriverID is the kernel's number for a device driver (enum rdma_driver_id).
type DriverID uint32

var driverNames = [...]string{
	"unknown", "mlx5", "mlx4", "cxgb3", "cxgb4", "mthca", "bnxt_re", "ocrdma", "nes", "irdma", "vmw_pvrdma",
	"qedr", "hns", "usnic", "rxe", "hfi1", "qib", "efa", "siw", "erdma", "mana", "ionic",
}

// String returns the driver's name.
func (d DriverID) String() string {
	if d < DriverID(len(driverNames)) {
		return driverNames[d]
	}
	return fmt.Sprintf("driver %d", uint32(d))
}

// CharDevice describes a character device under /dev/infiniband.
type CharDevice struct {
	_ struct{}
	// Name is the node's file name, such as "uverbs0".
	Name string
	// Number is the device number, as stat reports it.
	Number uint64
	// ABI is the version of the interface behind the node.
	ABI uint64
	// Driver is known for uverbs nodes only.
	Driver DriverID
}

// Uverbs returns the character device through which a device is opened.
func (c *Conn) Uverbs(ctx context.Context, device DeviceIndex) (CharDevice, error) {
	return c.charDevice(ctx, "uverbs", "ib_uverbs", request{what: "find the uverbs node of", device: some(device), since: "5.3"})
}

// UMAD returns the character device for a port's management datagrams.
func (c *Conn) UMAD(ctx context.Context, device DeviceIndex, port int) (CharDevice, error) {
	return c.charDevice(ctx, "umad", "ib_umad", request{what: "find the umad node of", device: some(device), port: some(port)})
}

// ISSM returns the character device that a port's subnet manager holds open.
func (c *Conn) ISSM(ctx context.Context, device DeviceIndex, port int) (CharDevice, error) {
	return c.charDevice(ctx, "issm", "ib_umad", request{what: "find the issm node of", device: some(device), port: some(port)})
}

// RDMACM returns the connection manager's character device.
func (c *Conn) RDMACM(ctx context.Context) (CharDevice, error) {
	return c.charDevice(ctx, "rdma_cm", "rdma_ucm", request{what: "find the rdma_cm node"})
}

func (c *Conn) charDevice(ctx context.Context, client, module string, r request) (CharDevice, error) {
	r.command = abi.RDMA_NLDEV_CMD_GET_CHARDEV
	r.attrs = func(attrs *netlink.AttributeEncoder) { attrs.String(abi.RDMA_NLDEV_ATTR_CHARDEV_TYPE, client) }
	r.causes = map[syscall.Errno]error{syscall.ENOENT: errors.New("there is none; is the " + module + " module loaded?")}
	return get(ctx, c, r, decodeCharDevice)
}

func decodeCharDevice(r record) CharDevice {
	r.require(abi.RDMA_NLDEV_ATTR_CHARDEV_NAME, abi.RDMA_NLDEV_ATTR_CHARDEV, abi.RDMA_NLDEV_ATTR_CHARDEV_ABI)
	return CharDevice{
		Name:   r.text(abi.RDMA_NLDEV_ATTR_CHARDEV_NAME),
		Number: u64[uint64](r, abi.RDMA_NLDEV_ATTR_CHARDEV).Value,
		ABI:    u64[uint64](r, abi.RDMA_NLDEV_ATTR_CHARDEV_ABI).Value,
		Driver: u32[DriverID](r, abi.RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID).Value,
	}
}
