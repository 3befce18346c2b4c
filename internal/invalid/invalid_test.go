package invalid

import (
	"errors"
	"syscall"
	"testing"
	"time"
)

func TestErrors(t *testing.T) {
	tooLarge := ": " + syscall.EINVAL.Error()
	for want, err := range map[string]error{
		"port 3 is down":                                 Errorf("port %d is down", 3),
		"Depth is negative: -1":                          Range("Depth", -1, 4),
		"Depth is 5, above the limit of 4" + tooLarge:    Range("Depth", 5, 4),
		"Wait is 1m0s, above the limit of 1s" + tooLarge: Range("Wait", time.Minute, time.Second),
	} {
		if !errors.Is(err, syscall.EINVAL) || err.Error() != want {
			t.Errorf("got %v, want %q and EINVAL", err, want)
		}
	}
	if err := errors.Join(Range("Depth", 0, 4), Range("Depth", 4, 4)); err != nil {
		t.Error(err)
	}
}
