package engine

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// Where a QP would wait for ever, it looks again at intervals that double
// between these bounds.
const (
	minBackoff = 250 * time.Microsecond
	maxBackoff = 32 * time.Millisecond
)

const (
	ackTimeoutUnit = 4096 * time.Nanosecond
	rnrForEver     = 7
)

// rnrDelay decodes an RNR NAK timer: 10, 20, 30, 40, 60, 80, 120 µs and so on,
// with zero the longest.
func rnrDelay(code uint8) time.Duration {
	const unit = 10 * time.Microsecond
	switch {
	case code == 0:
		return unit << 16
	case code == 1:
		return unit
	case code%2 == 0:
		return unit << (code / 2)
	default:
		return 3 * unit << (code/2 - 1)
	}
}

// awaitAnswer waits out the acknowledgement timeout of a lost request.
func (q *qp) awaitAnswer() {
	if q.attr.Path.AckTimeout == 0 {
		q.awaitChange()
		return
	}
	q.timeouts++
	q.wait(ackTimeoutUnit << q.attr.Path.AckTimeout)
}

// awaitResponder waits after the responder had no receive, unless the retries
// are used up.
func (q *qp) awaitResponder(timer uint8) syndrome {
	q.timeouts = 0
	switch q.attr.RNRRetries {
	case rnrForEver:
		q.awaitChange()
	case q.rnrs:
		return rnrRetriesExceeded
	default:
		q.rnrs++
		q.wait(rnrDelay(timer))
	}
	return notReady
}

// awaitChange waits without a limit: for a receive to be posted, or for the peer
// to appear or go away.
func (q *qp) awaitChange() {
	if q.dev.config.AnnouncesReceives {
		q.list()
		return
	}
	q.backoff = min(max(2*q.backoff, minBackoff), maxBackoff)
	q.wait(q.backoff)
}

// list has q wait for its peer, or if it has failed, for receives of its own.
func (q *qp) list() {
	f := q.dev.fabric
	q.waiting, q.awaited = true, cmp.Or(q.target, q.attr.RemoteQP)
	if q.state == StateError {
		q.awaited = q.number
	}
	if f.waiting == nil {
		f.waiting = map[uint32]map[*qp]struct{}{}
	}
	if f.waiting[q.awaited] == nil {
		f.waiting[q.awaited] = map[*qp]struct{}{}
	}
	f.waiting[q.awaited][q] = struct{}{}
}

// touch has the QPs that wait for q try again.
func (q *qp) touch() { q.dev.fabric.touched = append(q.dev.fabric.touched, q.number) }

func (q *qp) wait(delay time.Duration) {
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		q.dev.lock()
		defer q.dev.unlock()
		if q.timer == timer {
			q.resume()
		}
	})
	q.timer, q.waiting = timer, true
}

func (q *qp) stopWaiting() {
	if q.timer != nil {
		q.timer.Stop()
	}
	q.timer, q.waiting = nil, false
	delete(q.dev.fabric.waiting[q.awaited], q)
}

func (q *qp) resume() {
	q.stopWaiting()
	if q.state == StateError {
		q.flushReceives()
	} else {
		q.runSends()
	}
}

// ReceivesPosted tells the fabric that a driver has posted receives on the QP of d
// with that number, or for zero on an SRQ. See [Config.AnnouncesReceives].
func (d *Device) ReceivesPosted(number uint32) {
	d.lock()
	defer d.unlock()
	if number == 0 {
		d.fabric.changed = true
	} else {
		d.fabric.touched = append(d.fabric.touched, number)
	}
}

func (f *Fabric) resumeWaiting() {
	if f.changed {
		f.touched = slices.AppendSeq(f.touched[:0], maps.Keys(f.waiting))
	}
	waiting := f.scratch.waiting[:0]
	for _, number := range f.touched {
		waiting = slices.AppendSeq(waiting, maps.Keys(f.waiting[number]))
	}
	f.changed, f.touched = false, f.touched[:0]
	for _, q := range waiting {
		q.resume()
	}
	clear(waiting)
	f.scratch.waiting = waiting
}
