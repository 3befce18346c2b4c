package netlink

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/goverbs/goverbs/internal/abi"
)

// Event is a change to the set of devices, or to a port's network interface.
type Event struct {
	_    struct{}
	Type EventType
	// Device and DeviceName are absent from an [EventInterfaceRename].
	Device     Optional[DeviceIndex]
	DeviceName string
	Port       Optional[int]
	Interface  Optional[Interface]
}

// hidden reports whether the event has only a type, which is what the kernel sends
// about an interface in another namespace.
func (e Event) hidden() bool { return !e.Device.Valid && !e.Interface.Valid }

// Events subscribes to the adding and removal of devices, and to their ports'
// gaining and losing an interface. It is in force when it returns, so call it before
// [Conn.Devices]. Before Linux 6.12 it fails with [errors.ErrUnsupported].
//
// Renames are reported from Linux 6.13. Linux 6.12 sends nothing for a [Conn.Move]
// either, and tells only the namespace that a device belongs to: with
// [NamespaceShared], the others list the device but get none of its events.
//
// The sequence can be used once. The subscription lasts until the loop is left,
// ctx ends or c is closed. A reader that falls far behind gets syscall.ENOBUFS, and
// should subscribe and list again.
func (c *Conn) Events(ctx context.Context) (iter.Seq2[Event, error], error) {
	call, err := c.subscribe(ctx)
	if err != nil {
		return nil, fmt.Errorf("watch RDMA devices: %w", err)
	}
	return func(yield func(Event, error) bool) {
		defer call.end()
		var err error
		for err == nil {
			err = call.receive(func(data []byte) error {
				event, err := parse(data, decodeEvent)
				if err == nil && !event.hidden() && !yield(event, nil) {
					return errStop
				}
				return err
			})
		}
		if !errors.Is(err, errStop) {
			yield(Event{}, fmt.Errorf("watch RDMA devices: %w", err))
		}
	}, nil
}

func (c *Conn) subscribe(ctx context.Context) (*call, error) {
	// Joining the group succeeds on any kernel.
	system, err := c.System(ctx)
	if err != nil {
		return nil, err
	}
	if !system.Events {
		return nil, fmt.Errorf("events need Linux 6.12: %w", errors.ErrUnsupported)
	}
	call, err := c.begin(ctx)
	if err != nil {
		return nil, err
	}
	if err := call.blame(call.socket.JoinGroup(abi.RDMA_NL_GROUP_NOTIFY)); err != nil {
		call.end()
		return nil, err
	}
	return call, nil
}

func decodeEvent(r record) Event {
	r.require(abi.RDMA_NLDEV_ATTR_EVENT_TYPE)
	return Event{
		Type:       u8[EventType](r, abi.RDMA_NLDEV_ATTR_EVENT_TYPE).Value,
		Device:     u32[DeviceIndex](r, abi.RDMA_NLDEV_ATTR_DEV_INDEX),
		DeviceName: r.text(abi.RDMA_NLDEV_ATTR_DEV_NAME),
		Port:       u32[int](r, abi.RDMA_NLDEV_ATTR_PORT_INDEX),
		Interface:  decodeInterface(r),
	}
}
