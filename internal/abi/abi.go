// Package abi holds the kernel's RDMA structures and constants, generated
// from the Linux UAPI headers. Constants keep their C names.
package abi

import "unsafe"

//go:generate ./generate.sh

// Bytes returns the memory of v, which must hold no pointers.
func Bytes[T any](v *T) []byte {
	// Sound: the slice covers exactly v, and keeps it alive.
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}

// Size returns the size of a T in bytes.
func Size[T any]() int {
	// A variable would be allocated if T is more aligned than a 32-bit stack.
	return int(unsafe.Sizeof(*new(T)))
}

// View returns the start of b as a T, which must hold no pointers. The
// caller sees to it that b is aligned for T. View panics if b is too short.
func View[T any](b []byte) *T {
	_ = b[Size[T]()-1]
	// Sound: the bound is checked above, and any bytes are a valid T.
	return (*T)(unsafe.Pointer(unsafe.SliceData(b)))
}

// ViewAll returns b as a slice of whole Ts, under the conditions of [View].
func ViewAll[T any](b []byte) []T {
	// Sound: the division keeps the result within b.
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/Size[T]())
}

// Address returns b's address as the kernel takes it. It stays valid only
// while b is pinned, lies outside the Go heap, or is part of the buffer that
// a system call was given.
func Address(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// Aligned returns size new bytes of the Go heap whose address is a multiple of
// alignment, a power of two.
func Aligned(size, alignment int) []byte {
	memory := make([]byte, size+alignment-1)
	skip := int(-Address(memory) & uint64(alignment-1))
	return memory[skip:][:size:size]
}
