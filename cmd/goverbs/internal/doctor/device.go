package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

func (e *exam) checkDevice(ctx context.Context, info uverbs.DeviceInfo) {
	s := subject{Device: info.Name}
	number, err := e.nodeNumber(ctx, info)
	if err != nil {
		e.note(s, checkNode, problemf("%v", err).fixedBy("modprobe ib_uverbs"))
		return
	}
	// An address or an interface in -d also chooses the port and the source.
	name := cmp.Or(e.only, info.Name)
	dev, err := uverbs.Open(name)
	switch {
	case errors.Is(err, syscall.ENODEV) && slices.ContainsFunc(e.devices, func(d uverbs.DeviceInfo) bool { return d != info && d.Node == info.Node }):
		// A container has another device's node under this name, which must stay.
		e.note(s, checkNode, problemf("%v", cause(err)).fixedBy(passIn(info.Node)))
		return
	case errors.As(err, new(*fs.PathError)):
		e.note(s, checkNode, problemf("%v", cause(err)).fixedBy(fixNode(info.Node, number, err)...))
		return
	case errors.Is(err, uverbs.ErrNoProvider):
		e.note(s, checkProvider, e.standIn(ctx, info))
		return
	case err != nil:
		e.note(s, checkProvider, problemf("%v", cause(err)))
		return
	}
	defer dev.Close()
	e.note(s, checkNode, okf("%s opens", info.Node))
	e.note(s, checkProvider, okf("%v", info.Driver))
	memlock := lockedMemory(dev)
	e.note(s, checkMemlock, memlock)
	if memlock.isProblem() {
		return
	}
	first, last := 1, info.Ports
	if e.port != 0 {
		first, last = e.port, e.port
	} else if name != info.Name {
		port, err := dev.DefaultPort()
		if err != nil {
			e.note(s, checkPort, problemf("%v", err))
			return
		}
		first, last = port.Number, port.Number
	}
	for port := first; port <= last; port++ {
		e.checkPort(ctx, dev, port)
	}
}

// nodeNumber returns the number that a device's node should have.
func (e *exam) nodeNumber(ctx context.Context, info uverbs.DeviceInfo) (deviceNumber, error) {
	if e.conn != nil {
		node, err := e.conn.Uverbs(ctx, info.Index)
		return splitNumber(node.Number), err
	}
	dirs, _ := filepath.Glob("/sys/class/infiniband_verbs/uverbs*") // The pattern is well formed.
	i := slices.IndexFunc(dirs, func(dir string) bool { return attribute(dir, "ibdev") == info.Name })
	if i < 0 {
		return deviceNumber{}, errors.New("sysfs has no uverbs node for the device")
	}
	return readNumber(path.Join(dirs[i], "dev"))
}

// cause drops the operation and the device, which a finding has already.
func cause(err error) error {
	if e, ok := errors.AsType[*uverbs.Error](err); ok {
		return e.Err
	}
	return err
}

type deviceNumber struct{ major, minor uint32 }

func readNumber(file string) (number deviceNumber, err error) {
	text, err := os.ReadFile(file)
	if err == nil {
		_, err = fmt.Sscanf(string(text), "%d:%d", &number.major, &number.minor)
	}
	return number, err
}

func passIn(node string) string { return "docker run --device " + quote(node) + " IMAGE" }

// fixNode returns the cure for the error from opening a device node.
func fixNode(node string, number deviceNumber, err error) []string {
	// The mode that the kernel gives these nodes.
	const mode = 0o666
	create := fmt.Sprintf("mknod -m %o %s c %d %d", mode, quote(node), number.major, number.minor)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return []string{"mkdir -p " + path.Dir(node), create}
	case errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.ENXIO):
		return []string{"rm " + quote(node), create}
	case errors.Is(err, syscall.EPERM):
		return []string{passIn(node)}
	case errors.Is(err, syscall.EACCES):
		info, err := os.Stat(node)
		if err != nil {
			return []string{"chmod a+rx " + path.Dir(node)}
		}
		if info.Mode()&mode != mode {
			return []string{"chmod a+rw " + quote(node)}
		}
	}
	return nil
}

const (
	// leastLocked is room for the loopback transfer and its queues, with any page size.
	leastLocked = 1 << 20
	// ampleLocked is a limit that somebody has raised; the defaults are 8 MiB or less.
	ampleLocked = 64 << 20
)

// lockedMemory tries to exceed a low limit. Reading capabilities would not do:
// CAP_IPC_LOCK counts only in the initial user namespace.
func lockedMemory(dev *uverbs.Device) verdict {
	limit, unlimited, err := lockedLimit()
	switch {
	case err != nil:
		return warningf("cannot read the limit: %v", err)
	case unlimited:
		return okf("unlimited")
	case limit >= ampleLocked:
		return okf("%d KiB", limit>>10)
	}
	pd, err := dev.NewPD()
	if err != nil {
		return problemf("%v", err)
	}
	defer pd.Close()
	const raise = "prlimit --memlock=unlimited --pid $$"
	mr, err := pd.Alloc(int(limit)+1, uverbs.LocalWrite)
	switch {
	case err == nil:
		defer mr.Close()
		return okf("this process is exempt from its limit of %d KiB", limit>>10)
	case !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM):
		return problemf("%v", err)
	case limit < leastLocked:
		return problemf("a process can register only %d KiB, too little for queues and buffers", limit>>10).fixedBy(raise)
	}
	return warningf("a process can register only %d KiB", limit>>10).fixedBy(raise)
}
