//go:build !linux

package doctor

import "errors"

func lockedLimit() (bytes uint64, unlimited bool, err error) { return 0, false, errors.ErrUnsupported }

func splitNumber(uint64) deviceNumber { return deviceNumber{} }
