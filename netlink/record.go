package netlink

import (
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/mdlayher/netlink"
)

// Optional is a field that the kernel does not always report.
type Optional[T any] struct {
	// Value is zero unless Valid.
	Value T
	Valid bool
}

func some[T any](value T) Optional[T] { return Optional[T]{value, true} }

// A record is the attributes of a message, or those nested in one of them.
// Reading never fails: the first fault is kept for parse to report.
type record struct {
	attrs []netlink.Attribute
	fault *error
}

// parse decodes a message.
func parse[T any](data []byte, decode func(record) T) (T, error) {
	var fault error
	value := decode(record{fault: &fault}.open(data))
	if fault != nil {
		var none T
		return none, fmt.Errorf("malformed message from the kernel: %w", fault)
	}
	return value, nil
}

func (r record) fail(format string, args ...any) {
	if *r.fault == nil {
		*r.fault = fmt.Errorf(format, args...)
	}
}

func (r record) open(data []byte) record {
	attrs, err := netlink.UnmarshalAttributes(data)
	if err != nil {
		r.fail("%w", err)
	}
	for i := range attrs {
		// The kernel marks only some of its nests.
		attrs[i].Type &^= netlink.Nested
	}
	return record{attrs, r.fault}
}

// find returns the last attribute of a type, since drivers override by repeating.
func (r record) find(attr uint16) (data []byte, ok bool) {
	for i := len(r.attrs) - 1; i >= 0; i-- {
		if r.attrs[i].Type == attr {
			return r.attrs[i].Data, true
		}
	}
	return nil, false
}

// require names the attributes that every kernel sends.
func (r record) require(attrs ...uint16) {
	for _, attr := range attrs {
		if _, ok := r.find(attr); !ok {
			r.fail("attribute %d is missing", attr)
		}
	}
}

func (r record) text(attr uint16) string {
	data, _ := r.find(attr)
	return cString(data)
}

func cString(data []byte) string {
	text, _, _ := strings.Cut(string(data), "\x00")
	return text
}

func (r record) number(attr uint16, size int) (value uint64, ok bool) {
	data, ok := r.find(attr)
	switch {
	case !ok:
		return 0, false
	case len(data) != size:
		r.fail("attribute %d has %d bytes, not %d", attr, len(data), size)
		return 0, false
	case size == 1:
		return uint64(data[0]), true
	case size == 4:
		return uint64(binary.NativeEndian.Uint32(data)), true
	}
	return binary.NativeEndian.Uint64(data), true
}

func u8[T ~uint8 | ~int](r record, attr uint16) Optional[T] {
	value, ok := r.number(attr, 1)
	return Optional[T]{T(value), ok}
}

func u32[T ~uint32 | ~int](r record, attr uint16) Optional[T] {
	value, ok := r.number(attr, 4)
	return Optional[T]{T(value), ok}
}

func u64[T ~uint64 | ~int](r record, attr uint16) Optional[T] {
	value, ok := r.number(attr, 8)
	return Optional[T]{T(value), ok}
}

func (r record) flag(attr uint16) Optional[bool] {
	value, ok := r.number(attr, 1)
	return Optional[bool]{value != 0, ok}
}

// entries decodes the rows of a table, which may be absent.
func entries[T any](r record, table, entry uint16, decode func(record) T) (values []T) {
	data, _ := r.find(table)
	for _, attr := range r.open(data).attrs {
		if attr.Type == entry {
			values = append(values, decode(r.open(attr.Data)))
		}
	}
	return values
}
