package peer

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"
)

// errGone is why a conversation ends when the peer leaves without a reason.
var errGone = errors.New("the peer hung up")

// envelope is a line on the wire.
type envelope struct {
	Protocol string
	Body     json.RawMessage `json:",omitempty"`
	Error    string          `json:",omitempty"`
}

// Channel carries messages between two copies of this program.
type Channel struct {
	conn     net.Conn
	protocol string
	timeout  time.Duration
	inbox    chan json.RawMessage
}

// Converse runs talk on conn, and closes it. The context that talk gets ends
// when the peer fails or leaves, and the peer is told if talk fails.
func Converse(ctx context.Context, conn net.Conn, protocol string, timeout time.Duration, talk func(context.Context, *Channel) error) error {
	// Room to read ahead of a busy receiver, and so to see the peer leave.
	const backlog = 4
	defer conn.Close()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c := &Channel{conn, protocol, timeout, make(chan json.RawMessage, backlog)}
	go func() { cancel(c.read(ctx)) }()
	err := talk(ctx, c)
	if err != nil {
		_ = c.write(envelope{Error: err.Error()}) // The peer may be gone.
	}
	return err
}

func (c *Channel) read(ctx context.Context) error {
	const longestLine = 4 << 20
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, longestLine)
	for lines.Scan() {
		var e envelope
		if json.Unmarshal(lines.Bytes(), &e) != nil || e.Protocol != c.protocol {
			return fmt.Errorf("the peer does not speak %q: it sent %.60q", c.protocol, lines.Bytes())
		}
		if e.Error != "" {
			return fmt.Errorf("the peer failed: %.500s", e.Error)
		}
		select {
		case c.inbox <- e.Body:
		case <-ctx.Done():
			return ctx.Err()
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

// Receive waits for a message that is due now.
func Receive[T any](ctx context.Context, c *Channel) (T, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, c.timeout, fmt.Errorf("the peer has not answered for %v", c.timeout))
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
