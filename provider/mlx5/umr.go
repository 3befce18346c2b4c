package mlx5

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
)

// Binding or invalidating a window is a UMR entry, which rewrites a key. After the
// control segment come its own control, a block for the key's context, and for a
// bind a block that lists the memory behind the key.
const (
	umrControlAt = 1
	keyContextAt = segmentsPerBlock
	keyListAt    = 2 * segmentsPerBlock
	bindSegments = 3 * segmentsPerBlock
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

func (q *qp) PostBind(bind driver.Bind) error {
	r := &q.send
	segments := r.encodeUMR(&bind)
	r.ring(r.finish(driver.OpBind, bind.Flags, segments, bind.OldKey), segments, true)
	return nil
}

// encodeUMR writes a bind, or for a length of zero an invalidation, and returns
// the entry's number of segments.
func (r *sendRing) encodeUMR(bind *driver.Bind) uint32 {
	segments := uint32(keyListAt)
	if bind.Len != 0 {
		segments = bindSegments
	}
	for n := uint32(umrControlAt); n < segments; n++ {
		*r.at(n) = segment{}
	}
	flags, fields, qpn := uint8(umrOffset|umrInline), uint64(fieldFree|fieldVariant), uint32(keyAnyQP)
	if bind.Type2 {
		fields |= fieldQPN
	}
	if bind.Len == 0 {
		if bind.Type2 {
			flags |= umrCheckQPN
		}
		r.at(umrControlAt).setUMRControl(flags, 0, fields)
		r.at(keyContextAt).setKeyContext(keyFree, 0, qpn, uint8(bind.NewKey))
		return segments
	}
	if bind.Type2 {
		flags, qpn = flags|umrCheckFree, r.qpn
	}
	r.at(umrControlAt).setUMRControl(flags, bindSegments-keyListAt, fields|fieldLength|fieldAddress|fieldAccess)
	r.at(keyContextAt).setKeyContext(0, keyAccess(bind.Access), qpn, uint8(bind.NewKey))
	r.at(keyContextAt+1).set(bind.Addr, bind.Len)
	r.at(keyListAt).setData(uint32(bind.Len), bind.LKey, bind.Addr)
	return segments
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
