package ucma

import (
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
)

// setOption lends the kernel the room for a response to read the value from.
func (id *kernelID) setOption(level, name uint32, value []byte) error {
	c := newCommand(abi.RDMA_USER_CM_CMD_SET_OPTION, len(value), func(room uint64) abi.RDMAUCMSetOption {
		return abi.RDMAUCMSetOption{Optval: room, ID: id.handle, Level: level, Optname: name, Optlen: uint32(len(value))}
	})
	copy(c.response, value)
	return id.do(c)
}

func (id *kernelID) SetTOS(tos uint8) error {
	return id.setOption(abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_TOS, []byte{tos})
}

func (id *kernelID) AllowIPv4(allow bool) error {
	var only int32
	if !allow {
		only = 1
	}
	return id.setOption(abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_AFONLY, abi.Bytes(&only))
}

func (id *kernelID) Bind(local cmid.Addr) error {
	request := abi.RDMAUCMBindIP{ID: id.handle}
	request.Addr, _ = encodeAddr(local)
	return id.do(plain(abi.RDMA_USER_CM_CMD_BIND_IP, request))
}

func (id *kernelID) Listen(backlog uint32) error {
	return id.run(func() error {
		id.listening = true
		return id.write(plain(abi.RDMA_USER_CM_CMD_LISTEN, abi.RDMAUCMListen{ID: id.handle, Backlog: backlog}))
	})
}

func (id *kernelID) ResolveAddr(source, destination cmid.Addr, timeout time.Duration) error {
	request := abi.RDMAUCMResolveIP{ID: id.handle, TimeoutMs: uint32(timeout.Milliseconds())}
	request.SrcAddr, _ = encodeAddr(source)
	request.DstAddr, _ = encodeAddr(destination)
	return id.do(plain(abi.RDMA_USER_CM_CMD_RESOLVE_IP, request))
}

func (id *kernelID) ResolveRoute(timeout time.Duration) error {
	request := abi.RDMAUCMResolveRoute{ID: id.handle, TimeoutMs: uint32(timeout.Milliseconds())}
	return id.do(plain(abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE, request))
}

func (id *kernelID) Binding() (cmid.Binding, error) {
	c := newCommand(abi.RDMA_USER_CM_CMD_QUERY_ROUTE, abi.Size[abi.RDMAUCMQueryRouteResp](), func(response uint64) abi.RDMAUCMQuery {
		return abi.RDMAUCMQuery{Response: response, ID: id.handle}
	})
	err := id.do(c)
	r := abi.View[abi.RDMAUCMQueryRouteResp](c.response)
	return cmid.Binding{
		Local: decodeAddr(r.SrcAddr), Remote: decodeAddr(r.DstAddr), Port: int(r.PortNum),
		Device: cmid.Device{Index: r.IbdevIndex, GUID: [8]byte(abi.Bytes(&r.NodeGUID))},
	}, err
}

func (id *kernelID) QPAttr(state cmid.State) (*abi.QPAttr, error) {
	c := newCommand(abi.RDMA_USER_CM_CMD_INIT_QP_ATTR, abi.Size[abi.QPAttr](), func(response uint64) abi.RDMAUCMInitQPAttr {
		return abi.RDMAUCMInitQPAttr{Response: response, ID: id.handle, QPState: uint32(state)}
	})
	return abi.View[abi.QPAttr](c.response), id.do(c)
}

func (id *kernelID) Connect(params cmid.Params) error {
	request := abi.RDMAUCMConnect{ID: id.handle}
	request.ConnParam, request.ECE = encodeParams(params)
	c := plain(abi.RDMA_USER_CM_CMD_CONNECT, request)
	if params.Blocking {
		return id.doApart(c)
	}
	return id.do(c)
}

func (id *kernelID) Confirm() error {
	return id.do(plain(abi.RDMA_USER_CM_CMD_ACCEPT, abi.RDMAUCMAccept{ID: id.handle}))
}

func (id *kernelID) Accept(params cmid.Params) error {
	request := abi.RDMAUCMAccept{UID: uid, ID: id.handle}
	request.ConnParam, request.ECE = encodeParams(params)
	return id.do(plain(abi.RDMA_USER_CM_CMD_ACCEPT, request))
}

func (id *kernelID) Reject(privateData []byte) error {
	request := abi.RDMAUCMReject{ID: id.handle}
	request.PrivateDataLen = uint8(copy(request.PrivateData[:], privateData))
	return id.do(plain(abi.RDMA_USER_CM_CMD_REJECT, request))
}

func (id *kernelID) Disconnect() error {
	return id.do(plain(abi.RDMA_USER_CM_CMD_DISCONNECT, abi.RDMAUCMDisconnect{ID: id.handle}))
}

func (id *kernelID) Join(group cmid.Addr, sendOnly bool) error {
	request := abi.RDMAUCMJoinMcast{UID: uid, ID: id.handle, JoinFlags: abi.RDMA_MC_JOIN_FLAG_FULLMEMBER}
	if sendOnly {
		request.JoinFlags = abi.RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
	}
	encoded, size := encodeAddr(group)
	request.AddrSize = uint16(copy(request.Addr[:], encoded[:size]))
	return id.do(newCommand(abi.RDMA_USER_CM_CMD_JOIN_MCAST, abi.Size[abi.RDMAUCMCreateIDResp](), func(response uint64) abi.RDMAUCMJoinMcast {
		request.Response = response
		return request
	}))
}
