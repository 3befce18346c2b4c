package uverbs

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/invalid"
)

// MulticastQP is the destination QP of a datagram to a multicast group.
const MulticastQP QPN = max24

// group is a multicast group that a QP is attached to.
type group struct {
	gid GID
	lid LID
}

func (qp *QP) multicastRequest(g group) abi.AttachMcast {
	return abi.AttachMcast{GID: g.gid, MLID: uint16(g.lid), QPHandle: uint32(qp.res.handle)}
}

// AttachMulticast has a UD QP receive what reaches its port for a group. The LID
// is zero on RoCE. Attaching does not join the group: the network must be told
// separately. Attaching twice is the same as once, and Close detaches.
func (qp *QP) AttachMulticast(gid GID, lid LID) error {
	return qp.control("attach to multicast group", func() error {
		d := qp.res.dev
		if !qp.transport.Multicast {
			return invalid.Errorf("only a UD QP can receive multicast, and this is %v", qp.config.Type)
		}
		if !gid.Addr().IsMulticast() {
			return invalid.Errorf("%v is not a multicast address", gid)
		}
		if err := d.require(FeatureMulticast); err != nil {
			return err
		}
		const firstLID, lastLID = 0xc000, 0xfffe
		if d.ports[qp.port.Load()-1].LinkLayer == InfiniBand && (lid < firstLID || lid > lastLID) {
			return invalid.Errorf("LID %#x is not a multicast LID, from %#x to %#x", uint16(lid), firstLID, lastLID)
		}
		g := group{gid, lid}
		if err := d.kernel.AttachMulticast(qp.multicastRequest(g)); err != nil {
			return err
		}
		if qp.groups == nil {
			qp.groups = map[group]struct{}{}
		}
		qp.groups[g] = struct{}{}
		return nil
	})
}

// DetachMulticast undoes [QP.AttachMulticast].
func (qp *QP) DetachMulticast(gid GID, lid LID) error {
	return qp.control("detach from multicast group", func() error {
		if _, attached := qp.groups[group{gid, lid}]; !attached {
			return invalid.Errorf("%s is not attached to %v with LID %#x", qp.res.name, gid, uint16(lid))
		}
		return qp.detach(group{gid, lid})
	})
}

func (qp *QP) detach(g group) error {
	// The kernel forgets the attachment even if its driver then fails.
	delete(qp.groups, g)
	return qp.res.dev.kernel.DetachMulticast(qp.multicastRequest(g))
}
