//go:build !linux

package plainmlx5

import (
	"errors"
	"os"
)

func pipe() (reader uint64, writer *os.File, err error) { return 0, nil, errors.ErrUnsupported }
