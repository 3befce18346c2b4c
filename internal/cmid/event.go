package cmid

import "github.com/goverbs/goverbs/internal/abi"

// EventType is enum rdma_cm_event_type, which the UAPI headers lack.
type EventType uint32

// The kinds of event.
const (
	AddrResolved EventType = iota
	AddrError
	RouteResolved
	RouteError
	ConnectRequest
	ConnectResponse
	ConnectError
	Unreachable
	Rejected
	Established
	Disconnected
	DeviceRemoval
	MulticastJoin
	MulticastError
	AddrChange
)

// Event is something that happened to an ID.
type Event struct {
	Type EventType
	// Status is a negative errno, or the positive reason in a peer's refusal.
	Status int32
	// Params are the peer's, with the depths seen from this end. A datagram ID
	// gets only the private data and the QP.
	Params
	// QKey and Path are those of a datagram service or a multicast group.
	QKey uint32
	Path abi.AHAttr
	// Request is the new ID of a ConnectRequest, which the caller must close.
	Request ID
}

// Params are what one end of a connection tells the other.
type Params struct {
	PrivateData               []byte
	QP                        uint32
	SRQ                       bool
	ReadDepth, ResponderDepth uint8
	// Retries counts only in a request, and RNRRetries is for the other end's QP.
	Retries, RNRRetries   uint8
	ECEVendor, ECEOptions uint32
	// Blocking says that the ID is iWARP's, whose Connect waits for TCP's handshake.
	Blocking bool
}
