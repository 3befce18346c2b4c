package doctor

import (
	"context"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// iWARPSteps examine a port that has no GIDs, and that moves nothing without rdma_cm.
func (p *portExam) iWARPSteps() []step {
	return []step{{checkPort, p.state}, {checkAddress, p.address}, {checkMapper, portMapper}, {checkLoopback, p.connectedLoopback}}
}

func (p *portExam) address(context.Context) verdict {
	if p.own == nil {
		return otherNamespace()
	}
	ips, err := p.own.addresses()
	if err != nil {
		return problemf("%v", err)
	}
	i := slices.IndexFunc(ips, netip.Addr.IsGlobalUnicast)
	if i < 0 {
		return noAddress(p.own)
	}
	p.ip = ips[i]
	return okf("%v on interface %s", p.ip, p.own.Name)
}

// portMapper looks for a member of the netlink group to which the kernel sends iwpmd's
// work. That finds it in another PID namespace too.
func portMapper(context.Context) verdict {
	const (
		protocolField, groupsField = 1, 3
		rdmaProtocol, mapperGroup  = "20", 1 << 1
	)
	table, _ := os.ReadFile("/proc/net/netlink") // What cannot be read has no iwpmd in it.
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > groupsField && fields[protocolField] == rdmaProtocol {
			if groups, _ := strconv.ParseUint(fields[groupsField], 16, 32); groups&mapperGroup != 0 {
				return okf("it is running")
			}
		}
	}
	return warningf("it is not running here, so a peer whose adapter maps its ports will refuse connections; Soft-iWARP maps none").
		fixedBy("systemctl start iwpmd")
}

func (p *portExam) connectedLoopback(ctx context.Context) verdict {
	if !p.hasCM {
		return problemf("iWARP connects only through rdma_cm")
	}
	ctx, cancel := p.limit(ctx)
	defer cancel()
	err := dialSelf(ctx, p.ip, func(client, server *cm.Conn) error {
		var ends [2]end
		for i, qp := range []*uverbs.QP{client.QP(), server.QP()} {
			mr, err := qp.PD().Alloc(messageSize, allAccess)
			if err != nil {
				return err
			}
			defer mr.Close()
			ends[i] = end{mr: mr, cq: qp.SendCQ(), qp: qp}
		}
		return transfer(ctx, connectedOps, &ends[0], &ends[1])
	})
	if err != nil {
		return problemf("%v; a firewall must let TCP through, and the kernel's log may say more", err).fixedBy(readLog)
	}
	return okf("connected through rdma_cm, and sent, wrote and read %d KiB", messageSize>>10)
}
