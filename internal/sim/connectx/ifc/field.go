// Package ifc names the fields of the ConnectX's big-endian structures.
//
// Offsets and widths are in bits, counted from the most significant bit of the
// first byte, as in Linux's include/linux/mlx5/mlx5_ifc.h, whose names they keep.
package ifc

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

// Field is a run of bits in a structure. Get and Set serve fields that lie
// within eight bytes; Bytes serves wider ones.
type Field struct {
	Offset, Width int
}

// Bits returns the field at a bit offset.
func Bits(offset, width int) Field { return Field{offset, width} }

// Octets returns the field at a byte offset, for structures that the kernel
// declares in plain C.
func Octets(offset, length int) Field { return Field{8 * offset, 8 * length} }

// Tail returns the field that runs from a bit offset to the end.
func Tail(offset int) Field { return Field{Offset: offset} }

// Start is the offset of the field's first byte.
func (f Field) Start() int { return f.Offset / 8 }

// End is the offset of the first byte after the field.
func (f Field) End() int { return (f.Offset + f.Width + 7) / 8 }

// Bytes returns the part of b that holds the field.
func (f Field) Bytes(b []byte) []byte {
	if f.Width == 0 {
		return b[f.Start():]
	}
	return b[f.Start():f.End()]
}

func (f Field) load(b []byte) (word, mask uint64, shift int) {
	for _, octet := range f.Bytes(b) {
		word = word<<8 | uint64(octet)
	}
	return word, 1<<f.Width - 1, 8*f.End() - f.Offset - f.Width
}

// Get reads the field.
func (f Field) Get(b []byte) uint64 {
	word, mask, shift := f.load(b)
	return word >> shift & mask
}

// Uint32 reads a field of at most 32 bits.
func (f Field) Uint32(b []byte) uint32 { return uint32(f.Get(b)) }

// Int reads a field of at most 31 bits.
func (f Field) Int(b []byte) int { return int(f.Get(b)) }

// Bool reports whether the field is not zero.
func (f Field) Bool(b []byte) bool { return f.Get(b) != 0 }

// Set writes the low bits of v to the field.
func (f Field) Set(b []byte, v uint64) {
	word, mask, shift := f.load(b)
	word = word&^(mask<<shift) | v&mask<<shift
	for i := f.End() - 1; i >= f.Start(); i-- {
		b[i] = byte(word)
		word >>= 8
	}
}

// SetBool writes one or zero to the field.
func (f Field) SetBool(b []byte, v bool) {
	if v {
		f.Set(b, 1)
	} else {
		f.Set(b, 0)
	}
}

// Layout is a structure whose fields the recorder reports by name.
type Layout struct {
	Size    int // in bytes
	members []member
}

type member struct {
	Field
	name  string
	class record.Class
	inner *Layout
}

func (l *Layout) add(m member) Field {
	l.members = append(l.members, m)
	return m.Field
}

func (l *Layout) plain(name string, offset, width int) Field {
	return l.add(member{Field: Bits(offset, width), name: name})
}

func (l *Layout) address(name string, offset, width int) Field {
	return l.add(member{Field: Bits(offset, width), name: name, class: record.Address})
}

func (l *Layout) object(name string, offset, width int) Field {
	return l.add(member{Field: Bits(offset, width), name: name, class: record.Object})
}

func (l *Layout) nested(name string, offset int, inner *Layout) Field {
	return l.add(member{Field: Bits(offset, 8*inner.Size), name: name, inner: inner})
}

// Describe lists the fields of b that are not zero. Bits that the layout does
// not name are listed too, by the offset of their 32-bit word, so that no
// difference between two structures goes unseen.
func (l *Layout) Describe(b []byte) []record.Field {
	return l.describe(nil, "", slices.Clone(b[:l.Size]))
}

// describe clears each field of b as it reports it.
func (l *Layout) describe(fields []record.Field, prefix string, b []byte) []record.Field {
	for _, m := range l.members {
		if m.inner != nil {
			fields = m.inner.describe(fields, prefix+m.name+".", m.Bytes(b))
		} else if v := m.Get(b); v != 0 {
			fields = append(fields, record.Field{Name: prefix + m.name, Value: v, Class: m.class})
			m.Set(b, 0)
		}
	}
	for i := 0; i < len(b); i += 4 {
		if v := binary.BigEndian.Uint32(b[i:]); v != 0 {
			fields = append(fields, record.Field{Name: fmt.Sprintf("%sunnamed_at_%x", prefix, 8*i), Value: uint64(v)})
		}
	}
	clear(b)
	return fields
}

// Name returns the name and class that the layout gives f, with its value in b.
func (l *Layout) Name(f Field, b []byte) record.Field {
	m := l.members[slices.IndexFunc(l.members, func(m member) bool { return m.Field == f })]
	return record.Field{Name: m.name, Value: f.Get(b), Class: m.class}
}
