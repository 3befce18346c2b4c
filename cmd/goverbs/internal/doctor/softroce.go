package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
)

func isSoftRoCE(info uverbs.DeviceInfo) bool { return info.Driver.String() == "rxe" }

// softRoCEBase returns the interface on which Soft-RoCE can serve n's addresses. It
// receives only on its own interface and on VLANs above that, and cannot be made
// on a VLAN (sw/rxe/rxe_net.c and rxe.c).
func (e *exam) softRoCEBase(n *netdev) *netdev { return e.netdevs.underVLANs(e.netdevs.top(n)) }

// addSoftRoCE returns the commands that make a device for an interface, under a
// name that is free. For nil, the user fills the interface in.
func (e *exam) addSoftRoCE(n *netdev) []string {
	name := "rxe0"
	for i := 1; slices.ContainsFunc(e.devices, func(d uverbs.DeviceInfo) bool { return d.Name == name }); i++ {
		name = fmt.Sprint("rxe", i)
	}
	base := "INTERFACE"
	if n != nil {
		base = e.softRoCEBase(n).Name
	}
	return []string{"modprobe rdma_rxe", addLink(name, base)}
}

func addLink(device, netdev string) string {
	return fmt.Sprintf("rdma link add %s type rxe netdev %s", quote(device), quote(netdev))
}

// remake returns the commands that replace a Soft-RoCE device by one on n.
func remake(device string, n *netdev) []string {
	return []string{"rdma link delete " + quote(device), addLink(device, n.Name)}
}

// softRoCEOn returns the name of the Soft-RoCE device that is made on n, or "".
// The kernel allows only one.
func (e *exam) softRoCEOn(ctx context.Context, n *netdev) string {
	for _, info := range e.devices {
		if isSoftRoCE(info) && e.portNetdev(ctx, info, 1) == n {
			return info.Name
		}
	}
	return ""
}

// standIn is the verdict on a device that has no provider.
func (e *exam) standIn(ctx context.Context, info uverbs.DeviceInfo) verdict {
	lack := fmt.Sprintf("goverbs has no provider for %v", info.Driver)
	own := e.portNetdev(ctx, info, 1)
	if own == nil || !own.isEthernet() {
		return problemf("%s; Soft-RoCE can stand in on Ethernet", lack).fixedBy(e.addSoftRoCE(e.netdevs.likely())...)
	}
	base := e.softRoCEBase(own)
	if other := e.softRoCEOn(ctx, base); other != "" && other != info.Name {
		return problemf("%s; use %s, which is Soft-RoCE on interface %s", lack, other, base.Name)
	}
	return problemf("%s; Soft-RoCE can stand in on interface %s", lack, base.Name).fixedBy(e.addSoftRoCE(own)...)
}
