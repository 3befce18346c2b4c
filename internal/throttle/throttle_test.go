package throttle

import (
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

func TestDo(t *testing.T) {
	outside := slots
	defer func() { slots = outside }()
	synctest.Test(t, func(t *testing.T) {
		slots = make(chan struct{}, cap(outside)) // Wait sees only channels made in here.
		var started atomic.Int32
		finish := make(chan error)
		for range width + 2 {
			go func() {
				err := Do(func() error {
					started.Add(1)
					return <-finish
				})
				if !errors.Is(err, io.EOF) {
					t.Errorf("got %v, want the call's error", err)
				}
			}()
		}
		for finished := range int32(width + 2) {
			synctest.Wait()
			if got, want := started.Load(), min(width+finished, width+2); got != want {
				t.Errorf("%d calls have started after %d have ended, want %d", got, finished, want)
			}
			finish <- io.EOF
		}
	})
}
