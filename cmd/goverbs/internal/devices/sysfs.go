package devices

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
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

// gidNetdev asks sysfs, since the interface's index may be of another namespace.
func gidNetdev(device string, port, index int) string {
	return attribute(deviceClass, device, "ports", strconv.Itoa(port), "gid_attrs", "ndevs", strconv.Itoa(index))
}
