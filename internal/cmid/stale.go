package cmid

import (
	"errors"
	"fmt"
	"syscall"
)

// ErrStale is the refusal of a QP whose number the peer still has a connection to.
// After a reboot, the numbers start again.
var ErrStale = fmt.Errorf("stale connection: %w", syscall.ECONNREFUSED)

// SkipStale calls dial, which uses a new QP each time, until that is not refused as
// stale, or too many have been.
func SkipStale[T any](dial func() (T, error)) (T, error) {
	const maxTries = 8
	for tries := 1; ; tries++ {
		conn, err := dial()
		if !errors.Is(err, ErrStale) || tries == maxTries {
			return conn, err
		}
	}
}
