package engine

import "github.com/goverbs/goverbs/internal/sim/connectx/ifc"

// A UMR work request changes a memory key. After the control segment come
// struct mlx5_wqe_umr_ctrl_seg, a key context and the new translation entries.
var (
	umrInline        = ifc.Bits(0x80, 1)
	umrFailIfFree    = ifc.Bits(0x81, 1)
	umrFailIfInUse   = ifc.Bits(0x82, 1)
	umrHasOffset     = ifc.Bits(0x83, 1)
	umrCheckQP       = ifc.Bits(0x84, 1)
	umrOctowords     = ifc.Octets(20, 2)
	umrOffsetLow     = ifc.Octets(22, 2)
	umrMask          = ifc.Octets(24, 8)
	umrOffsetHigh    = ifc.Octets(32, 4)
	umrKeyContext    = ifc.Octets(64, 64)
	umrTranslationAt = umrKeyContext.End()
)

// modifyKey executes a UMR work request. It ignores the key's variant, as
// drivers expect: libmlx5 rebinds an invalidated window under its old key.
func (q *qp) modifyKey(w wqe) syndrome {
	if len(w) < umrTranslationAt {
		return localOperation
	}
	key := ctrlImmediate.Uint32(w)
	m := q.dev.keys.objects[key>>variantBits]
	switch {
	case m == nil, !m.Modifiable,
		q.Transport != KeyUpdates && m.PD != q.attr.PD,
		umrFailIfFree.Bool(w) && m.Free,
		umrFailIfInUse.Bool(w) && !m.Free,
		umrCheckQP.Bool(w) && m.QP != AnyQP && m.QP != q.number:
		return bindError
	}

	changed := &q.dev.fabric.scratch.key
	*changed = *m
	if changed.update(umrKeyContext.Bytes(w), umrMask.Get(w)) != 0 {
		return localOperation
	}
	if !q.Kernel && changed.PD != m.PD {
		return bindError
	}
	if s := q.loadTranslation(changed, w); s != success {
		return s
	}
	*m = *changed
	q.recordKeyChange(key, w)
	return success
}

func (q *qp) loadTranslation(m *MKey, w wqe) syndrome {
	size := umrOctowords.Get(w) * segmentSize
	if size == 0 {
		return success
	}
	// Every driver counts whole blocks, so nothing says that an adapter takes less.
	if size%blockSize != 0 {
		return localOperation
	}
	var offset uint64
	if umrHasOffset.Bool(w) {
		offset = (umrOffsetHigh.Get(w)<<umrOffsetLow.Width | umrOffsetLow.Get(w)) * segmentSize
	}
	// Drivers pad the entries to whole blocks.
	if offset+size > uint64(blocksFor(int(m.Capacity)))*blockSize {
		return bindError
	}
	// A list of bus addresses would open all memory.
	if m.Mode != Indirect && !q.Kernel {
		return bindError
	}

	source, rest := &q.dev.fabric.scratch.local, w[umrTranslationAt:]
	available := uint64(len(rest))
	if umrInline.Bool(w) {
		*source = append((*source)[:0], rest)
	} else {
		var s syndrome
		available, s = q.gather(source, rest, LocalRead)
		if s != success {
			return s
		}
	}
	if available < size {
		return localLength
	}
	if missing := int(offset+size) - len(m.Translation); missing > 0 {
		m.Translation = append(m.Translation, make([]byte, missing)...)
	}
	spans{m.Translation[offset:][:size]}.copyFrom(0, *source...)
	return success
}
