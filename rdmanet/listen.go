package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// Listen is [Config.Listen] with the defaults.
func Listen(address string) (net.Listener, error) { return Config{}.Listen(address) }

// Listen listens on "host:port". With no host it listens on every device, and with
// port 0 on a free one. The listener is safe for concurrent use, and its Accept
// returns a [*Conn]. Closing it resets the connections that have not been accepted.
//
// Handshakes go on in the background, and those that the peer spoils or gives up are
// dropped. If one fails for another reason, such as a lack of locked memory or an MTU
// that the peer does not share, Accept says so with an error whose Temporary method
// returns true, as it would for TCP with no descriptors left. The listener goes on
// working. Settings that the device can never grant make Listen fail.
func (c Config) Listen(address string) (net.Listener, error) {
	requests, err := c.listen(address)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: literal(address), Err: err}
	}
	l := &listener{
		config: c, requests: requests, addr: net.TCPAddrFromAddrPort(requests.Addr()),
		pending: make(chan struct{}, c.MaxPending), ready: make(chan *Conn), failure: make(chan error, 1),
	}
	l.ctx, l.stop = context.WithCancelCause(context.Background())
	l.running.Go(l.serve)
	return l, nil
}

func (c *Config) listen(address string) (*cm.Listener, error) {
	if err := cmp.Or(c.complete(), c.checkLockable(address)); err != nil {
		return nil, err
	}
	// Given the QP's sizes, the connection manager checks them against the device.
	options := c.CM
	options.QP = c.qp()
	requests, err := cm.Listen(address, options)
	if _, verb := errors.AsType[*uverbs.Error](err); verb && errors.Is(err, syscall.EINVAL) {
		err = fmt.Errorf("QueueDepth %d is more than the device grants: %w", c.QueueDepth, err)
	}
	return requests, err
}

type listener struct {
	config   Config
	requests *cm.Listener
	addr     net.Addr

	// pending has a token for each request from the start of its handshake until Accept.
	pending     chan struct{}
	unconfirmed unconfirmed
	ready       chan *Conn
	// failure holds one error; a crowd of refused peers must not delay Accept.
	failure chan error

	// ctx ends, with the error for Accept, when the listener is closed or fails.
	ctx     context.Context
	stop    context.CancelCauseFunc
	running sync.WaitGroup
	closing sync.Once
}

// roomInterval is how often a request that waits for room looks for a stalled handshake.
const roomInterval = 50 * time.Millisecond

func (l *listener) serve() {
	for {
		request, err := l.next()
		if err != nil {
			l.stop(err)
			return
		}
		if err := l.takePlace(); err != nil {
			_ = request.Close()
			return
		}
		l.running.Go(func() {
			l.admit(request)
			<-l.pending
		})
	}
}

// takePlace waits until fewer than MaxPending requests are pending.
func (l *listener) takePlace() error {
	for {
		if len(l.pending) == cap(l.pending) {
			l.unconfirmed.dropStalled()
		}
		select {
		case l.pending <- struct{}{}:
			return nil
		case <-time.After(roomInterval):
		case <-l.ctx.Done():
			return l.ctx.Err()
		}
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
		case l.failure <- err:
		case <-l.ctx.Done():
		}
	}
}

// admit sees a request through to Accept, or to its end.
func (l *listener) admit(request *cm.Request) {
	conn := newConn(l.config)
	if err := l.answer(conn, request); err != nil {
		if !isPeersDoing(err) {
			l.report(fmt.Errorf("a request from %v: %w", request.RemoteAddr(), err))
		}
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

// isPeersDoing reports whether a handshake failed because the peer spoiled it, gave up
// or stalled. TCP's listeners do not mention such things either.
func isPeersDoing(err error) bool {
	if _, verb := errors.AsType[*uverbs.Error](err); verb {
		return false
	}
	return slices.ContainsFunc([]error{
		syscall.EPROTO, syscall.ECONNABORTED, syscall.ECONNREFUSED, syscall.ETIMEDOUT,
		cm.ErrDisconnected, context.Canceled, context.DeadlineExceeded,
	}, func(cause error) bool { return errors.Is(err, cause) })
}

func (l *listener) report(err error) {
	select {
	case l.failure <- err:
	default:
	}
}

func (l *listener) answer(conn *Conn, request *cm.Request) error {
	peer, err := decodeGreeting(request.PrivateData())
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(l.ctx, l.config.HandshakeTimeout)
	defer cancel()
	if err := l.open(ctx, conn, request); err != nil {
		return err
	}
	end := l.unconfirmed.add(ctx, request.RemoteAddr().Addr(), request.LocalAddr(), cancel)
	link, err := request.Accept(ctx, conn.greet())
	if err != nil {
		// Others wait for this memory only as long as the handshake is listed.
		_ = conn.queues.close()
		end(false)
		return err
	}
	end(true)
	conn.start(link, peer, true)
	return nil
}

// open gives up for want of memory only when no handshake is left that might stall
// and yield some.
func (l *listener) open(ctx context.Context, conn *Conn, request *cm.Request) error {
	for {
		hadOthers := l.unconfirmed.any()
		err := conn.open(ctx, request, &l.config)
		if !errors.Is(err, syscall.ENOMEM) || !hadOthers && !l.unconfirmed.any() {
			return err
		}
		l.unconfirmed.dropStalled()
		select {
		case <-time.After(roomInterval):
		case <-ctx.Done():
			return err
		}
	}
}

func (l *listener) Accept() (net.Conn, error) {
	if l.ctx.Err() == nil {
		select {
		case conn := <-l.ready:
			return conn, nil
		case err := <-l.failure:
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

func (l *listener) String() string { return l.requests.String() }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: l.addr, Err: err}
}
