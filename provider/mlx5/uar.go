package mlx5

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/lock"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/mmio"
)

// The layout of a UAR, the adapter's page of registers. A larger system page
// holds several, with consecutive indexes.
const (
	uarSize         = 4096
	armOffset       = 0x20
	registersOffset = 0x800
	registersPerUAR = 2
	wordSize        = 8
)

// UARs are scarce, so a device takes one that is not cached, for CQs and plain
// doorbells, and only enough write-combining ones for this many BlueFlame
// registers. The first QPs have a register to themselves; later ones share.
const (
	ownRegisters    = 8
	sharedRegisters = 8
)

// doorbell is a register through which QPs announce sends.
type doorbell struct {
	// mu makes QPs take turns on a shared register.
	mu lock.Mutex
	// own says that this is a BlueFlame register of one QP, and shared of several.
	own, shared bool
	// halves are written alternately. A plain doorbell has only the first.
	halves [2]mmio.Register
	turn   uint8
	// burstBlocks is how many blocks fit a half, or zero for a plain doorbell.
	burstBlocks uint32
	uar         uint32
	users       int
	// The padding keeps registers that different CPUs use on different cache lines.
	_ [64]byte
}

func (b *doorbell) nextHalf() *mmio.Register {
	turn := b.turn
	b.turn ^= 1
	return &b.halves[turn&1]
}

// uars hands out a device's registers. It keeps them until the device is closed.
type uars struct {
	kernel       *kernel.Context
	perPage      int
	registerSize int

	mu        sync.Mutex
	pages     [][]byte
	plain     *doorbell
	arm       mmio.Register
	blueFlame []*doorbell
}

func (u *uars) init(context *kernel.Context, limits *abi.Mlx5AllocUcontextResp, conservative bool) {
	u.kernel, u.perPage = context, max(int(limits.NumUarsPerPage), 1)
	// The kernel reports no size if write combining does not work.
	if !conservative && limits.BfRegSize >= 2*blockSize && limits.BfRegSize <= (uarSize-registersOffset)/registersPerUAR {
		u.registerSize = int(limits.BfRegSize)
	}
}

func uarMethod(id uint16) ioctl.Method { return ioctl.Method{Object: abi.MLX5_IB_OBJECT_UAR, ID: id} }

// allocate maps a system page of UARs, and returns the index of the first.
func (u *uars) allocate(kind uint64) (*mmio.Mapping, uint32, error) {
	var (
		handle        kernel.Handle
		offset        uint64
		length, index uint32
	)
	if err := u.kernel.Call(uarMethod(abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC),
		ioctl.New(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, &handle),
		ioctl.Uint64(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, kind),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, abi.Bytes(&offset)),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, abi.Bytes(&length)),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, abi.Bytes(&index))); err != nil {
		return nil, 0, err
	}
	page, err := u.kernel.Map(offset, int(length), sys.Write)
	if err != nil {
		// If this fails too, closing the device frees the UAR.
		_ = u.kernel.Destroy(uarMethod(abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY), ioctl.Object(abi.MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE, handle))
		return nil, 0, err
	}
	u.pages = append(u.pages, page)
	return mmio.Plain(page), index, nil
}

// forCQ returns the register that arms CQs, and its UAR. Every QP has a CQ, so
// this is also what provides the plain doorbell.
func (u *uars) forCQ() (mmio.Register, uint32, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.plain == nil {
		mapping, index, err := u.allocate(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC)
		if err != nil {
			return mmio.Register{}, 0, fmt.Errorf("allocate a page of doorbells, which other processes may have used up: %w", err)
		}
		u.arm = mapping.Register(armOffset, wordSize)
		u.plain = &doorbell{uar: index, halves: [2]mmio.Register{mapping.Register(registersOffset, wordSize)}}
	}
	return u.arm, u.plain.uar, nil
}

// forQP returns an unused register, or a new one, or the least used of the shared
// ones, or the plain doorbell.
func (u *uars) forQP() *doorbell {
	u.mu.Lock()
	defer u.mu.Unlock()
	unused := func(b *doorbell) bool { return b.users == 0 }
	if u.registerSize != 0 && len(u.blueFlame) < ownRegisters+sharedRegisters && !slices.ContainsFunc(u.blueFlame, unused) {
		if mapping, index, err := u.allocate(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF); err == nil {
			u.addRegisters(mapping, index)
		}
	}
	chosen := u.plain
	if i := slices.IndexFunc(u.blueFlame, unused); i >= 0 {
		chosen = u.blueFlame[i]
	} else if len(u.blueFlame) > ownRegisters {
		chosen = slices.MinFunc(u.blueFlame[ownRegisters:], func(a, b *doorbell) int { return cmp.Compare(a.users, b.users) })
	}
	chosen.users++
	return chosen
}

func (u *uars) addRegisters(mapping *mmio.Mapping, firstUAR uint32) {
	half := u.registerSize / 2
	for i := range u.perPage * registersPerUAR {
		uar := i / registersPerUAR
		offset := uar*uarSize + registersOffset + i%registersPerUAR*u.registerSize
		u.blueFlame = append(u.blueFlame, &doorbell{
			own: len(u.blueFlame) < ownRegisters, shared: len(u.blueFlame) >= ownRegisters,
			uar: firstUAR + uint32(uar), burstBlocks: uint32(half / blockSize),
			halves: [2]mmio.Register{mapping.Register(offset, half), mapping.Register(offset+half, half)},
		})
	}
}

func (u *uars) put(b *doorbell) {
	u.mu.Lock()
	defer u.mu.Unlock()
	b.users--
}

// close unmaps the UARs, which the kernel frees with the device.
func (u *uars) close() {
	for _, page := range u.pages {
		u.kernel.Unmap(page)
	}
}
