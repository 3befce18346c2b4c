package driver

import "unsafe"

// Lend returns s as a slice of To, which has the same layout, that the compiler
// does not connect with s. Otherwise everything passed to a provider would move to
// the heap, since the compiler cannot see through an interface.
//
// This is sound because nothing keeps a pointer to or from a request or a
// completion, which tests check with the compiler's own escape analysis. Nothing can
// move the stack while the address is an integer, and the result is a real pointer
// again, which the runtime adjusts.
//
//go:nocheckptr
func Lend[To, From any](s []From) []To {
	header := struct {
		address  uintptr
		len, cap int
	}{uintptr(unsafe.Pointer(unsafe.SliceData(s))), len(s), len(s)}
	return *(*[]To)(unsafe.Pointer(&header))
}

// LendOne is Lend for a single value.
//
//go:nocheckptr
func LendOne[To, From any](p *From) *To {
	address := uintptr(unsafe.Pointer(p))
	return *(**To)(unsafe.Pointer(&address))
}
