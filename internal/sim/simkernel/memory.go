package simkernel

import (
	"math"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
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

// mostOnHeap keeps a vast OnDemand region from ending the program, as a refused heap allocation would.
const mostOnHeap = 1 << 30

// MapAnonymous prefers the Go heap, which every operating system has, and the race detector watches.
func (*node) MapAnonymous(length int, _ sys.Backing) ([]byte, error) {
	if length > mostOnHeap && runtime.GOOS == "linux" {
		return sys.MapAnonymous(length, sys.Shared)
	}
	return abi.Aligned(length, os.Getpagesize()), nil
}

// Unmap leaves the heap's memory to the collector.
func (*node) Unmap(memory []byte) {
	if len(memory) > mostOnHeap {
		sys.Unmap(memory)
	}
}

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
	key, err := n.regionKey(ioctl.Input[abi.RegMR](c, coreIn))
	if err == nil {
		ioctl.Output(c, coreOut, abi.RegMRResp{MRHandle: n.addKey(key), Lkey: key, Rkey: key})
	}
	return err
}

func (n *node) reregisterMR(c ioctl.Call) error {
	r := ioctl.Input[abi.ReregMR](c, coreIn)
	key, err := n.regionKey(abi.RegMR{Start: r.Start, Length: r.Length, HCAVA: r.HCAVA, PDHandle: r.PDHandle, AccessFlags: r.AccessFlags})
	if err != nil {
		return err
	}
	old := n.keys[kernel.Handle(r.MRHandle)]
	n.keys[kernel.Handle(r.MRHandle)] = key
	ioctl.Output(c, coreOut, abi.ReregMRResp{Lkey: key, Rkey: key})
	return n.engine.DestroyMKey(old)
}

func (n *node) regionKey(r abi.RegMR) (uint32, error) {
	m := engine.MKey{PD: r.PDHandle, Access: engine.LocalRead | decodeAccess(r.AccessFlags), Start: r.HCAVA, Length: r.Length}
	if r.AccessFlags&abi.IB_UVERBS_ACCESS_ON_DEMAND != 0 && r.Start == r.HCAVA {
		// The engine touches pages as the CPU does, so the system brings them in.
		m.Mode, m.Unbounded = engine.Physical, r.Length == math.MaxUint64
		return n.createKey(m)
	}
	// As in ib_access_writable, a window may grant more than its region.
	const writable = abi.IB_UVERBS_ACCESS_LOCAL_WRITE | abi.IB_UVERBS_ACCESS_MW_BIND
	if r.AccessFlags&abi.IB_UVERBS_ACCESS_ON_DEMAND == 0 {
		if err := checkPages(r.Start, r.Length, r.AccessFlags&writable != 0); err != nil {
			return 0, err
		}
	}
	m.Mode, m.PageShift, m.Translation = engine.Paged, pageShift, engine.PageList(pagesOf(r)...)
	return n.createKey(m)
}

func pagesOf(r abi.RegMR) (pages []uint64) {
	for page := r.Start >> pageShift << pageShift; page < r.Start+r.Length; page += 1 << pageShift {
		pages = append(pages, page)
	}
	return pages
}

func (n *node) allocMW(c ioctl.Call) error {
	const type2 = 2
	r, ranges := ioctl.Input[abi.AllocMW](c, coreIn), uint8(4) // mlx5_ib_alloc_mw
	if c.Has(driverIn) {
		ranges = ioctl.Input[abi.Mlx5AllocMW](c, driverIn).NumKlms
	}
	key, err := n.createKey(engine.MKey{
		Mode: engine.Indirect, PD: r.PDHandle, Access: engine.LocalRead,
		Free: true, Modifiable: true, RemoteInvalidate: r.MWType == type2, Capacity: uint64(ranges) * segmentSize,
	})
	if err == nil {
		ioctl.Output(c, coreOut, abi.AllocMWResp{MWHandle: n.addKey(key), Rkey: key})
	}
	return err
}

func (n *node) createKey(m engine.MKey) (uint32, error) {
	m.QP, m.Variant = engine.AnyQP, uint8(n.lastHandle)
	return n.engine.CreateMKey(m)
}

func (n *node) addKey(key uint32) uint32 {
	var handle kernel.Handle
	handle = n.add(func() error { return n.engine.DestroyMKey(n.keys[handle]) })
	n.keys[handle] = key
	return uint32(handle)
}
