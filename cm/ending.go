package cm

import "context"

// ending records why something has ended.
type ending struct {
	life context.Context //nolint:containedctx // It is the record itself.
	// end keeps the first cause.
	end context.CancelCauseFunc
}

func newEnding() *ending {
	life, end := context.WithCancelCause(context.Background())
	return &ending{life, end}
}

func (e *ending) done() <-chan struct{} { return e.life.Done() }

// cause is nil until the end.
func (e *ending) cause() error { return context.Cause(e.life) }

// limit returns a context that ends with ctx or with e.
func (e *ending) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(e.life, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}
