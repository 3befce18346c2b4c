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

// Done returns a channel that is closed once Err has something to say.
func (e *ending) Done() <-chan struct{} { return e.done }

// Err returns nil until the end, and then its first cause: [net.ErrClosed] after
// Close, [uverbs.ErrDeviceRemoved], or one that the type's description names.
// Close is needed whatever the cause; rxe cannot be removed until then.
func (e *ending) Err() error {
	select {
	case <-e.done:
		return e.err
	default:
		return nil
	}
}
