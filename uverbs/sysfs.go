package uverbs

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/netlink"
)

// sysfs is /sys, or a copy of it.
type sysfs struct{ fs.FS }

var systemSysfs = sysfs{os.DirFS("/sys")}

const (
	deviceClass = "class/infiniband"
	nodeClass   = "class/infiniband_verbs"
)

// attribute is empty if the file is missing or cannot be read.
func (s sysfs) attribute(elements ...string) string {
	text, _ := fs.ReadFile(s.FS, path.Join(elements...))
	return strings.TrimSuffix(string(text), "\n")
}

// list is empty if the directory is missing or cannot be read.
func (s sysfs) list(elements ...string) (names []string) {
	entries, _ := fs.ReadDir(s.FS, path.Join(elements...))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// devices lists what netlink would, but for the indexes, in the order of the nodes.
func (s sysfs) devices() ([]found, error) {
	entries, err := fs.ReadDir(s.FS, deviceClass)
	if errors.Is(err, fs.ErrNotExist) && len(s.list("class")) > 0 {
		return nil, netlink.ErrNoRDMA
	} else if err != nil {
		return nil, err
	}
	nodes := map[string]string{}
	for _, node := range s.list(nodeClass) {
		nodes[s.attribute(nodeClass, node, "ibdev")] = node
	}
	var devices []found
	for _, entry := range entries {
		devices = append(devices, s.device(entry.Name(), nodes[entry.Name()]))
	}
	slices.SortStableFunc(devices, func(a, b found) int {
		return cmp.Or(cmp.Compare(len(a.node), len(b.node)), cmp.Compare(a.node, b.node))
	})
	return devices, nil
}

func (s sysfs) device(name, node string) found {
	// A switch has only port 0, which netlink does not count.
	ports := slices.DeleteFunc(s.list(deviceClass, name, "ports"), func(port string) bool { return port == "0" })
	f := found{DeviceInfo: DeviceInfo{Name: name, Index: UnknownIndex, Ports: min(len(ports), maxPorts)}, node: node}
	guid, _ := hex.DecodeString(strings.ReplaceAll(s.attribute(deviceClass, name, "node_guid"), ":", ""))
	copy(f.NodeGUID[:], guid)
	if node == "" {
		f.err = errors.New("sysfs has no uverbs node for it; is the ib_uverbs module loaded?")
		return f
	}
	var major, minor, version uint64
	_, err := fmt.Sscanf(s.attribute(nodeClass, node, "dev")+" "+s.attribute(nodeClass, node, "abi_version"), "%d:%d %d", &major, &minor, &version)
	if err != nil {
		f.err = fmt.Errorf("read the number and version of /sys/%s/%s: %w", nodeClass, node, err)
		return f
	}
	// The kernel's new_encode_dev.
	number := minor&0xff | major<<8 | minor&^0xff<<12
	f.setNode(netlink.CharDevice{Name: node, Number: number, ABI: version, Driver: s.driver(name)})
	return f
}

// driver does not go by the device's name, which anyone may choose. It returns
// zero for a driver that it cannot tell.
func (s sysfs) driver(name string) netlink.DriverID {
	switch {
	// A software device may have the bus device of its interface.
	case s.attribute(deviceClass, name, "parent") != "":
		return abi.RDMA_DRIVER_RXE
	case strings.HasSuffix(s.attribute(deviceClass, name, "node_type"), "RNIC"):
		return 0
	}
	link, _ := fs.ReadLink(s.FS, path.Join(deviceClass, name, "device/driver"))
	// A subfunction's driver is mlx5_core.sf.
	onBus, _, _ := strings.Cut(path.Base(link), ".")
	return netlink.DriverID(driver.OnBus[onBus])
}

// portOf returns the number of the device's port that an interface belongs to, or zero.
func (s sysfs) portOf(device, netdev string) int {
	if parent := s.attribute(deviceClass, device, "parent"); parent != "" {
		if parent == netdev {
			return 1
		}
		return 0
	}
	fromZero, err := strconv.Atoi(s.attribute(deviceClass, device, "device/net", netdev, "dev_port"))
	if err != nil {
		return 0
	}
	return fromZero + 1
}

// currentName returns the name under which sysfs has the device, which may have
// been renamed since Open.
func (d *Device) currentName() string {
	return cmp.Or(systemSysfs.attribute(nodeClass, d.node, "ibdev"), d.info.Name)
}
