package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// send copies content to the receiver at address, which stores it under name.
func send(ctx context.Context, address, name string, content io.Reader) error {
	if err := checkName(name); err != nil {
		return err
	}
	conn, err := cm.Dial(ctx, address, nil, options)
	if err != nil {
		return err
	}
	defer conn.Close()
	s, err := newSender(conn)
	if err != nil {
		return err
	}
	defer s.Close()

	// Waiting for this answer saves sending a file that is not wanted.
	if err := s.call(ctx, []byte(name)); err != nil {
		return err
	}
	sum := sha256.New()
	if err := s.stream(ctx, io.TeeReader(content, sum)); err != nil {
		return err
	}
	return s.call(ctx, sum.Sum(nil))
}

// A sender keeps up to one request in flight for each buffer.
type sender struct {
	qp      *uverbs.QP
	answers *inbox
	ours    pool
	theirs  uverbs.Remote
	// A request is over once it has completed, which frees our buffer, and has
	// been answered, which frees the receiver's. Either may come first.
	posted, completed, answered int
}

func newSender(conn *cm.Conn) (s *sender, err error) {
	s = &sender{qp: conn.QP()}
	if err := s.theirs.UnmarshalBinary(conn.PrivateData()); err != nil {
		return nil, fmt.Errorf("not a filecopy receiver: %w", err)
	}
	if s.ours, err = newPool(s.qp.PD(), bufferSize, 0); err != nil {
		return nil, err
	}
	if s.answers, err = newInbox(s.qp); err != nil {
		return nil, errors.Join(err, s.ours.Close())
	}
	return s, nil
}

func (s *sender) Close() error { return errors.Join(s.answers.Close(), s.ours.Close()) }

// stream writes content to the receiver's pool, reading the next chunk while
// earlier ones are on their way.
func (s *sender) stream(ctx context.Context, content io.Reader) error {
	for slot := uint64(0); ; slot = (slot + 1) % buffers {
		if err := s.settle(ctx, buffers-1); err != nil {
			return err
		}
		buffer := s.ours.buffers[slot]
		n, err := io.ReadAtLeast(content, buffer.Bytes(), 1)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		target, err := s.theirs.Slice(slot*bufferSize, (slot+1)*bufferSize)
		if err != nil {
			return err
		}
		// A plain WRITE would not wake the receiver, nor tell it the length.
		if err := s.post(uverbs.SendWR{Op: uverbs.OpWriteImm, Local: buffer.Slice(0, n), Remote: target}); err != nil {
			return err
		}
	}
}

// call sends a message, and waits until it and all before it are over. The queue
// has room, since stream leaves some.
func (s *sender) call(ctx context.Context, message []byte) error {
	if err := s.post(uverbs.SendWR{Op: uverbs.OpSend, Inline: message}); err != nil {
		return err
	}
	return s.settle(ctx, 0)
}

func (s *sender) post(wr uverbs.SendWR) error {
	n, err := s.qp.PostSend(wr)
	s.posted += n
	return err
}

// settle waits until no more than limit requests are in flight.
func (s *sender) settle(ctx context.Context, limit int) error {
	for s.posted-min(s.completed, s.answered) > limit {
		wc, refusal, err := s.answers.next(ctx)
		switch {
		case err != nil:
			return err
		case refusal != "":
			return fmt.Errorf("the receiver gave up: %q", refusal)
		case wc.Op == uverbs.OpRecv:
			s.answered++
		default:
			s.completed++
		}
	}
	return nil
}
