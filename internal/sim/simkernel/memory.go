package simkernel

import (
	"os"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sys"
)

// processMemory makes bus addresses those of this process.
type processMemory struct{}

//go:nocheckptr
func (processMemory) Slice(address uint64, n int) []byte {
	// Sound: the engine reaches only rings, records and regions, which their owners
	// keep alive and in place until the object that uses them is destroyed.
	return unsafe.Slice((*byte)(unsafe.Add(nil, uintptr(address))), n)
}

// MapAnonymous uses the Go heap, which every operating system has.
func (*node) MapAnonymous(length int, _ sys.Backing) ([]byte, error) {
	return abi.Aligned(length, os.Getpagesize()), nil
}

// Unmap leaves the memory to the collector.
func (*node) Unmap([]byte) {}

// Map knows the clock's page, and UARs, whose offset is their number.
func (n *node) Map(offset uint64, _ int, _ sys.Protection) ([]byte, error) {
	const commandShift = 8
	if offset == abi.MLX5_IB_MMAP_CLOCK_INFO<<commandShift*uint64(os.Getpagesize()) {
		return n.clockPage(), nil
	}
	n.fabric.mu.Lock()
	defer n.fabric.mu.Unlock()
	if u := n.uars[uint32(offset)]; u != nil {
		return abi.Bytes(u.words), nil
	}
	return nil, syscall.EINVAL
}

func (n *node) allocUAR(c ioctl.Call) error {
	number, err := n.engine.AllocUAR()
	if err != nil {
		return err
	}
	n.uars[number] = newUAR(number)
	c.SetObject(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, n.add(func() error { return n.engine.FreeUAR(number) }))
	ioctl.Output(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, number)
	ioctl.Output(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, uint64(number))
	ioctl.Output(c, abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, uint32(engine.UARSize))
	return nil
}

func (n *node) allocPD(c ioctl.Call) error {
	ioctl.Output(c, coreOut, abi.AllocPDResp{PDHandle: uint32(n.add(nil))})
	return nil
}

var rights = map[uint32]engine.Access{
	abi.IB_UVERBS_ACCESS_LOCAL_WRITE:   engine.LocalWrite,
	abi.IB_UVERBS_ACCESS_REMOTE_READ:   engine.RemoteRead,
	abi.IB_UVERBS_ACCESS_REMOTE_WRITE:  engine.RemoteWrite,
	abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC: engine.RemoteAtomic,
}

func decodeAccess(flags uint32) (access engine.Access) {
	for flag, right := range rights {
		access = access.With(right, flags&flag != 0)
	}
	return access
}

func encodeAccess(access engine.Access) (flags uint32) {
	for flag, right := range rights {
		if access&right != 0 {
			flags |= flag
		}
	}
	return flags
}

// pageShift gives the adapter's page, which divides that of any system.
const pageShift = 12

func (n *node) registerMR(c ioctl.Call) error {
	r := ioctl.Input[abi.RegMR](c, coreIn)
	// As in ib_access_writable, a window may grant more than its region.
	const writable = abi.IB_UVERBS_ACCESS_LOCAL_WRITE | abi.IB_UVERBS_ACCESS_MW_BIND
	if err := checkPages(r.Start, r.Length, r.AccessFlags&writable != 0); err != nil {
		return err
	}
	var pages []uint64
	for page := r.Start >> pageShift << pageShift; page < r.Start+r.Length; page += 1 << pageShift {
		pages = append(pages, page)
	}
	handle, key, err := n.createKey(engine.MKey{
		Mode: engine.Paged, PD: r.PDHandle, Access: engine.LocalRead | decodeAccess(r.AccessFlags),
		Start: r.HCAVA, Length: r.Length, PageShift: pageShift, Translation: engine.PageList(pages...),
	})
	ioctl.Output(c, coreOut, abi.RegMRResp{MRHandle: handle, Lkey: key, Rkey: key})
	return err
}

func (n *node) allocMW(c ioctl.Call) error {
	const type2, ranges = 2, 4 // mlx5_ib_alloc_mw
	r := ioctl.Input[abi.AllocMW](c, coreIn)
	handle, key, err := n.createKey(engine.MKey{
		Mode: engine.Indirect, PD: r.PDHandle, Access: engine.LocalRead,
		Free: true, Modifiable: true, RemoteInvalidate: r.MWType == type2, Capacity: ranges * segmentSize,
	})
	ioctl.Output(c, coreOut, abi.AllocMWResp{MWHandle: handle, Rkey: key})
	return err
}

func (n *node) createKey(m engine.MKey) (handle, key uint32, err error) {
	m.QP, m.Variant = engine.AnyQP, uint8(n.lastHandle)
	if key, err = n.engine.CreateMKey(m); err != nil {
		return 0, 0, err
	}
	return uint32(n.add(func() error { return n.engine.DestroyMKey(key) })), key, nil
}
