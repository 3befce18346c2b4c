package netlink

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"syscall"
)

// TrafficCounters returns a port's standard counters of traffic and link errors,
// such as port_rcv_packets and link_downed. Only sysfs has them, so the device is
// given by name, and must be visible in the namespace for which /sys was mounted.
//
// The kernel's port_xmit_data and port_rcv_data, which count four bytes at a time,
// come as port_xmit_bytes and port_rcv_bytes, in bytes. Counters that the device
// does not keep are left out. If there are none, as on Soft-RoCE or without
// sysfs, the error is [errors.ErrUnsupported]. A name that sysfs does not know gives
// syscall.ENODEV, and a device that fails to read every counter gives its error.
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
		return nil, whyAbsent(class, device, path.Dir(dir))
	} else if err != nil {
		return nil, err
	}
	var counters []Counter
	failure := fmt.Errorf("the device answers for none: %w", errors.ErrUnsupported)
	for _, file := range files {
		text, err := fs.ReadFile(class, path.Join(dir, file.Name()))
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENODEV):
			return nil, syscall.ENODEV // It went after the directory was read.
		case errors.Is(err, fs.ErrPermission):
			return nil, err
		case errors.Is(err, syscall.ENOSYS), strings.HasPrefix(string(text), "N/A"):
			continue
		case err != nil:
			// A counter that the device lacks fails like one that it cannot read just
			// now (get_perf_mad in core/sysfs.c), so only the loss of all is an error.
			failure = err
			continue
		}
		value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
		counter := Counter{Name: file.Name(), Value: value}
		if stem, ok := strings.CutSuffix(counter.Name, "_data"); ok {
			const bytesPerUnit = 4
			counter = Counter{Name: stem + "_bytes", Value: value * bytesPerUnit}
		}
		counters = append(counters, counter)
	}
	if len(counters) == 0 {
		return nil, failure
	}
	return counters, nil
}

// whyAbsent explains a port without a directory of counters.
func whyAbsent(class fs.FS, deviceDir, portDir string) error {
	lacks := func(name string) bool {
		_, err := fs.Stat(class, name)
		return errors.Is(err, fs.ErrNotExist)
	}
	switch {
	case lacks(".") || !lacks(portDir):
		return fmt.Errorf("sysfs has none: %w", errors.ErrUnsupported)
	case lacks(deviceDir):
		return syscall.ENODEV
	}
	return fmt.Errorf("no such port (%w)", syscall.EINVAL)
}
