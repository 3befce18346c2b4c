// Package throttle bounds the threads that control calls occupy. Each is a
// blocking system call, so a thousand connections made at once would otherwise
// start a thousand threads, which Go never ends.
package throttle

const width = 8

var slots = make(chan struct{}, width)

// Do runs call when its turn comes. Call must not use Do, nor wait for a peer.
func Do(call func() error) error {
	slots <- struct{}{}
	defer func() { <-slots }()
	return call()
}
