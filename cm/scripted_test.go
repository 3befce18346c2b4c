package cm

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// scriptedID plays a connection manager from a list of events, and notes the
// commands that would send a message. Any that it lacks panics.
type scriptedID struct {
	cmid.ID
	adapter *uverbs.Device
	events  chan cmid.Event
	closed  *ending
	// refuse is the message whose command fails, as if the peer had withdrawn.
	refuse string

	qp   *uverbs.QP
	sent chan string
}

const (
	scriptedPeerQP  = 0x4791
	scriptedTimeout = 14
	mtu1024         = 3
)

func newScriptedID(t *testing.T, events ...cmid.Event) *scriptedID {
	fabric := uverbstest.NewFabric(uverbstest.Config{InfiniBand: true})
	t.Cleanup(fabric.Close)
	adapter := rdmatest.Must(uverbs.Open(fabric.NewAdapter().Name()))(t)
	t.Cleanup(func() { rdmatest.Check(t, adapter.Close()) })
	id := &scriptedID{adapter: adapter, events: make(chan cmid.Event, 8), closed: newEnding(), sent: make(chan string, 8)}
	for _, event := range events {
		id.events <- event
	}
	return id
}

func (id *scriptedID) Space() cmid.PortSpace { return cmid.Connected }

func (id *scriptedID) Binding() (cmid.Binding, error) {
	addr := cmid.Addr{AddrPort: netip.MustParseAddrPort("192.0.2.1:7471")}
	device := cmid.Device{Index: uint32(id.adapter.Info().Index), Name: id.adapter.Name()}
	return cmid.Binding{Local: addr, Remote: addr, Device: device, Port: 1}, nil
}

func (id *scriptedID) Route() (cmid.Route, error) { return cmid.Route{MTU: mtu1024}, nil }

func (id *scriptedID) QPAttr(cmid.State) (*abi.QPAttr, error) {
	return &abi.QPAttr{
		AHAttr: abi.AHAttr{PortNum: 1, DLID: 9}, PathMTU: mtu1024, DestQPNum: scriptedPeerQP,
		MaxRdAtomic: 4, MaxDestRdAtomic: 2, Timeout: scriptedTimeout, RetryCnt: 3,
	}, nil
}

func (id *scriptedID) Next(ctx context.Context) (cmid.Event, error) {
	select {
	case event := <-id.events:
		return event, nil
	case <-id.closed.done():
		return cmid.Event{}, net.ErrClosed
	case <-ctx.Done():
		return cmid.Event{}, ctx.Err()
	}
}

// send notes a message with the state that the QP is in as it leaves.
func (id *scriptedID) send(message string) error {
	attr, err := id.qp.Query()
	if err != nil {
		return err
	}
	if message == id.refuse {
		return syscall.EINVAL
	}
	id.sent <- fmt.Sprint(message, " in ", attr.State)
	return nil
}

func (id *scriptedID) Connect(cmid.Params) error { return id.send("REQ") }
func (id *scriptedID) Accept(cmid.Params) error  { return id.send("REP") }
func (id *scriptedID) Confirm() error            { return id.send("RTU") }
func (id *scriptedID) Disconnect() error         { return id.send("DREP") }

func (id *scriptedID) Close() error {
	id.closed.end(net.ErrClosed)
	return nil
}

// shake runs one end's handshake.
func (id *scriptedID) shake(t *testing.T, listening bool) (*Conn, error) {
	b := newBinding(rdmatest.Must(locate(id))(t))
	id.qp = rdmatest.Must(b.newQP(nil, uverbs.QPConfig{}))(t)
	if listening {
		asked := cmid.Params{PrivateData: []byte("peer"), ReadDepth: 4, ResponderDepth: 2}
		return (&Request{pending: pending{binding: b}, asked: asked}).Accept(rdmatest.Context(t), nil)
	}
	return (&Route{pending{binding: b}}).Connect(rdmatest.Context(t), nil)
}
