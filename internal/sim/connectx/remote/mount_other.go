//go:build !linux

package remote

import "errors"

func mountDebugfs() error { return errors.ErrUnsupported }
