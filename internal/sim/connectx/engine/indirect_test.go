package engine

import (
	"slices"
	"testing"
)

// fill returns a UMR that gives a key a list, a length and the right to be written, and enables it.
func (e *end) fill(key uint32, length uint64, list ...[]byte) []byte {
	entries := slices.Concat(list...)
	entries = append(entries, make([]byte, -len(entries)&63)...)
	control := []byte{0x80, 5: byte(len(entries) / 16), 12: 0x20, 0x14, 0, 0x01, 47: 0}
	context := append(be.AppendUint64([]byte{2: 0x28, 23: 0}, length), make([]byte, 32)...)
	w := e.build(opUMR, control, context, entries)
	be.PutUint32(w[12:], key)
	return w
}

func (r *rig) blankKey(mode KeyMode) uint32 {
	return r.number(r.CreateMKey(MKey{Mode: mode, Free: true, Modifiable: true, PD: testPD, QP: AnyQP, Capacity: 64}))
}

// An adapter takes any list, and finds out when the key is used.
func TestIndirectKeysInUse(t *testing.T) {
	region := func(e *end, pd uint32, access Access) []byte {
		return dataSegment(8, e.number(e.CreateMKey(MKey{PD: pd, QP: AnyQP, Access: access, Start: e.buf, Length: 8})), e.buf)
	}
	pattern := func(e *end, period, count, entries, each byte) []byte {
		return slices.Concat([]byte{3: period, 6: 0x04, 11: count, 15: entries}, dataSegment(16<<16|uint32(each), e.key, e.buf))
	}
	for name, test := range map[string]struct {
		list     func(e *end, self uint32) []byte
		syndrome byte
	}{
		"a sound list":           {func(e *end, _ uint32) []byte { return region(e, testPD, LocalWrite) }, 0},
		"a region of another PD": {func(e *end, _ uint32) []byte { return region(e, testPD+1, LocalWrite) }, 0x13},
		"a read-only region":     {func(e *end, _ uint32) []byte { return region(e, testPD, LocalRead) }, 0x13},
		"past a region's end":    {func(e *end, _ uint32) []byte { return dataSegment(8, e.key, e.buf+bufferSize-7) }, 0x13},
		"a short list":           {func(e *end, _ uint32) []byte { return e.data(7) }, 0x13},
		"the key itself":         {func(_ *end, self uint32) []byte { return dataSegment(8, self, 0) }, 0x13},
		"a sound pattern":        {func(e *end, _ uint32) []byte { return pattern(e, 4, 2, 1, 4) }, 0},
		"too few repeats":        {func(e *end, _ uint32) []byte { return pattern(e, 4, 1, 1, 4) }, 0x13},
		"a wrong period":         {func(e *end, _ uint32) []byte { return pattern(e, 8, 2, 1, 4) }, 0x13},
		"an empty pattern":       {func(e *end, _ uint32) []byte { return pattern(e, 0, 2, 1, 0) }, 0x13},
		"too many entries":       {func(e *end, _ uint32) []byte { return pattern(e, 4, 2, 4, 4) }, 0x13},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			key := r.blankKey(Indirect)
			r.b.post(r.b.fill(key, 8, test.list(r.b, key)))
			r.b.expect(0)
			r.a.post(r.a.build(opWrite, be.AppendUint64(make([]byte, 8), uint64(key)<<32), r.a.data(8)))
			r.a.expect(test.syndrome)
		})
	}
}

func TestKeysThatCannotBeFilled(t *testing.T) {
	r := newRig(t)
	r.a.post(r.a.fill(r.blankKey(Indirect), 40, slices.Repeat(r.a.data(8), 5)))
	r.a.expect(0x06)
	r.b.post(r.b.fill(r.blankKey(Paged), 8, PageList(0)))
	r.b.expect(0x06)
	r.refused("a huge key", errorOf(r.CreateMKey(MKey{Mode: Indirect, Capacity: 16<<16 + 64})), ErrParameter)
}
