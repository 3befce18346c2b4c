package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
)

// Memory is where an allocated region's bytes live.
type Memory uint8

// The kinds of memory.
const (
	// GoMemory is an ordinary slice, which stays valid after the region is closed.
	GoMemory Memory = iota
	// OffHeap memory is mapped apart from the Go heap, starts at a page, and does
	// not count towards garbage collection. It is unmapped once the region is
	// released, and any others registered on it: touching it then crashes the program.
	OffHeap
	// HugePages is like OffHeap, from the 2 MiB pages reserved in
	// /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages.
	HugePages
)

// AllocOptions adjust [PD.AllocWithOptions].
type AllocOptions struct {
	_      [0]func()
	Memory Memory
	// ZeroBased makes peers address the region from zero, which hides its place
	// in this process.
	ZeroBased bool
}

// maxAlloc is the largest region that Alloc attempts.
const maxAlloc = min(1<<46, math.MaxInt-sys.HugePageSize)

// Alloc registers size bytes of new, zeroed Go memory, aligned to 64 bytes.
func (pd *PD) Alloc(size int, access Access) (*MR, error) {
	return pd.AllocWithOptions(size, access, AllocOptions{})
}

// AllocWithOptions is [PD.Alloc] with options.
func (pd *PD) AllocWithOptions(size int, access Access, options AllocOptions) (*MR, error) {
	return pd.newMR("allocate region", size, access, nil, func(mr *MR) error {
		if err := mr.allocate(size, options); err != nil {
			return err
		}
		if options.ZeroBased {
			return mr.register(0)
		}
		return mr.register(abi.Address(mr.memory))
	})
}

func (mr *MR) allocate(size int, options AllocOptions) error {
	if err := invalid.Range("size", size, maxAlloc); err != nil {
		return err
	}
	// A mapping that is never pinned takes only the pages that are touched.
	if err := checkMemory(size); err != nil && (mr.access&OnDemand == 0 || options.Memory != OffHeap) {
		return err
	}
	switch options.Memory {
	case GoMemory:
		const cacheLine = 64
		alignment := cacheLine
		if options.ZeroBased {
			alignment = os.Getpagesize()
		}
		mr.memory = abi.Aligned(size, alignment)
		return nil
	case OffHeap:
		return mr.mapMemory(size, sys.Shared)
	case HugePages:
		return explainHugePages(mr.mapMemory((size+sys.HugePageSize-1)&^(sys.HugePageSize-1), sys.SharedHuge))
	}
	return invalid.Errorf("unknown kind of memory %d", options.Memory)
}

// mapMemory maps size bytes, and gives the region as many as it needs.
func (mr *MR) mapMemory(size int, backing sys.Backing) error {
	node := mr.res.dev.kernel.Node
	memory, err := node.MapAnonymous(size, backing)
	if err == nil {
		mr.memory, mr.mapping = memory[:mr.length:mr.length], mappings.add(memory, node)
	}
	return err
}

// borrow gives the region memory that is not its own.
func (mr *MR) borrow(memory []byte) {
	mr.memory, mr.mapping = slices.Clip(memory), mappings.share(memory)
}

// explainHugePages does not advise vm.nr_hugepages, which counts pages of the default
// size: 512 MiB on arm64 with 64 KiB pages, and whatever a machine was booted with.
func explainHugePages(err error) error {
	switch {
	case errors.Is(err, syscall.ENOMEM):
		return fmt.Errorf("%w; reserve more huge pages in /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", err)
	case errors.Is(err, syscall.ENODEV):
		return fmt.Errorf("this machine has no huge pages of 2 MiB: %w (%w)", errors.ErrUnsupported, err)
	}
	return err
}

// checkMemory refuses what could never be pinned. Go cannot recover from a failed
// allocation, and pinning too much wakes the kernel's out-of-memory killer.
func checkMemory(size int) error {
	if total := sys.PhysicalMemory(); uint64(size) >= total {
		return fmt.Errorf("size is %d, above this machine's memory of %d bytes: %w", size, total, syscall.ENOMEM)
	}
	return nil
}

