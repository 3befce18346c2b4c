package ucma

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/sys"
)

func (id *kernelID) Next(ctx context.Context) (cmid.Event, error) {
	select {
	case id.turn <- struct{}{}:
		defer func() { <-id.turn }()
	case <-ctx.Done():
		return cmid.Event{}, ctx.Err()
	}
	for ctx.Err() == nil {
		var event cmid.Event
		err := id.run(func() (err error) {
			event, err = id.take()
			return err
		})
		switch {
		case errors.Is(err, syscall.EAGAIN):
			id.waitReadable(ctx)
		case errors.Is(err, cmid.ErrRefused) && errors.Is(err, cmid.ErrRemoved):
		default:
			return event, err
		}
	}
	return cmid.Event{}, ctx.Err()
}

// waitReadable also returns if ctx ends or the ID moves or is closed, and may do so early.
func (id *kernelID) waitReadable(ctx context.Context) {
	f := id.file.Load()
	_ = f.SetReadDeadline(time.Time{})
	defer context.AfterFunc(ctx, f.wake)()
	_ = f.raw.Read(func(fd uintptr) bool { return id.file.Load() != f || sys.Readable(sys.FD(fd)) })
}

func (f *file) wake() { _ = f.SetReadDeadline(time.Unix(1, 0)) }

// take runs on the thread. It returns EAGAIN if there is no event.
func (id *kernelID) take() (cmid.Event, error) {
	for len(id.unread) == 0 || len(id.left) > 0 {
		event, err := id.fetch()
		if err == nil {
			id.unread = append(id.unread, event)
			continue
		}
		if errors.Is(err, cmid.ErrRefused) || !errors.Is(err, syscall.EAGAIN) {
			return cmid.Event{}, err
		}
		id.closeLeft()
		if len(id.unread) == 0 {
			return cmid.Event{}, err
		}
	}
	event := id.unread[0]
	id.unread = slices.Delete(id.unread, 0, 1)
	return event, nil
}

// fetch reads an event, and gives a request's ID a file of its own.
func (id *kernelID) fetch() (cmid.Event, error) {
	c := newCommand(abi.RDMA_USER_CM_CMD_GET_EVENT, abi.Size[abi.RDMAUCMEventResp](), func(response uint64) abi.RDMAUCMGetEvent {
		return abi.RDMAUCMGetEvent{Response: response}
	})
	if err := id.write(c); err != nil {
		return cmid.Event{}, err
	}
	response := abi.View[abi.RDMAUCMEventResp](c.response)
	event := decodeEvent(id.space, response)
	if event.Type != cmid.ConnectRequest {
		return event, nil
	}
	handle, current := response.ID, id.file.Load()
	own, err := openFresh(func(f *file) error {
		err := f.adopt(handle, current)
		for _, left := range id.left {
			// EINVAL says that the ID is in another file.
			if errors.Is(err, syscall.EINVAL) {
				err = f.adopt(handle, left)
			}
		}
		return err
	})
	if err != nil {
		_ = current.destroy(handle)
		return cmid.Event{}, fmt.Errorf("%w: %w", cmid.ErrRefused, err)
	}
	event.Request = newID(id.space, handle, own)
	return event, nil
}
