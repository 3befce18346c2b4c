// Package cmid is the contract between package cm and a connection manager.
// Commands and events mean what they do in Linux's core/cma.c.
package cmid

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
)

// ID is the connection manager's equivalent of a socket. It is safe for concurrent
// use, and only Next and a Blocking Connect wait for a peer. After Close, its methods return [net.ErrClosed].
// A command that the connection's state does not allow fails with EINVAL.
type ID interface {
	// Space returns the port space that the ID was created in.
	Space() PortSpace
	// Next waits for the next event. Each goes to one caller.
	Next(ctx context.Context) (Event, error)
	// Close destroys the ID, which refuses its request, ends its connection or
	// leaves its group, and wakes Next.
	Close() error

	// SetTOS sets the type of service, before the route is resolved.
	SetTOS(tos uint8) error
	// AllowIPv4 says whether an IPv6 wildcard takes IPv4 too, whatever net.ipv6.bindv6only says.
	AllowIPv4(allow bool) error
	// Bind gives the ID a local address, and unless that is a wildcard, a device.
	Bind(local Addr) error
	// Listen starts [ConnectRequest] events. While backlog of them are unread, more
	// are ignored, and their senders retry. Zero means the most allowed.
	Listen(backlog uint32) error
	// ResolveAddr leads to [AddrResolved] or [AddrError]. The source may be zero.
	ResolveAddr(source, destination Addr, timeout time.Duration) error
	// ResolveRoute leads to [RouteResolved] or [RouteError].
	ResolveRoute(timeout time.Duration) error
	// Route returns the route that has been resolved.
	Route() (Route, error)
	// SetRoute takes the place of ResolveRoute. The route is another ID's, between the
	// same addresses.
	SetRoute(route Route) error
	// Binding returns the ID's addresses and device.
	Binding() (Binding, error)
	// QPAttr returns the attributes for moving the ID's QP to a state.
	QPAttr(state State) (*abi.QPAttr, error)

	// Connect leads to a failure, or else to [ConnectResponse] if the caller has
	// yet to move its QP, and to [Established] if not.
	Connect(params Params) error
	// Confirm answers a [ConnectResponse], and completes the connection.
	Confirm() error
	// Accept answers a request. On a connected ID it leads to [Established] or a
	// failure; until then, a request gets no events.
	Accept(params Params) error
	// Reject refuses a request.
	Reject(privateData []byte) error
	// Disconnect asks the peer to disconnect, which leads to [Disconnected], or
	// answers the peer that has asked.
	Disconnect() error
	// Join leads to [MulticastJoin] or [MulticastError].
	Join(group Addr, sendOnly bool) error
}

// ErrRemoved is the answer to any command once the ID's device has been removed.
const ErrRemoved = syscall.ENXIO

// ErrRefused marks the failure of Next to take over a request. The listener is unharmed.
var ErrRefused = errors.New("a request was refused")

// PortSpace says which kind of service an ID is for.
type PortSpace uint16

// The port spaces.
const (
	Connected PortSpace = abi.RDMA_PS_TCP
	Datagram  PortSpace = abi.RDMA_PS_UDP
)

// Addr is an IP address without a zone, a port, and the index of the interface
// that a link-local IPv6 address belongs to.
type Addr struct {
	netip.AddrPort
	Scope uint32
}

// Binding is what an ID is bound to. Port is zero if that is no device.
type Binding struct {
	Local, Remote Addr
	Device        Device
	Port          int
}

// Device identifies a device.
type Device struct {
	Index uint32
	// GUID is for a process that may not ask for indexes. Several devices may have it.
	GUID [8]byte
	// Name opens the device. If it is empty, the machine's list of devices has it.
	Name string
}

// Route is a path to a peer.
type Route struct {
	// MTU is an enum ib_mtu.
	MTU uint32
	// Rest means something only to the connection manager.
	Rest []byte
}

// State is enum ib_qp_state, which the UAPI headers lack.
type State uint32

// The states whose attributes the connection manager knows.
const (
	Init State = iota + 1
	RTR
	RTS
)
