package engine

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// Access is a set of rights to memory.
type Access uint8

// The rights that a key or a QP can grant.
const (
	LocalRead Access = 1 << iota
	LocalWrite
	RemoteRead
	RemoteWrite
	RemoteAtomic
)

// With returns a with right granted or withheld.
func (a Access) With(right Access, granted bool) Access {
	if granted {
		return a | right
	}
	return a &^ right
}

// KeyMode says how a key translates addresses.
type KeyMode uint8

// The modes, numbered as MLX5_MKC_ACCESS_MODE_*.
const (
	Physical KeyMode = 0 // addresses are bus addresses
	Paged    KeyMode = 1 // through a list of pages (MTT)
	Indirect KeyMode = 2 // through ranges of other keys (KLM), as memory windows do
	Tiled    KeyMode = 3 // through ranges of one size (KSM), as an implicit region does
)

// AnyQP in [MKey.QP] lets every QP of the protection domain use the key.
const AnyQP = 0xffffff

const (
	variantBits    = 8
	pageEntrySize  = 8
	pageEntryFlags = 0xff // the low bits of a page entry hold permissions
	pageReadable   = 1 << 0
	pageWritable   = 1 << 1
)

// MaxIndirection is how many keys can stand above the one that has the pages.
const MaxIndirection = 4

// MKey is a memory key: a region or a window.
type MKey struct {
	Mode          KeyMode
	Free          bool  // unusable until a UMR work request enables it
	Variant       uint8 // the low byte of the key
	PD, QP        uint32
	Access        Access
	Start, Length uint64
	Unbounded     bool // covers all addresses, whatever Start and Length are

	Modifiable       bool // by UMR work requests
	RemoteInvalidate bool // by a peer's send-with-invalidate

	PageShift int
	// Translation holds the page or range entries as the hardware reads them.
	// UMR work requests may grow it to Capacity bytes.
	Translation []byte
	Capacity    uint64
}

// PageList encodes bus addresses as the Translation of a Paged key, all of them present.
func PageList(pages ...uint64) []byte {
	var list []byte
	for _, page := range pages {
		list = binary.BigEndian.AppendUint64(list, page|pageReadable|pageWritable)
	}
	return list
}

// CreateMKey returns the new key as work requests name it.
func (d *Device) CreateMKey(m MKey) (uint32, error) {
	if m.Mode > Tiled {
		return 0, fmt.Errorf("%w: access mode %d", ErrParameter, m.Mode)
	}
	if m.Mode == Indirect && m.Capacity > segmentSize<<LogMaxRanges {
		return 0, fmt.Errorf("%w: an indirect key of %d ranges", ErrParameter, m.Capacity/segmentSize)
	}
	d.lock()
	defer d.unlock()
	m.Translation = slices.Clone(m.Translation)
	index, err := d.keys.add(&m)
	return index<<variantBits | uint32(m.Variant), err
}

// QueryMKey describes a key, whatever its variant has become.
func (d *Device) QueryMKey(key uint32) (MKey, error) {
	d.lock()
	defer d.unlock()
	m, err := d.keys.get(key >> variantBits)
	if err != nil {
		return MKey{}, err
	}
	described := *m
	described.Translation = slices.Clone(m.Translation)
	return described, nil
}

// DestroyMKey destroys a key, whatever its variant has become.
func (d *Device) DestroyMKey(key uint32) error {
	d.lock()
	defer d.unlock()
	return d.keys.remove(key >> variantBits)
}

// Bits of a UMR's mask: MLX5_MKEY_MASK_* in include/linux/mlx5/device.h.
const (
	maskLength           = 1 << 0
	maskPageSize         = 1 << 1
	maskStart            = 1 << 6
	maskPD               = 1 << 7
	maskRemoteInvalidate = 1 << 8
	maskVariant          = 1 << 13
	maskQP               = 1 << 14
	maskLocalRead        = 1 << 17
	maskLocalWrite       = 1 << 18
	maskRemoteRead       = 1 << 19
	maskRemoteWrite      = 1 << 20
	maskAtomic           = 1 << 21
	maskSmallFence       = 1 << 23
	maskRelaxedWrite     = 1 << 25
	maskFree             = 1 << 29
	maskRelaxedRead      = 1 << 47
)

// keyFields lists what a UMR can set. Ordering hints change nothing in a model
// that does everything in order.
var keyFields = []struct {
	mask  uint64
	field ifc.Field
	set   func(m *MKey, v uint64)
}{
	{maskLength, ifc.MKeyLength, func(m *MKey, v uint64) { m.Length = v }},
	{maskPageSize, ifc.MKeyLogPageSize, func(m *MKey, v uint64) { m.PageShift = int(v) }},
	{maskStart, ifc.MKeyStart, func(m *MKey, v uint64) { m.Start = v }},
	{maskPD, ifc.MKeyPD, func(m *MKey, v uint64) { m.PD = uint32(v) }},
	{maskRemoteInvalidate, ifc.MKeyRemoteInvalidate, func(m *MKey, v uint64) { m.RemoteInvalidate = v != 0 }},
	{maskVariant, ifc.MKeyVariant, func(m *MKey, v uint64) { m.Variant = uint8(v) }},
	{maskQP, ifc.MKeyQP, func(m *MKey, v uint64) { m.QP = uint32(v) }},
	{maskLocalRead, ifc.MKeyLocalRead, grant(LocalRead)},
	{maskLocalWrite, ifc.MKeyLocalWrite, grant(LocalWrite)},
	{maskRemoteRead, ifc.MKeyRemoteRead, grant(RemoteRead)},
	{maskRemoteWrite, ifc.MKeyRemoteWrite, grant(RemoteWrite)},
	{maskAtomic, ifc.MKeyAtomic, grant(RemoteAtomic)},
	{maskSmallFence, ifc.MKeySmallFence, func(*MKey, uint64) {}},
	{maskRelaxedWrite, ifc.MKeyRelaxedWrite, func(*MKey, uint64) {}},
	{maskFree, ifc.MKeyFree, func(m *MKey, v uint64) { m.Free = v != 0 }},
	{maskRelaxedRead, ifc.MKeyRelaxedRead, func(*MKey, uint64) {}},
}

func grant(right Access) func(*MKey, uint64) {
	return func(m *MKey, v uint64) { m.Access = m.Access.With(right, v != 0) }
}

// update sets the masked fields from a key context. It returns the bits of the
// mask that it does not know.
func (m *MKey) update(context []byte, mask uint64) uint64 {
	// libmlx5 leaves this bit stale when it binds a window, which its list bounds anyway.
	if mask&maskLength != 0 && m.Mode != Indirect {
		m.Unbounded = ifc.MKeyUnbounded.Bool(context)
	}
	for _, f := range keyFields {
		if mask&f.mask != 0 {
			f.set(m, f.field.Get(context))
			mask &^= f.mask
		}
	}
	return mask
}

// DecodeMKey reads a key context, as CREATE_MKEY carries it.
func DecodeMKey(context []byte) MKey {
	m := MKey{
		Mode:       KeyMode(ifc.MKeyModeHigh.Get(context)<<ifc.MKeyMode.Width | ifc.MKeyMode.Get(context)),
		Modifiable: ifc.MKeyUMR.Bool(context),
		Capacity:   ifc.MKeyOctowords.Get(context) * segmentSize,
	}
	m.update(context, ^uint64(0))
	return m
}
