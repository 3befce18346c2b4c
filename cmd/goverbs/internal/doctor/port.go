package doctor

import (
	"context"
	"net"
	"net/netip"

	"github.com/goverbs/goverbs/uverbs"
)

// portExam is the examination of one port.
type portExam struct {
	*exam
	subject subject
	dev     *uverbs.Device
	port    uverbs.Port
	// own is the port's interface, or nil if it has none in this network namespace.
	own *netdev
	// source is the GID that programs get by default.
	source uverbs.GIDEntry
	// ip takes the source's place on iWARP.
	ip netip.Addr
}

type step struct {
	check check
	run   func(context.Context) verdict
}

func (e *exam) checkPort(ctx context.Context, dev *uverbs.Device, number int) {
	s := subject{dev.Name(), number}
	port, err := dev.Port(number)
	if err != nil {
		e.note(s, checkPort, problemf("%v", err))
		return
	}
	p := &portExam{exam: e, subject: s, dev: dev, port: port, own: e.portNetdev(ctx, dev.Info(), number)}
	steps := []step{{checkPort, p.state}, {checkGID, p.sourceGID}, {checkMTU, p.packetSize}, {checkLoopback, p.loopback}, {checkConnect, p.connect}}
	if port.LinkLayer == uverbs.IWARP {
		steps = p.iWARPSteps()
	}
	for _, step := range steps {
		v := step.run(ctx)
		e.note(s, step.check, v)
		if v.isProblem() {
			return
		}
	}
}

// portNetdev returns a port's interface, or nil if it has none in this network namespace.
func (e *exam) portNetdev(ctx context.Context, info uverbs.DeviceInfo, number int) *netdev {
	if e.conn == nil {
		return e.netdevs.ofPort(info.Name, number)
	}
	ports, _ := e.conn.Ports(ctx, info.Index) // Querying the port itself tells of a failure.
	for _, port := range ports {
		if port.Number == number {
			return e.netdevs.byIndex(port.Interface.Value.Index)
		}
	}
	return nil
}

func (p *portExam) state(ctx context.Context) verdict {
	v := portState(p.subject, p.port, p.own)
	if !v.isProblem() || p.own == nil || p.own.Flags&net.FlagUp != 0 {
		return v
	}
	if failed, _ := p.managementFailed(ctx); failed {
		v.Fix = append(v.Fix, p.restartManagement()...)
	}
	return v
}

func portState(s subject, port uverbs.Port, own *netdev) verdict {
	switch {
	case port.LinkLayer == uverbs.Ethernet && port.GIDTableLen == 0:
		return problemf("RoCE is off on the port; in switchdev mode it stays off, and a virtual function or subfunction has it").
			fixedBy("devlink dev param set pci/ADDRESS name enable_roce value true cmode driverinit", "devlink dev reload pci/ADDRESS")
	case port.State == uverbs.PortActive:
		return okf("active, %v", port.LinkLayer)
	case port.LinkLayer == uverbs.InfiniBand && port.PhysicalState == uverbs.LinkUp:
		return problemf("the link is up, but no subnet manager has activated the port; one host or switch must run one").
			fixedBy("opensm --daemon")
	case port.LinkLayer == uverbs.InfiniBand || own == nil:
		return problemf("the port is %v and its link %v: check the cable and the switch, and watch the state", port.State, port.PhysicalState).
			fixedBy("rdma link show " + quote(s.String()))
	}
	return notRunning(own)
}

func notRunning(n *netdev) verdict {
	if n.Flags&net.FlagUp == 0 {
		return problemf("interface %s is down", n.Name).fixedBy("ip link set dev " + quote(n.Name) + " up")
	}
	return problemf("interface %s has no carrier: check the cable and the switch, and ask the driver why", n.Name).
		fixedBy("ethtool " + quote(n.Name))
}
