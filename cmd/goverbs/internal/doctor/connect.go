package doctor

import (
	"context"
	"errors"
	"net/netip"
	"strconv"
	"sync"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// connect tries the connection manager, whose messages take another way than a
// program's data: through the port's management QP, which is the kernel's.
func (p *portExam) connect(ctx context.Context) verdict {
	const consequence = "nothing can connect through rdma_cm"
	failed, known := p.managementFailed(ctx)
	if failed {
		return problemf("the port's management QP (GSI) is in the error state, so %s", consequence).fixedBy(p.restartManagement()...)
	}
	// On InfiniBand, an address would be that of another interface, if there is one.
	if !p.hasCM || p.port.LinkLayer != uverbs.Ethernet {
		return verdict{}
	}
	ip := p.source.GID.Addr()
	if ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(strconv.Itoa(p.source.Interface))
	}
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	err := dialSelf(ctx, ip, func(_, _ *cm.Conn) error { return nil })
	switch {
	case err == nil:
		return okf("connected to %v through rdma_cm", p.source.GID.Addr())
	case !errors.Is(err, context.DeadlineExceeded):
		// The cause may be this program's confinement, or that it was interrupted.
		return warningf("could not connect through rdma_cm: %v", err).fixedBy(readLog)
	case !known:
		// Without netlink, this is the only sign.
		return problemf("%s: no answer from %v within %v; the port's management QP (GSI) may have failed", consequence, p.source.GID.Addr(), p.timeout).
			fixedBy(p.restartManagement()...)
	}
	return problemf("%s: no answer from %v within %v", consequence, p.source.GID.Addr(), p.timeout).fixedBy(readLog)
}

func (p *portExam) managementFailed(ctx context.Context) (failed, known bool) {
	if p.conn == nil {
		return false, false
	}
	for qp, err := range p.conn.QPs(ctx, p.dev.Info().Index) {
		if err == nil && qp.Type == netlink.QPGSI && qp.Port.Value == p.port.Number {
			return qp.State == netlink.QPError, true
		}
	}
	return false, false
}

// restartManagement returns the cure for a failed management QP. Some kernels'
// Soft-RoCE fails every QP when its interface goes down (rxe_flush_qps), and the
// kernel makes this one only with the device.
func (p *portExam) restartManagement() []string {
	if isSoftRoCE(p.dev.Info()) && p.own != nil {
		return remake(p.dev.Name(), p.own)
	}
	return []string{readLog}
}

// dialSelf connects to a listener of its own, and closes both ends when use has returned.
func dialSelf(ctx context.Context, ip netip.Addr, use func(client, server *cm.Conn) error) error {
	options := cm.Options{QP: uverbs.QPConfig{SendDepth: 1, RecvDepth: 1}}
	listener, err := cm.Listen(netip.AddrPortFrom(ip, 0).String(), options)
	if err != nil {
		return err
	}
	defer listener.Close()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		server    *cm.Conn
		acceptErr error
		accepting sync.WaitGroup
	)
	accepting.Go(func() {
		var request *cm.Request
		request, acceptErr = listener.Next(ctx)
		if acceptErr == nil {
			server, acceptErr = request.Accept(ctx, nil)
		}
	})
	client, err := cm.Dial(ctx, listener.Addr().String(), nil, options)
	if err != nil {
		cancel()
	} else {
		defer client.Close()
	}
	accepting.Wait()
	if server != nil {
		defer server.Close()
	}
	switch {
	case err == nil && acceptErr == nil:
		return use(client, server)
	case errors.Is(acceptErr, context.Canceled):
		return err
	}
	return errors.Join(err, acceptErr)
}
