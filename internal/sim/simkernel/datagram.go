package simkernel

import (
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
)

// Of enum ib_cm_sidr_status.
const lookupAccepted, noService, lookupRefused = 0, 1, 2

const (
	datagramQKey = 0x01234567 // RDMA_UDP_QKEY
	multicastQP  = 0xffffff
	// multicastLID serves every group, since the engine goes by the GID.
	multicastLID = 0xc000
)

func answerFor(status int32) message {
	return message{verb: answer, status: status, Params: cmid.Params{PrivateData: make([]byte, answerRoom)}}
}

func (i *id) answer(status int32, params cmid.Params) error {
	return i.do(func() error {
		m, err := carrying(answer, params, answerRoom)
		if err == nil {
			m.status = status
			i.enter(ended)
			i.send(m)
		}
		return err
	}, lookupReceived)
}

// receiveAnswer follows cma_sidr_rep_handler.
func (i *id) receiveAnswer(m message) {
	event := m.event(cmid.Unreachable)
	if m.status == lookupAccepted {
		event.Type, event.QKey, event.Path = cmid.Established, datagramQKey, i.pathAttr()
	}
	i.enter(ended)
	i.report(event)
}

// Join leaves it to the QP's attachment who hears the group.
func (i *id) Join(group cmid.Addr, _ bool) error {
	return i.do(func() (err error) {
		event := cmid.Event{Type: cmid.MulticastJoin, QKey: datagramQKey, Params: cmid.Params{QP: multicastQP}}
		event.Path, err = i.groupAttr(group.Addr())
		if err == nil {
			i.report(event)
		}
		return err
	}, bound, addrResolved)
}

func (i *id) groupAttr(group netip.Addr) (abi.AHAttr, error) {
	// ENOTSUPP is the kernel's own, and has no name outside it.
	const notSupported = syscall.Errno(524)
	switch {
	case i.space != cmid.Datagram:
		return abi.AHAttr{}, syscall.EINVAL
	case i.fabric.link == InfiniBand:
		attr := i.globalAttr(groupGID(group))
		attr.DLID, attr.GRH.TrafficClass = multicastLID, 0
		return attr, nil
	case group.Is6():
		return abi.AHAttr{}, notSupported
	}
	attr := i.globalAttr(group.As16())
	attr.GRH.TrafficClass = 0 // cma_iboe_join_multicast leaves it so.
	return attr, nil
}

// groupGID is IPoIB's mapping in the default partition (RFC 4391), with the
// signature that cma_set_mgid gives it.
func groupGID(group netip.Addr) [16]byte {
	gid := group.As16()
	if group.Is6() {
		copy(gid[:], []byte{0xff, 0x12, 0x60, 0x01, 0xff, 0xff})
		return gid
	}
	return [16]byte{0xff, 0x12, 0x40, 0x01, 0xff, 0xff, 12: gid[12] & 0x0f, 13: gid[13], 14: gid[14], 15: gid[15]}
}
