package rdmanet

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// Listen is [Config.Listen] with the defaults.
func Listen(address string) (net.Listener, error) { return Config{}.Listen(address) }

// Listen listens on "host:port". With no host it listens on every device, and with
// port 0 on a free one. The listener is safe for concurrent use, and its Accept
// returns a [*Conn]. Closing it resets the connections that have not been accepted.
//
// Handshakes go on in the background, and those that fail through the peer's fault
// are dropped. If a peer is refused for want of our own resources, such as locked
// memory, Accept says so with an error whose Temporary method returns true, as it
// would for TCP with no descriptors left. The listener goes on working.
func (c Config) Listen(address string) (net.Listener, error) {
	var requests *cm.Listener
	err := c.complete()
	if err == nil {
		requests, err = cm.Listen(address, c.CM)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	l := &listener{
		config: c, requests: requests, addr: net.TCPAddrFromAddrPort(requests.Addr()),
		pending: make(chan struct{}, c.MaxPending), ready: make(chan *Conn), shortage: make(chan error, 1),
	}
	l.ctx, l.stop = context.WithCancelCause(context.Background())
	l.running.Go(l.serve)
	return l, nil
}

type listener struct {
	config   Config
	requests *cm.Listener
	addr     net.Addr

	// pending has a token for each request from its arrival until it is accepted.
	pending chan struct{}
	ready   chan *Conn
	// shortage holds one error; a crowd of refused peers must not delay Accept.
	shortage chan error

	// ctx ends, with the error for Accept, when the listener is closed or fails.
	ctx     context.Context
	stop    context.CancelCauseFunc
	running sync.WaitGroup
	closing sync.Once
}

func (l *listener) serve() {
	for {
		select {
		case l.pending <- struct{}{}:
		case <-l.ctx.Done():
			return
		}
		request, err := l.next()
		if err != nil {
			l.stop(err)
			return
		}
		l.running.Go(func() {
			l.admit(request)
			<-l.pending
		})
	}
}

// next fails only for good. After another failure it waits for Accept to take notice.
func (l *listener) next() (*cm.Request, error) {
	for {
		request, err := l.requests.Next(l.ctx)
		if err == nil || l.ctx.Err() != nil || errors.Is(err, uverbs.ErrDeviceRemoved) {
			return request, err
		}
		select {
		case l.shortage <- err:
		case <-l.ctx.Done():
		}
	}
}

// admit sees a request through to Accept, or to its end.
func (l *listener) admit(request *cm.Request) {
	conn := newConn(l.config)
	if err := l.answer(conn, request); err != nil {
		// The peer hears of it, or is gone. There is nobody else to tell.
		_, _ = request.Close(), conn.queues.close()
		return
	}
	select {
	case l.ready <- conn:
	case <-l.ctx.Done():
		const reset = -1
		_ = conn.close(reset)
	}
}

func (l *listener) answer(conn *Conn, request *cm.Request) error {
	peer, err := decodeGreeting(request.PrivateData())
	if err != nil {
		return err
	}
	if err := conn.open(l.ctx, request, &l.config); err != nil {
		if _, ours := errors.AsType[*uverbs.Error](err); ours {
			select {
			case l.shortage <- err:
			default:
			}
		}
		return err
	}
	ctx, cancel := context.WithTimeout(l.ctx, l.config.HandshakeTimeout)
	defer cancel()
	link, err := request.Accept(ctx, conn.greet())
	if err != nil {
		return err
	}
	conn.start(link, peer)
	return nil
}

func (l *listener) Accept() (net.Conn, error) {
	if l.ctx.Err() == nil {
		select {
		case conn := <-l.ready:
			return conn, nil
		case err := <-l.shortage:
			return nil, l.opError("accept", temporaryError{err})
		case <-l.ctx.Done():
		}
	}
	return nil, l.opError("accept", context.Cause(l.ctx))
}

func (l *listener) Close() error {
	err := net.ErrClosed
	l.closing.Do(func() {
		l.stop(net.ErrClosed)
		l.running.Wait()
		err = l.requests.Close()
	})
	if err != nil {
		return l.opError("close", err)
	}
	return nil
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: l.addr, Err: err}
}

// temporaryError is what makes net/http and gRPC call Accept again.
type temporaryError struct{ error }

func (e temporaryError) Unwrap() error { return e.error }
func (temporaryError) Temporary() bool { return true }
