//go:build !linux

package netlink

import (
	"errors"
	"os"
)

func within(*os.File, func() error) error { return errors.ErrUnsupported }
