package ioctl

import (
	"bytes"
	"encoding/binary"
	"errors"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
)

// The offsets here are those of include/uapi/rdma/rdma_user_ioctl_cmds.h.
func TestEncode(t *testing.T) {
	var (
		native  = binary.NativeEndian
		long    = []byte("nine bytes or more")
		result  = make([]byte, 4)
		created Handle
	)
	m, err := Encode(14, Method{Object: 3, ID: 1},
		Uint32(7, 0x01020304), If(false, Uint32(8, 1)), In(9, nil), In(10, long), Out(11, result), New(12, &created))
	if err != nil {
		t.Fatal(err)
	}
	attr := func(i int) []byte { return m.buffer[24+16*i:][:16] }
	pointee := func(i int) []byte {
		return m.buffer[native.Uint64(attr(i)[8:])-abi.Address(m.buffer):][:native.Uint16(attr(i)[2:])]
	}

	header := [...]uint32{
		uint32(native.Uint16(m.buffer)), uint32(native.Uint16(m.buffer[2:])), uint32(native.Uint16(m.buffer[4:])),
		uint32(native.Uint16(m.buffer[6:])), native.Uint32(m.buffer[16:]),
	}
	if want := [...]uint32{24 + 4*16, 3, 1, 4, 14}; header != want {
		t.Errorf("length, object, method, attributes and driver = %v, want %v", header, want)
	}
	if got := native.Uint32(attr(0)[8:]); got != 0x01020304 {
		t.Errorf("a short input reads %#x from the attribute's first data bytes", got)
	}
	if !bytes.Equal(pointee(1), long) {
		t.Errorf("a long input points at %q", pointee(1))
	}

	copy(pointee(2), "done")
	native.PutUint64(attr(3)[8:], 42)
	m.Decode()
	if string(result) != "done" || created != 42 {
		t.Errorf("decoded %q and handle %d", result, created)
	}
}

func TestEncodeRefusesOversizedAttribute(t *testing.T) {
	if _, err := Encode(1, Method{}, Out(0, make([]byte, 1<<16))); !errors.Is(err, syscall.EINVAL) {
		t.Fatalf("got %v, want EINVAL", err)
	}
}
