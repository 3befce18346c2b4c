package ioctl

import "github.com/goverbs/goverbs/internal/abi"

// Call is the bytes of a [Message], as read by code that plays the kernel. The
// message is trusted: using an attribute that it lacks panics.
type Call []byte

// Method returns what is called.
func (c Call) Method() Method {
	header := abi.View[abi.IoctlHdr](c)
	return Method{header.ObjectID, header.MethodID}
}

func (c Call) attr(id uint16) *abi.Attr {
	attrs := abi.ViewAll[abi.Attr](c[abi.Size[abi.IoctlHdr]():])
	for i := range abi.View[abi.IoctlHdr](c).NumAttrs {
		if attrs[i].AttrID == id {
			return &attrs[i]
		}
	}
	return nil
}

// Has reports whether the call has an attribute.
func (c Call) Has(id uint16) bool { return c.attr(id) != nil }

// Object returns the object or file that an attribute names.
func (c Call) Object(id uint16) Handle { return Handle(c.attr(id).Data) }

// SetObject answers an attribute that asks for a new object or file.
func (c Call) SetObject(id uint16, h Handle) { c.attr(id).Data = uint64(h) }

// Room returns the bytes at the address in an attribute.
func (c Call) Room(id uint16) []byte {
	a := c.attr(id)
	return c[a.Data-abi.Address(c):][:a.Len]
}

// Input returns the value that an attribute passes.
func Input[T any](c Call, id uint16) (value T) {
	if a := c.attr(id); a.Len <= maxInline {
		copy(abi.Bytes(&value), abi.Bytes(&a.Data))
	} else {
		copy(abi.Bytes(&value), c.Room(id))
	}
	return value
}

// Output answers an attribute that asks for a value.
func Output[T any](c Call, id uint16, value T) { copy(c.Room(id), abi.Bytes(&value)) }
