package netlink

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
)

// TrafficCounters returns a port's standard counters of traffic and link errors,
// such as port_rcv_packets and link_downed. Only sysfs has them, so the device is
// given by name, and must be visible in the namespace for which /sys was mounted.
//
// The kernel's port_xmit_data and port_rcv_data, which count four bytes at a time,
// come as port_xmit_bytes and port_rcv_bytes, in bytes. Counters that the device
// does not keep are left out. If there are none, as on Soft-RoCE or without
// sysfs, the error is [errors.ErrUnsupported].
func TrafficCounters(device string, port int) ([]Counter, error) {
	counters, err := readTraffic(os.DirFS("/sys/class/infiniband"), device, port)
	if err != nil {
		return nil, fmt.Errorf("read the traffic counters of RDMA device %q port %d: %w", device, port, err)
	}
	return counters, nil
}

func readTraffic(class fs.FS, device string, port int) ([]Counter, error) {
	if device == "" || device == "." || device == ".." || strings.Contains(device, "/") {
		return nil, fs.ErrInvalid
	}
	dir := path.Join(device, "ports", strconv.Itoa(port), "counters")
	files, err := fs.ReadDir(class, dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("sysfs has none: %w", errors.ErrUnsupported)
	} else if err != nil {
		return nil, err
	}
	var counters []Counter
	for _, file := range files {
		// A counter that the device lacks fails to read, or reads "N/A (no PMA)" (core/sysfs.c).
		text, err := fs.ReadFile(class, path.Join(dir, file.Name()))
		if errors.Is(err, fs.ErrPermission) {
			return nil, err
		} else if err != nil || strings.HasPrefix(string(text), "N/A") {
			continue
		}
		value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
		counter := Counter{file.Name(), value}
		if stem, ok := strings.CutSuffix(counter.Name, "_data"); ok {
			const bytesPerUnit = 4
			counter = Counter{stem + "_bytes", value * bytesPerUnit}
		}
		counters = append(counters, counter)
	}
	if len(counters) == 0 {
		return nil, fmt.Errorf("the device answers for none: %w", errors.ErrUnsupported)
	}
	return counters, nil
}
