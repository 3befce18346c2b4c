// Package invalid describes a caller's mistakes. Its errors match EINVAL.
package invalid

import (
	"fmt"
	"syscall"
)

type mistake string

func (m mistake) Error() string { return string(m) }
func (mistake) Unwrap() error   { return syscall.EINVAL }

// Errorf returns an error with exactly the given words.
func Errorf(format string, args ...any) error { return mistake(fmt.Sprintf(format, args...)) }

// Range refuses a value outside [0, limit].
func Range[T ~int | ~int64](field string, value, limit T) error {
	switch {
	case value < 0:
		return Errorf("%s is negative: %v", field, value)
	case value > limit:
		return fmt.Errorf("%s is %v, above the limit of %v: %w", field, value, limit, syscall.EINVAL)
	}
	return nil
}
