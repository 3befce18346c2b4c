package netlink

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
)

// Owner is who created a resource. Both fields are absent if that was a thread
// which has ended, or which is outside the caller's PID namespace.
type Owner struct {
	_ struct{}
	// TID is the ID of the creating thread, which in a Go program is seldom that
	// of the process: see [Owner.Process].
	TID Optional[int]
	// Kernel names the module, for a resource of the kernel's own.
	Kernel string
}

func decodeOwner(r record) Owner {
	return Owner{TID: u32[int](r, abi.RDMA_NLDEV_ATTR_RES_PID), Kernel: r.text(abi.RDMA_NLDEV_ATTR_RES_KERN_NAME)}
}

// Process looks up, in /proc, the ID and the name of the owning process.
func (o Owner) Process() (pid int, name string, err error) {
	if !o.TID.Valid {
		return 0, "", errors.New("the kernel names no process as the owner")
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", o.TID.Value))
	if err != nil {
		return 0, "", err
	}
	_, group, _ := strings.Cut(string(status), "\nTgid:")
	if _, err := fmt.Sscan(group, &pid); err != nil {
		return 0, "", fmt.Errorf("find the process of thread %d: %w", o.TID.Value, err)
	}
	comm, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	if err != nil {
		return 0, "", err
	}
	return pid, strings.TrimSuffix(string(comm), "\n"), nil
}

// Detail is something that a driver adds about a resource.
type Detail struct {
	_    struct{}
	Name string
	// Value is text, or a number in the base that the driver asks for.
	Value string
}

// decodeDetails reads a flat run of names, each followed by an optional format and a value.
func decodeDetails(r record) (details []Detail) {
	data, _ := r.find(abi.RDMA_NLDEV_ATTR_DRIVER)
	var name Optional[string]
	hex := false
	attrs := r.open(data).attrs
	for i, attr := range attrs {
		one := record{attrs[i : i+1], r.fault}
		unsigned := func(n uint64) string {
			if hex {
				return fmt.Sprintf("%#x", n)
			}
			return strconv.FormatUint(n, 10)
		}
		var value string
		switch attr.Type {
		case abi.RDMA_NLDEV_ATTR_PAD:
			continue
		case abi.RDMA_NLDEV_ATTR_DRIVER_PRINT_TYPE:
			hex = u8[uint8](one, attr.Type).Value == abi.RDMA_NLDEV_PRINT_TYPE_HEX
			continue
		case abi.RDMA_NLDEV_ATTR_DRIVER_STRING:
			value = cString(attr.Data)
			if !name.Valid {
				name = some(value)
				continue
			}
		case abi.RDMA_NLDEV_ATTR_DRIVER_U32:
			value = unsigned(uint64(u32[uint32](one, attr.Type).Value))
		case abi.RDMA_NLDEV_ATTR_DRIVER_U64:
			value = unsigned(u64[uint64](one, attr.Type).Value)
		case abi.RDMA_NLDEV_ATTR_DRIVER_S32:
			value = fmt.Sprint(int32(u32[uint32](one, attr.Type).Value))
		case abi.RDMA_NLDEV_ATTR_DRIVER_S64:
			value = fmt.Sprint(int64(u64[uint64](one, attr.Type).Value))
		default: // a kind of value that is newer than this package
			name, hex = Optional[string]{}, false
			continue
		}
		if !name.Valid {
			r.fail("a driver's detail has no name")
		}
		details = append(details, Detail{Name: name.Value, Value: value})
		name, hex = Optional[string]{}, false
	}
	if name.Valid {
		r.fail("the driver's detail %q has no value", name.Value)
	}
	return details
}
