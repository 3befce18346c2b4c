//go:build !linux

package sys

import "errors"

// Command needs Linux.
func Command(FD, []byte) error { return errors.ErrUnsupported }

// Readable says yes, so that the caller goes on to learn that nothing works.
func Readable(FD) bool { return true }
