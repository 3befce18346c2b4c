package cm

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/uverbs"
)

// jam fills the throttle until the test ends, as many slow dials would.
func jam(t *testing.T) {
	var blockers sync.WaitGroup
	t.Cleanup(blockers.Wait)
	for {
		waiting, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		admitted := make(chan bool, 2)
		blockers.Go(func() {
			defer cancel()
			_ = throttle.Do(waiting, func() error {
				admitted <- true
				<-t.Context().Done()
				return nil
			})
			admitted <- false
		})
		if !<-admitted {
			return
		}
	}
}

func TestNothingWaitsBehindOtherDials(t *testing.T) {
	id := newScriptedID(t, cmid.Event{Type: cmid.Established})
	conn := rdmatest.Must(id.shake(t, true))(t)
	newRoute := func() *Route { return &Route{pending{binding: newBinding(rdmatest.Must(locate(newScriptedID(t)))(t))}} }
	cancelled, closed := newRoute(), newRoute()
	jam(t)

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := cancelled.Connect(ctx, nil); !errors.Is(err, context.DeadlineExceeded) || cancelled.pd != nil {
		t.Errorf("a dial whose context has ended: got %v, and the PD %v", err, cancelled.pd)
	}
	time.AfterFunc(10*time.Millisecond, func() { _ = closed.Close() })
	if _, err := closed.NewQP(nil, uverbs.QPConfig{}); !errors.Is(err, net.ErrClosed) || closed.pd != nil {
		t.Errorf("NewQP of a closed route: got %v, and the PD %v", err, closed.pd)
	}
	id.events <- cmid.Event{Type: cmid.Disconnected}
	rdmatest.Check(t, errors.Join(conn.Disconnect(rdmatest.Context(t)), conn.Close()))
}
