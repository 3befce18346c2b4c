package netlink

import (
	"context"
	"fmt"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
)

// DeviceIndex is the kernel's number for an RDMA device. Unlike the name, it
// does not change.
type DeviceIndex uint32

// Device describes an RDMA device.
type Device struct {
	Index DeviceIndex
	Name  string
	// Ports is the number of ports.
	Ports int
}

// Devices lists the devices visible in the connection's network namespace.
func (c *Conn) Devices(ctx context.Context) ([]Device, error) {
	messages, err := c.query(ctx, abi.RDMA_NLDEV_CMD_GET, netlink.Dump, netlink.NewAttributeEncoder())
	if err != nil {
		return nil, fmt.Errorf("list RDMA devices: %w", err)
	}
	devices := make([]Device, len(messages))
	for i, message := range messages {
		if err := decode(message, devices[i].decode); err != nil {
			return nil, fmt.Errorf("list RDMA devices: %w", err)
		}
	}
	return devices, nil
}

func (d *Device) decode(attr *netlink.AttributeDecoder) {
	switch attr.Type() {
	case abi.RDMA_NLDEV_ATTR_DEV_INDEX:
		d.Index = DeviceIndex(attr.Uint32())
	case abi.RDMA_NLDEV_ATTR_DEV_NAME:
		d.Name = attr.String()
	case abi.RDMA_NLDEV_ATTR_PORT_INDEX:
		d.Ports = int(attr.Uint32())
	}
}

// DriverID is the kernel's number for a device driver (enum rdma_driver_id).
type DriverID uint32

var driverNames = [...]string{
	"unknown", "mlx5", "mlx4", "cxgb3", "cxgb4", "mthca", "bnxt_re", "ocrdma", "nes", "irdma", "vmw_pvrdma",
	"qedr", "hns", "usnic", "rxe", "hfi1", "qib", "efa", "siw", "erdma", "mana",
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
	// Name is the node's file name, such as "uverbs0".
	Name string
	// Number is the device number, as stat reports it.
	Number uint64
	// ABI is the version of the interface behind the node.
	ABI    uint64
	Driver DriverID
}

// Uverbs returns the character device through which a device is opened.
func (c *Conn) Uverbs(ctx context.Context, device DeviceIndex) (CharDevice, error) {
	request := netlink.NewAttributeEncoder()
	request.Uint32(abi.RDMA_NLDEV_ATTR_DEV_INDEX, uint32(device))
	request.String(abi.RDMA_NLDEV_ATTR_CHARDEV_TYPE, "uverbs")
	messages, err := c.query(ctx, abi.RDMA_NLDEV_CMD_GET_CHARDEV, 0, request)
	var node CharDevice
	for i := 0; i < len(messages) && err == nil; i++ {
		err = decode(messages[i], node.decode)
	}
	if err != nil {
		return CharDevice{}, fmt.Errorf("find the uverbs node of RDMA device %d: %w", device, err)
	}
	return node, nil
}

func (d *CharDevice) decode(attr *netlink.AttributeDecoder) {
	switch attr.Type() {
	case abi.RDMA_NLDEV_ATTR_CHARDEV_NAME:
		d.Name = attr.String()
	case abi.RDMA_NLDEV_ATTR_CHARDEV:
		d.Number = attr.Uint64()
	case abi.RDMA_NLDEV_ATTR_CHARDEV_ABI:
		d.ABI = attr.Uint64()
	case abi.RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID:
		d.Driver = DriverID(attr.Uint32())
	}
}
