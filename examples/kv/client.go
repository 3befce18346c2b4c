package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs"
)

// A client can have any number of gets in progress, but only one put. After a
// put that got no answer, it must be closed.
type client struct {
	link  *link
	table *uverbs.RemoteIO
	// torn counts the READs that met a put, and were made again.
	torn atomic.Int64
}

// newClient starts a client on a connected QP.
func newClient(ctx context.Context, qp *uverbs.QP) (_ *client, err error) {
	link, err := newLink(qp)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = link.Close()
		}
	}()
	greeting, err := link.receive(ctx)
	if err != nil {
		return nil, fmt.Errorf("wait for the server's greeting: %w", err)
	}
	var remote uverbs.Remote
	if err := remote.UnmarshalBinary(greeting); err != nil {
		return nil, fmt.Errorf("not a kv server: %w", err)
	}
	table, err := qp.NewRemoteIO(remote, uverbs.RemoteIOConfig{BufferSize: slotSize})
	if err != nil {
		return nil, err
	}
	return &client{link: link, table: table}, nil
}

func (c *client) Close() error { return errors.Join(c.table.Close(), c.link.Close()) }

// put sends a record to the server, and waits until gets can see it.
func (c *client) put(ctx context.Context, key, value string) error {
	request, err := encode(key, value)
	if err != nil {
		return err
	}
	if err := c.link.send(request); err != nil {
		return err
	}
	refusal, err := c.link.receive(ctx)
	if len(refusal) > 0 {
		return fmt.Errorf("the server refused: %q", refusal)
	}
	return err
}

// get searches the server's table with READs alone.
func (c *client) get(ctx context.Context, key string) (string, error) {
	if err := checkKey(key); err != nil {
		return "", err
	}
	for offset := range probe(key, c.table.Size()) {
		held, value, err := c.read(ctx, offset)
		if err != nil || held == key {
			return value, err
		}
		if held == "" {
			break
		}
	}
	return "", errNotFound
}

// read returns one slot. A READ that meets a put may bring any mixture of old and
// new bytes, in no particular order, so only a checksum of them all can tell.
func (c *client) read(ctx context.Context, offset int64) (key, value string, err error) {
	table := c.table.WithContext(ctx)
	slot := make([]byte, slotSize)
	for {
		if _, err := table.ReadAt(slot, offset); err != nil {
			return "", "", err
		}
		key, value, err = decode(slot)
		if !errors.Is(err, errTorn) {
			return key, value, err
		}
		c.torn.Add(1)
	}
}