// Register registers memory that the caller provides: any slice of the Go heap,
// or a mapping. With no access that writes, the memory may be read-only. The
// caller must not unmap, truncate or discard a mapping until the region is released.
// The bytes of another region will do too, and stay mapped for as long as either needs them.
func (pd *PD) Register(memory []byte, access Access) (*MR, error) {
	return pd.newMR("register region", len(memory), access, nil, func(mr *MR) error {
		mr.borrow(memory)
		return mr.register(abi.Address(mr.memory))
	})
}

// RegisterAt is like [PD.Register], but peers address the first byte as iova,
// which must have the same offset within a page as the memory.
func (pd *PD) RegisterAt(memory []byte, iova uint64, access Access) (*MR, error) {
	return pd.newMR("register region", len(memory), access, nil, func(mr *MR) error {
		mr.borrow(memory)
		return mr.register(iova)
	})
}

// Share registers the memory of a region again, with this PD, which may be of another
// device. Peers use the same addresses for both, and each one's own key. The two are closed
// separately, and the memory lives until the last is released. A dma-buf is refused:
// give its file to each PD's [PD.RegisterDMABuf].
func (pd *PD) Share(source *MR, access Access) (*MR, error) {
	return pd.newMR("share "+source.res.name, source.Len(), access, nil, func(mr *MR) error {
		if source.memory == nil {
			return invalid.Errorf("a dma-buf is shared by calling RegisterDMABuf with its file")
		}
		// A region that is still open after this cannot have been unmapped before it.
		mr.borrow(source.memory)
		if source.res.isClosed() {
			return errClosed
		}
		return mr.register(source.addr)
	})
}

// RegisterDMABuf registers length bytes of a dma-buf from offset, with iova as in
// [PD.RegisterAt]. This is how a GPU's memory is registered. The file may be closed
// afterwards.
func (pd *PD) RegisterDMABuf(file *os.File, offset uint64, length int, iova uint64, access Access) (*MR, error) {
	return pd.newMR("register dma-buf", length, access, nil, func(mr *MR) error {
		d := pd.res.dev
		if err := firstError(d.require(FeatureDMABuf), d.checkAccess(access, regionAccess&^OnDemand), checkIOVA(offset, iova, mr.length)); err != nil {
			return err
		}
		config := driver.MRConfig{Start: offset, IOVA: iova, DMABuf: true}
		return mr.create(config, func(request abi.RegMR, data kernel.DriverData) (response abi.RegMRResp, err error) {
			closed := d.kernel.Lend(file, func(fd uintptr) { response, err = d.kernel.RegisterDMABuf(fd, request, data) })
			if errors.Is(err, syscall.EINVAL) {
				err = fmt.Errorf("%w; the file must be a dma-buf that holds the whole range", err)
			}
			return response, firstError(closed, err)
		})
	})
}

// newMR makes a region, which stands on parent, or if that is nil on the PD itself.
func (pd *PD) newMR(op string, length int, access Access, parent *resource, register func(*MR) error) (*MR, error) {
	mr := pd.initMR(length, access, parent)
	if err := pd.res.dev.control(op, func() error { return mr.build(access, register) }, mr.res.needs...); err != nil {
		return nil, err
	}
	return mr, nil
}

func (pd *PD) initMR(length int, access Access, parent *resource) *MR {
	mr := &MR{pd: pd, length: uint64(length), access: access &^ NoAccess}
	if access&modifying != 0 {
		mr.access |= LocalWrite
	}
	mr.res.init(pd.res.dev, mr, "region", cmp.Or(parent, &pd.res))
	mr.res.released = make(chan struct{})
	return mr
}

// build runs inside a control call that keeps open what the region needs.
func (mr *MR) build(asked Access, register func(*MR) error) error {
	d := mr.res.dev
	err := mr.res.build(func() error {
		switch {
		case mr.Len() <= 0:
			return invalid.Errorf("the length is %d; a region needs at least one byte", mr.Len())
		case mr.length > d.attr.MaxMRSize:
			return invalid.Errorf("the length is %d, above the device's limit of %d", mr.length, d.attr.MaxMRSize)
		}
		if err := d.checkAccess(asked, regionAccess); err != nil {
			return err
		}
		return register(mr)
	})
	if err != nil {
		mr.free()
	}
	return err
}

