package peer

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"
)

// errGone is why a conversation ends when the peer leaves without a reason.
var errGone = errors.New("the peer hung up")

// ErrInterrupted is why a conversation ends when the peer's user stops it.
var ErrInterrupted = errors.New("the peer was interrupted")

// foreign marks the error about a peer that is another program.
type foreign struct{ error }

// Conn is what a Channel needs of a [net.Conn].
type Conn interface {
	io.ReadWriteCloser
	LocalAddr() net.Addr
	SetWriteDeadline(time.Time) error
}

// envelope is a line on the wire.
type envelope struct {
	Protocol    string
	Body        json.RawMessage `json:",omitempty"`
	Error       string          `json:",omitempty"`
	Interrupted bool            `json:",omitempty"`
}

// Channel carries messages between two copies of this program.
type Channel struct {
	conn     Conn
	protocol string
	timeout  time.Duration
	inbox    chan json.RawMessage
}

// Converse runs talk on conn, and closes it. The context that talk gets ends
// when the peer fails or leaves, and the peer is told if talk fails.
func Converse(ctx context.Context, conn Conn, protocol string, timeout time.Duration, talk func(context.Context, *Channel) error) error {
	// Room to read ahead of a busy receiver, and so to see the peer leave.
	const backlog = 4
	// How long an interrupted end keeps its QPs, so that the peer learns the reason
	// before its requests fail.
	const linger = 5 * time.Second
	defer conn.Close()
	talking, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c := &Channel{conn, protocol, timeout, make(chan json.RawMessage, backlog)}
	gone := make(chan struct{})
	go func() {
		cancel(c.read(talking))
		close(gone)
	}()
	err := talk(talking, c)
	// Another program would take our reason for its own peer's answer, and might go on.
	if err == nil || errors.As(err, new(foreign)) {
		return err
	}
	interrupted := ctx.Err() != nil
	_ = c.write(envelope{Error: err.Error(), Interrupted: interrupted}) // The peer may be gone.
	if interrupted {
		select {
		case <-gone:
		case <-time.After(linger):
		}
	}
	return err
}

// splitLines does not wait for the end of a line that is not ours, as it may have none.
func splitLines(data []byte, atEOF bool) (int, []byte, error) {
	return bufio.ScanLines(data, atEOF || len(data) > 0 && data[0] != '{')
}

func (c *Channel) read(ctx context.Context) error {
	const longestLine = 4 << 20
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, longestLine)
	lines.Split(splitLines)
	for lines.Scan() {
		var e envelope
		if json.Unmarshal(lines.Bytes(), &e) != nil || e.Protocol == "" {
			return foreign{Stranger(fmt.Sprintf("does not speak %q", c.protocol), lines.Bytes())}
		}
		if e.Protocol != c.protocol {
			return fmt.Errorf("the peer does not speak %q but %.60q: run the same command and release at both ends", c.protocol, e.Protocol)
		}
		if e.Interrupted {
			return ErrInterrupted
		}
		if e.Error != "" {
			return fmt.Errorf("the peer failed: %.500s", e.Error)
		}
		select {
		case c.inbox <- e.Body:
		case <-ctx.Done(): // Nobody will ask for it.
		}
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("%w: %w", errGone, err)
	}
	return errGone
}

func (c *Channel) write(e envelope) error {
	e.Protocol = c.protocol
	if err := c.conn.SetWriteDeadline(time.Now().Add(c.timeout)); err != nil {
		return err
	}
	return json.NewEncoder(c.conn).Encode(e)
}

// LocalAddr returns our IP address, or zero if the peer is in this process.
func (c *Channel) LocalAddr() netip.Addr { return LocalAddr(c.conn) }

// Send sends a message.
func Send[T any](c *Channel, message T) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if err := c.write(envelope{Body: body}); err != nil {
		return fmt.Errorf("%w: %w", errGone, err)
	}
	return nil
}

// Await waits for a message for as long as the peer is there.
func Await[T any](ctx context.Context, c *Channel) (message T, err error) {
	var body json.RawMessage
	select {
	case body = <-c.inbox:
	case <-ctx.Done():
		if len(c.inbox) == 0 {
			return message, context.Cause(ctx)
		}
		body = <-c.inbox // It was sent before the peer left.
	}
	if err := json.Unmarshal(body, &message); err != nil {
		return message, fmt.Errorf("a bad message from the peer: %w", err)
	}
	return message, nil
}

// Due returns a context for what the peer should do now.
func (c *Channel) Due(ctx context.Context) (context.Context, context.CancelFunc) {
	return answerDue(ctx, c.timeout)
}

func answerDue(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the peer has not answered for %v", timeout))
}

// Receive waits for a message that is due now.
func Receive[T any](ctx context.Context, c *Channel) (T, error) {
	ctx, cancel := c.Due(ctx)
	defer cancel()
	return Await[T](ctx, c)
}

// Swap sends a message, and returns the peer's of the same kind.
func Swap[T any](ctx context.Context, c *Channel, ours T) (T, error) {
	// If the peer has failed, its reason says more than our failure to send.
	unsent := Send(c, ours)
	theirs, err := Receive[T](ctx, c)
	if err != nil {
		return theirs, err
	}
	return theirs, unsent
}
