//go:build !linux

package sys

import (
	"errors"
	"syscall"
)

// QuickCommand needs Linux.
func QuickCommand(FD, []byte) error { return errors.ErrUnsupported }

// ReadRecords needs Linux.
func ReadRecords[Record any](syscall.Conn, func(*Record)) error { return errors.ErrUnsupported }
