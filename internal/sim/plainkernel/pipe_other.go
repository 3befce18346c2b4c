//go:build !linux

package plainkernel

import (
	"errors"
	"os"
)

func pipe() (reader uint64, writer *os.File, err error) { return 0, nil, errors.ErrUnsupported }
