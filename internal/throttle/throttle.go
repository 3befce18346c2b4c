// Package throttle bounds the threads that control calls occupy. Each is a
// blocking system call, so a thousand connections made at once would otherwise
// start a thousand threads, which Go never ends.
//
// A throttled call must not use this package, nor wait for a peer.
package throttle

import "context"

const width = 8

// A lane holds one token for each call that is running.
type lane chan struct{}

var settingUp, tearingDown = make(lane, width), make(lane, width)

// Do runs a call that sets something up, when its turn comes. If ctx ends first,
// it returns ctx's error and call never runs.
func Do(ctx context.Context, call func() error) error { return settingUp.do(ctx, call) }

// Undo runs a call that tears something down. It waits only for others of its kind.
func Undo(call func() error) error { return tearingDown.do(context.Background(), call) }

func (l lane) do(ctx context.Context, call func() error) error {
	select {
	case l <- struct{}{}:
		defer func() { <-l }()
	case <-ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return call()
}