func checkIOVA(start, iova, length uint64) error {
	if page := uint64(os.Getpagesize()); start%page != iova%page {
		return invalid.Errorf("the IOVA %#x must lie %d bytes into a page, as the memory does", iova, start%page)
	}
	return Remote{Addr: iova, Len: length}.check()
}

func (mr *MR) register(iova uint64) error { return mr.registerBy(iova, mr.res.dev.kernel.RegisterMR) }

// registrar is one of the kernel's ways to register.
type registrar func(abi.RegMR, kernel.DriverData) (abi.RegMRResp, error)

func (mr *MR) registerBy(iova uint64, register registrar) error {
	// Pinning does nothing to memory outside the Go heap.
	mr.pinner.Pin(&mr.memory[0])
	start := abi.Address(mr.memory)
	if err := checkIOVA(start, iova, mr.length); err != nil {
		return err
	}
	if err := mr.res.dev.require(FeatureIOVA); err != nil && iova != start {
		return err
	}
	return mr.create(driver.MRConfig{Start: start, IOVA: iova}, func(request abi.RegMR, data kernel.DriverData) (abi.RegMRResp, error) {
		response, err := register(request, data)
		return response, mr.explainRefusal(err)
	})
}

func (mr *MR) explainRefusal(err error) error {
	switch {
	case mr.access&OnDemand != 0:
		return err
	case errors.Is(err, syscall.EFAULT) && !reachable(mr.memory):
		return fmt.Errorf("%w: the CPU cannot read this memory; if it is a GPU's, use RegisterDMABuf, "+
			"or load the vendor's peer-memory module, such as nvidia-peermem", err)
	case errors.Is(err, syscall.EFAULT) && mr.access&(LocalWrite|WindowBind) != 0:
		return fmt.Errorf("%w: access %v needs memory that is mapped writable, and not from a shared file on disk", err, mr.access)
	case errors.Is(err, syscall.EFAULT):
		return fmt.Errorf("%w: the kernel cannot pin this memory; map a file with MAP_PRIVATE, and not past its end", err)
	case err != nil:
		return &driver.PinError{Bytes: len(mr.memory), Err: err}
	}
	return nil
}

// create gives the provider its turn.
func (mr *MR) create(config driver.MRConfig, register registrar) (err error) {
	pd := mr.pd
	config.PD, config.Length, mr.start = pd.provider, mr.length, config.Start
	if err := mr.checkRevoked(config); err != nil {
		return err
	}
	command := mr.res.creating(func(data kernel.DriverData) (driver.Reply, error) {
		response, err := register(abi.RegMR{
			Start: config.Start, Length: mr.length, HCAVA: config.IOVA, PDHandle: uint32(pd.res.handle), AccessFlags: uint32(mr.access),
		}, data)
		mr.rkey = RKey(response.Rkey)
		return driver.Reply{Handle: kernel.Handle(response.MRHandle), LKey: response.Lkey}, err
	})
	mr.region, err = mr.res.dev.provider.NewMR(config, func(data kernel.DriverData) (driver.Reply, error) {
		reply, err := command(data)
		// A region may have been revoked meanwhile.
		return reply, firstError(err, mr.checkRevoked(config))
	})
	if err == nil {
		mr.open(config.IOVA)
	}
	return err
}

// open lets requests use a region that has its keys.
func (mr *MR) open(iova uint64) {
	mr.addr, mr.tag, mr.res.name = iova, mr.pd.uses.newTag(), fmt.Sprintf("region %#x", mr.region.LKey)
	allowed := mr.pd.permit()
	if mr.access&LocalWrite != 0 {
		allowed |= permitWrite
	}
	if mr.access&OnDemand == 0 {
		allowed |= permitPinned
		if reachable(mr.memory) {
			allowed |= permitCPU
		}
	}
	mr.permit.Store(uint64(allowed))
}

// reachable reports whether the CPU can read memory, by trying its first byte. It
// cannot read a GPU's.
//
//go:norace
func reachable(memory []byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }()
	return len(memory) != 0 && firstByte(memory) >= 0
}

//go:noinline
//go:norace
func firstByte(memory []byte) int { return int(memory[0]) }
