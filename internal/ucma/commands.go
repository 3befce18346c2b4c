package ucma

import (
	"time"

	"github.com/goverbs/goverbs/internal/abi"
)

// setOption lends the kernel the room for a response to read the value from.
func (id *ID) setOption(name uint32, value []byte) error {
	c := newCommand(abi.RDMA_USER_CM_CMD_SET_OPTION, len(value), func(room uint64) abi.RDMAUCMSetOption {
		return abi.RDMAUCMSetOption{Optval: room, ID: id.handle, Level: abi.RDMA_OPTION_ID, Optname: name, Optlen: uint32(len(value))}
	})
	copy(c.response, value)
	return id.do(c)
}

// SetTOS sets the type of service, before the route is resolved.
func (id *ID) SetTOS(tos uint8) error { return id.setOption(abi.RDMA_OPTION_ID_TOS, []byte{tos}) }

// AllowIPv4 has an IPv6 wildcard take IPv4 too, whatever net.ipv6.bindv6only says.
func (id *ID) AllowIPv4() error {
	return id.setOption(abi.RDMA_OPTION_ID_AFONLY, abi.Bytes(new(int32)))
}

// Bind gives the ID a local address, and unless that is a wildcard, a device.
func (id *ID) Bind(local Addr) error {
	request := abi.RDMAUCMBindIP{ID: id.handle}
	request.Addr, _ = local.encode()
	return id.do(plain(abi.RDMA_USER_CM_CMD_BIND_IP, request))
}

// Listen starts [ConnectRequest] events. While backlog of them are unread, the
// kernel ignores more, and their senders retry. Zero means the most allowed.
func (id *ID) Listen(backlog uint32) error {
	return id.run(func() error {
		id.listening = true
		return id.write(plain(abi.RDMA_USER_CM_CMD_LISTEN, abi.RDMAUCMListen{ID: id.handle, Backlog: backlog}))
	})
}

// ResolveAddr leads to [AddrResolved] or [AddrError]. The source may be zero.
func (id *ID) ResolveAddr(source, destination Addr, timeout time.Duration) error {
	request := abi.RDMAUCMResolveIP{ID: id.handle, TimeoutMs: uint32(timeout.Milliseconds())}
	request.SrcAddr, _ = source.encode()
	request.DstAddr, _ = destination.encode()
	return id.do(plain(abi.RDMA_USER_CM_CMD_RESOLVE_IP, request))
}

// ResolveRoute leads to [RouteResolved] or [RouteError].
func (id *ID) ResolveRoute(timeout time.Duration) error {
	request := abi.RDMAUCMResolveRoute{ID: id.handle, TimeoutMs: uint32(timeout.Milliseconds())}
	return id.do(plain(abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE, request))
}

// Binding is what an ID is bound to. Port is zero if that is no device.
type Binding struct {
	Local, Remote Addr
	Device        uint32
	Port          int
}

// Binding asks the kernel.
func (id *ID) Binding() (Binding, error) {
	c := newCommand(abi.RDMA_USER_CM_CMD_QUERY_ROUTE, abi.Size[abi.RDMAUCMQueryRouteResp](), func(response uint64) abi.RDMAUCMQuery {
		return abi.RDMAUCMQuery{Response: response, ID: id.handle}
	})
	err := id.do(c)
	r := abi.View[abi.RDMAUCMQueryRouteResp](c.response)
	return Binding{decodeAddr(r.SrcAddr), decodeAddr(r.DstAddr), r.IbdevIndex, int(r.PortNum)}, err
}

// State is enum ib_qp_state, which the UAPI headers lack.
type State uint32

// The states whose attributes the connection manager knows.
const (
	Init State = iota + 1
	RTR
	RTS
)

// QPAttr returns the attributes for moving the ID's QP to a state.
func (id *ID) QPAttr(state State) (*abi.QPAttr, error) {
	c := newCommand(abi.RDMA_USER_CM_CMD_INIT_QP_ATTR, abi.Size[abi.QPAttr](), func(response uint64) abi.RDMAUCMInitQPAttr {
		return abi.RDMAUCMInitQPAttr{Response: response, ID: id.handle, QPState: uint32(state)}
	})
	return abi.View[abi.QPAttr](c.response), id.do(c)
}

// Connect leads to [ConnectResponse], or on a datagram ID to [Established], or to a failure.
func (id *ID) Connect(params Params) error {
	request := abi.RDMAUCMConnect{ID: id.handle}
	request.ConnParam, request.ECE = params.encode()
	return id.do(plain(abi.RDMA_USER_CM_CMD_CONNECT, request))
}

// Confirm answers a [ConnectResponse], and completes the connection.
func (id *ID) Confirm() error {
	return id.do(plain(abi.RDMA_USER_CM_CMD_ACCEPT, abi.RDMAUCMAccept{ID: id.handle}))
}

// Accept answers a request. On a connected ID it leads to [Established] or a
// failure; until then, the kernel drops a request's events.
func (id *ID) Accept(params Params) error {
	request := abi.RDMAUCMAccept{UID: uid, ID: id.handle}
	request.ConnParam, request.ECE = params.encode()
	return id.do(plain(abi.RDMA_USER_CM_CMD_ACCEPT, request))
}

// Reject refuses a request.
func (id *ID) Reject(privateData []byte) error {
	request := abi.RDMAUCMReject{ID: id.handle}
	request.PrivateDataLen = uint8(copy(request.PrivateData[:], privateData))
	return id.do(plain(abi.RDMA_USER_CM_CMD_REJECT, request))
}

// Disconnect asks the peer to disconnect, which leads to [Disconnected], or
// answers the peer that has asked.
func (id *ID) Disconnect() error {
	return id.do(plain(abi.RDMA_USER_CM_CMD_DISCONNECT, abi.RDMAUCMDisconnect{ID: id.handle}))
}

// Join leads to [MulticastJoin] or [MulticastError]. Closing the ID leaves the group.
func (id *ID) Join(group Addr, sendOnly bool) error {
	request := abi.RDMAUCMJoinMcast{UID: uid, ID: id.handle, JoinFlags: abi.RDMA_MC_JOIN_FLAG_FULLMEMBER}
	if sendOnly {
		request.JoinFlags = abi.RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
	}
	encoded, size := group.encode()
	request.AddrSize = uint16(copy(request.Addr[:], encoded[:size]))
	return id.do(newCommand(abi.RDMA_USER_CM_CMD_JOIN_MCAST, abi.Size[abi.RDMAUCMCreateIDResp](), func(response uint64) abi.RDMAUCMJoinMcast {
		request.Response = response
		return request
	}))
}
