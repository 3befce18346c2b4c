package cm

import (
	"cmp"
	"context"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// await waits for an event of the given type, or one that rules it out.
func await(ctx context.Context, id cmid.ID, want cmid.EventType) (cmid.Event, error) {
	for {
		event, err := id.Next(ctx)
		if err == nil {
			err = failure(event)
		}
		if err != nil || event.Type == want {
			return event, err
		}
	}
}

// awaitFailure waits until an event reports a failure, or the ID is closed.
func awaitFailure(id cmid.ID) error {
	for {
		event, err := id.Next(context.Background())
		if err := cmp.Or(err, failure(event)); err != nil {
			return err
		}
	}
}

// failure returns what is wrong according to an event, or nil.
func failure(e cmid.Event) error {
	switch e.Type {
	case cmid.DeviceRemoval:
		return uverbs.ErrDeviceRemoved
	case cmid.Disconnected:
		return ErrDisconnected
	case cmid.Rejected:
		return &RejectError{Reason: RejectReason(e.Status), PrivateData: e.PrivateData}
	case cmid.AddrError, cmid.RouteError, cmid.ConnectError, cmid.Unreachable, cmid.MulticastError:
		return statusError(e)
	}
	return nil
}

func statusError(e cmid.Event) error {
	// A datagram service's refusals, of enum ib_cm_sidr_status.
	const noService, rejected = 1, 2
	switch {
	case e.Status < 0:
		return syscall.Errno(-e.Status)
	case e.Type == cmid.Unreachable && e.Status == noService:
		return &RejectError{Reason: RejectNoListener, PrivateData: e.PrivateData}
	case e.Type == cmid.Unreachable && e.Status == rejected:
		return &RejectError{Reason: RejectByPeer, PrivateData: e.PrivateData}
	}
	return fmt.Errorf("status %d: %w", e.Status, syscall.EHOSTUNREACH)
}
