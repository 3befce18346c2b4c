package uverbs

import (
	"math"
	"time"

	"github.com/goverbs/goverbs/internal/invalid"
)

// Forever is a timeout that never expires.
const Forever time.Duration = math.MaxInt64

// The greatest retry count. For receiver-not-ready retries it means no limit.
const maxRetries = 7

// An acknowledgement timeout is 4.096 µs times two to the power of its code.
const (
	ackTimeoutUnit    = 4096 * time.Nanosecond
	maxAckTimeoutCode = 31
)

func decodeAckTimeout(code uint8) time.Duration {
	if code == 0 {
		return Forever
	}
	return ackTimeoutUnit << min(code, maxAckTimeoutCode)
}

func encodeAckTimeout(timeout time.Duration) (uint8, error) {
	if timeout == Forever {
		return 0, nil
	}
	for code := uint8(1); timeout > 0 && code <= maxAckTimeoutCode; code++ {
		if decodeAckTimeout(code) >= timeout {
			return code, nil
		}
	}
	return 0, invalid.Errorf("AckTimeout is %v, not Forever or above 0 up to %v", timeout, decodeAckTimeout(maxAckTimeoutCode))
}

// The receiver-not-ready timer has 32 steps. Its code counts them from 1, and the
// last wraps around to 0.
const (
	rnrTimerUnit  = 10 * time.Microsecond
	rnrTimerSteps = 32
)

// decodeRNRTimer follows the series 1, 2, 3, 4, 6, 8, 12, 16 and so on.
func decodeRNRTimer(code uint8) time.Duration {
	step := (code-1)%rnrTimerSteps + 1
	if step == 1 {
		return rnrTimerUnit
	}
	return rnrTimerUnit * time.Duration(2+step%2) << (step/2 - 1)
}

func encodeRNRTimer(delay time.Duration) (uint8, error) {
	for step := uint8(1); delay > 0 && step <= rnrTimerSteps; step++ {
		if code := step % rnrTimerSteps; decodeRNRTimer(code) >= delay {
			return code, nil
		}
	}
	return 0, invalid.Errorf("RNRTimer is %v, not above 0 up to %v", delay, decodeRNRTimer(0))
}
