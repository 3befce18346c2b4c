package cm

import "sync"

// ending records why something has ended.
type ending struct {
	once sync.Once
	err  error
	done chan struct{}
}

func newEnding() *ending { return &ending{done: make(chan struct{})} }

// end keeps the first cause.
func (e *ending) end(err error) {
	e.once.Do(func() {
		e.err = err
		close(e.done)
	})
}

// cause is nil until the end.
func (e *ending) cause() error {
	select {
	case <-e.done:
		return e.err
	default:
		return nil
	}
}
