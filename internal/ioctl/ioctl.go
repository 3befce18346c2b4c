// Package ioctl encodes calls of the uverbs ioctl. The authority is
// drivers/infiniband/core/uverbs_ioctl.c.
package ioctl

import (
	"encoding/binary"
	"fmt"
	"math"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Method names one operation on one type of object.
type Method struct{ Object, ID uint16 }

// Driver is the kernel's number for a device's driver, which every call repeats.
type Driver uint32

// Handle is the kernel's name for an object within one open device. The kernel
// reuses the handles of destroyed objects.
type Handle uint32

// Attr is one argument or result of a method.
type Attr struct {
	id      uint16
	in, out []byte
	// value is sent, and created received, in the attribute itself.
	value   uint64
	created *Handle
	omitted bool
}

// In passes b to the kernel.
func In(id uint16, b []byte) Attr { return Attr{id: id, in: b, omitted: len(b) == 0} }

// Out has the kernel fill b.
func Out(id uint16, b []byte) Attr { return Attr{id: id, out: b, omitted: len(b) == 0} }

// Uint32 passes a four-byte integer.
func Uint32(id uint16, v uint32) Attr { return In(id, binary.NativeEndian.AppendUint32(nil, v)) }

// Uint64 passes an eight-byte integer, which is also how constants travel.
func Uint64(id uint16, v uint64) Attr { return In(id, binary.NativeEndian.AppendUint64(nil, v)) }

// Object passes an existing object.
func Object(id uint16, h Handle) Attr { return Attr{id: id, value: uint64(h)} }

// File passes a file descriptor that the kernel knows as an object.
func File(id uint16, fd sys.FD) Attr { return Attr{id: id, value: uint64(fd)} }

// New has the kernel create an object or a file, and store its number in h.
func New(id uint16, h *Handle) Attr { return Attr{id: id, created: h} }

// If returns a, or an attribute that is left out of the call.
func If(present bool, a Attr) Attr {
	a.omitted = a.omitted || !present
	return a
}

const (
	word = 8
	// maxInline is the most input that travels in the attribute itself.
	maxInline = 8
)

func padded(n int) int { return (n + word - 1) &^ (word - 1) }

// Message is an encoded call. The header, attributes, inputs and outputs share
// one heap buffer, so the addresses in it stay valid when a stack moves.
type Message struct {
	buffer []byte
	attrs  []Attr
}

// Encode lays out a call of method.
func Encode(driver Driver, method Method, attrs ...Attr) (*Message, error) {
	m := &Message{}
	payload := 0
	for _, a := range attrs {
		if size := len(a.in) + len(a.out); size > math.MaxUint16 {
			return nil, fmt.Errorf("attribute of %d bytes exceeds the kernel's limit of %d: %w", size, math.MaxUint16, syscall.EINVAL)
		} else if !a.omitted {
			m.attrs = append(m.attrs, a)
			payload += padded(size)
		}
	}
	length := abi.Size[abi.IoctlHdr]() + len(m.attrs)*abi.Size[abi.Attr]()
	m.buffer = make([]byte, length+payload)
	*abi.View[abi.IoctlHdr](m.buffer) = abi.IoctlHdr{
		Length:   uint16(length),
		ObjectID: method.Object,
		MethodID: method.ID,
		NumAttrs: uint16(len(m.attrs)),
		DriverID: uint32(driver),
	}
	m.each(func(a Attr, encoded *abi.Attr, payload []byte) {
		*encoded = abi.Attr{AttrID: a.id, Len: uint16(len(payload)), Flags: abi.UVERBS_ATTR_F_MANDATORY, Data: a.value}
		if a.out != nil || len(a.in) > maxInline {
			copy(payload, a.in)
			encoded.Data = abi.Address(payload)
		} else {
			// Bytes, not a widened integer: the two differ on big-endian machines.
			copy(abi.Bytes(&encoded.Data), a.in)
		}
	})
	return m, nil
}

// each visits the attributes with their encodings and their room in the buffer.
func (m *Message) each(visit func(a Attr, encoded *abi.Attr, payload []byte)) {
	rest := m.buffer[abi.Size[abi.IoctlHdr]():]
	encoded := abi.ViewAll[abi.Attr](rest)
	rest = rest[len(m.attrs)*abi.Size[abi.Attr]():]
	for i, a := range m.attrs {
		size := len(a.in) + len(a.out)
		visit(a, &encoded[i], rest[:size])
		rest = rest[padded(size):]
	}
}

// Bytes returns the argument of the ioctl, which may be issued more than once.
func (m *Message) Bytes() []byte { return m.buffer }

// Decode copies the results of a successful call to where its attributes point.
func (m *Message) Decode() {
	m.each(func(a Attr, encoded *abi.Attr, payload []byte) {
		copy(a.out, payload)
		if a.created != nil {
			*a.created = Handle(encoded.Data)
		}
	})
}
