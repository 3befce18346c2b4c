package mlx5

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// Binding or invalidating a window is a UMR entry, which rewrites a key. After the
// control segment come its own control, a block for the key's context, and for a
// bind the blocks that list the memory behind the key.
const (
	umrControlAt = 1
	keyContextAt = segmentsPerBlock
	keyListAt    = 2 * segmentsPerBlock
)

// The flags of a UMR control segment.
const (
	umrCheckQPN  = 1 << 3
	umrOffset    = 1 << 4
	umrCheckFree = 1 << 5
	umrInline    = 1 << 7
)

// The fields of a key's context that a UMR may set.
const (
	fieldLength  = 1 << 0
	fieldAddress = 1 << 6
	fieldVariant = 1 << 13
	fieldQPN     = 1 << 14
	fieldAccess  = 0xf << 18
	fieldFree    = 1 << 29
)

// Values in a key's context.
const (
	keyFree         = 1 << 6
	keyLocalWrite   = 1 << 3
	keyRemoteRead   = 1 << 4
	keyRemoteWrite  = 1 << 5
	keyRemoteAtomic = 1 << 6
	keyAnyQP        = 0xffffff
)

func (s *segment) setUMRControl(flags uint8, listSegments uint16, fields uint64) {
	s.set(join(uint32(flags)<<24, uint32(listSegments)<<16), fields)
}

func (s *segment) setKeyContext(status, access uint8, qpn uint32, variant uint8) {
	s.set(join(uint32(status)<<24|uint32(access)<<8, qpn<<8|uint32(variant)), 0)
}

func (d *device) NewMW(config driver.MWConfig, create driver.Command) error {
	var data kernel.DriverData
	if config.List {
		data.In = abi.Bytes(&abi.Mlx5AllocMW{NumKlms: uint8(d.maxListSegments())})
	}
	_, err := create(data)
	return err
}

func (q *qp) PostBind(bind driver.Bind, slices []driver.Slice) error {
	r, key := &q.send, bind.OldKey
	if bind.List {
		key = bind.NewKey // Only its index counts.
	}
	segments := r.encodeUMR(&bind, slices)
	r.ring(r.finish(driver.OpBind, bind.Flags, segments, key), segments, true)
	return nil
}

// encodeUMR writes a bind, or with no slices an invalidation, and returns
// the entry's number of segments.
func (r *sendRing) encodeUMR(bind *driver.Bind, slices []driver.Slice) uint32 {
	list := blocksFor(uint32(len(slices))) * segmentsPerBlock
	for n := uint32(umrControlAt); n < keyListAt+list; n++ {
		*r.at(n) = segment{}
	}
	var length uint64
	for i := range slices {
		r.at(keyListAt + uint32(i)).setSlice(&slices[i])
		length += slices[i].Len
	}
	flags, fields, qpn := uint8(umrOffset|umrInline), uint64(fieldFree|fieldVariant), uint32(keyAnyQP)
	status, access, start := uint8(0), keyAccess(bind.Access), uint64(0)
	if bind.Type2 {
		fields |= fieldQPN
	}
	switch {
	case len(slices) == 0:
		status, access = keyFree, 0
		if bind.Type2 {
			flags |= umrCheckQPN
		}
	case bind.List:
		// The key's start stays at zero, as it was created.
		flags, fields = umrInline, fields|fieldLength|fieldAccess
		if access&(keyRemoteWrite|keyRemoteAtomic) != 0 {
			access |= keyLocalWrite
		}
	default:
		fields, start = fields|fieldLength|fieldAddress|fieldAccess, slices[0].Addr
		if bind.Type2 {
			flags, qpn = flags|umrCheckFree, r.qpn
		}
	}
	r.at(umrControlAt).setUMRControl(flags, uint16(list), fields)
	r.at(keyContextAt).setKeyContext(status, access, qpn, uint8(bind.NewKey))
	r.at(keyContextAt+1).set(start, length)
	return keyListAt + list
}

func keyAccess(access uint32) (flags uint8) {
	if access&abi.IB_UVERBS_ACCESS_REMOTE_READ != 0 {
		flags |= keyRemoteRead
	}
	if access&abi.IB_UVERBS_ACCESS_REMOTE_WRITE != 0 {
		flags |= keyRemoteWrite
	}
	if access&abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC != 0 {
		flags |= keyRemoteAtomic
	}
	return flags
}
