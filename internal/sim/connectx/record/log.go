package record

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// MaxRecords is how many records a Log holds.
const MaxRecords = 1 << 20

// Log collects records between Start and Stop. It is safe for concurrent use,
// and its zero value is stopped.
type Log struct {
	active atomic.Bool

	mu      sync.Mutex
	records []*Record
	lost    int
}

// Start discards what the log holds and begins recording.
func (l *Log) Start() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.records, l.lost = nil, 0
	l.active.Store(true)
}

// Stop ends recording and returns the records, oldest first.
func (l *Log) Stop() ([]Record, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.active.Store(false)
	held := l.records
	l.records = nil
	if l.lost > 0 {
		return nil, fmt.Errorf("the recording is %d records over the limit of %d", l.lost, MaxRecords)
	}
	records := make([]Record, len(held))
	for i, r := range held {
		records[i] = *r
	}
	return records, nil
}

// Active reports whether records are wanted, so that nobody builds one in vain.
func (l *Log) Active() bool { return l.active.Load() }

// Add appends r if the log is active.
func (l *Log) Add(r *Record) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case !l.Active():
	case len(l.records) == MaxRecords:
		l.lost++
	default:
		l.records = append(l.records, r)
	}
}

// Amend adds a field to a record that was given to Add.
func (l *Log) Amend(r *Record, f Field) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r.Fields = append(r.Fields, f)
}
