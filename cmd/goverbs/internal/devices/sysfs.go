package devices

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/netlink"
)

const deviceClass = "/sys/class/infiniband"

// attribute is empty if the file is missing, as all of sysfs may be.
func attribute(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

// locate finds the nearest PCI function above the device, which for a
// subfunction is not its parent.
func (d *device) locate(class string) {
	d.Board = attribute(class, d.Name, "board_id")
	dir, err := filepath.EvalSymlinks(filepath.Join(class, d.Name, "device"))
	for ; err == nil && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if bus, _ := os.Readlink(filepath.Join(dir, "subsystem")); filepath.Base(bus) != "pci" {
			continue
		}
		d.PCIAddress = filepath.Base(dir)
		// The kernel says -1 if it does not know.
		if node, err := strconv.Atoi(attribute(dir, "numa_node")); err == nil && node >= 0 {
			d.NUMANode = &node
		}
		return
	}
}

// readSysfs stands in for askNetlink where netlink is forbidden.
func (d *device) readSysfs(class string, ports int) error {
	dir := filepath.Join(class, d.Name)
	var nodeType netlink.NodeType
	// Such files have a number, a colon and a name.
	if _, err := fmt.Sscanf(attribute(dir, "node_type"), "%d:", &nodeType); err != nil {
		return fmt.Errorf("read %s/node_type: %w", dir, err)
	}
	d.NodeType, d.Firmware, d.SystemImageGUID = nodeType.String(), attribute(dir, "fw_ver"), attribute(dir, "sys_image_guid")
	for number := 1; number <= ports; number++ {
		p, portDir := netlink.Port{Number: number}, filepath.Join(dir, "ports", strconv.Itoa(number))
		_, stateErr := fmt.Sscanf(attribute(portDir, "state"), "%d:", &p.State)
		_, physicalErr := fmt.Sscanf(attribute(portDir, "phys_state"), "%d:", &p.PhysicalState)
		if err := cmp.Or(stateErr, physicalErr); err != nil {
			return fmt.Errorf("read the state in %s: %w", portDir, err)
		}
		lid, _ := strconv.ParseUint(attribute(portDir, "lid"), 0, 32)
		p.LID.Value, p.LID.Valid = netlink.LID(lid), attribute(portDir, "link_layer") == "InfiniBand"
		d.Ports = append(d.Ports, newPort(p))
	}
	return nil
}

// gidNetdev asks sysfs, since the interface's index may be of another namespace.
func gidNetdev(device string, port, index int) string {
	return attribute(deviceClass, device, "ports", strconv.Itoa(port), "gid_attrs", "ndevs", strconv.Itoa(index))
}
