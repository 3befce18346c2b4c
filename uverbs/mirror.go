package uverbs

import (
	"unsafe"

	"github.com/goverbs/goverbs/internal/driver"
)

// Providers work on the caller's requests and completions in place, through
// types of the same layout; a test compares the layouts field by field.

func providerSends(wrs []SendWR) []driver.SendWR { return lend[driver.SendWR](wrs) }
func providerRecvs(wrs []RecvWR) []driver.RecvWR { return lend[driver.RecvWR](wrs) }

func providerCompletions(wcs []Completion) []driver.Completion { return lend[driver.Completion](wcs) }

// lend returns s as a slice of To that the compiler does not connect with s.
// Otherwise everything passed to a provider would move to the heap, since the
// compiler cannot see through an interface.
//
// This is sound because nothing keeps a pointer to or from a request or a
// completion, which tests check with the compiler's own escape analysis. Nothing can
// move the stack while the address is an integer, and the result is a real pointer
// again, which the runtime adjusts.
//
//go:nocheckptr
func lend[To, From any](s []From) []To {
	header := struct {
		address  uintptr
		len, cap int
	}{uintptr(unsafe.Pointer(unsafe.SliceData(s))), len(s), len(s)}
	return *(*[]To)(unsafe.Pointer(&header))
}
