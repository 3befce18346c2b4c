package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// exam is one run of the checks.
type exam struct {
	only    string
	timeout time.Duration

	conn     *netlink.Conn
	devices  []uverbs.DeviceInfo
	findings []finding
}

var machine subject

// checkMachine fails only if it cannot do as asked. All else is a finding.
func (e *exam) checkMachine(ctx context.Context) (err error) {
	if e.devices, err = uverbs.Devices(); err != nil {
		e.note(machine, checkModules, problemf("%v", err))
		return nil
	}
	chosen := e.devices
	if e.only != "" {
		i := slices.IndexFunc(e.devices, func(d uverbs.DeviceInfo) bool { return d.Name == e.only })
		if i < 0 {
			return fmt.Errorf("there is no RDMA device %q; leave out -d to check the machine", e.only)
		}
		chosen = e.devices[i : i+1]
	}
	if e.conn, err = netlink.Dial(); err != nil {
		v := problemf("%v", err)
		if errors.Is(err, netlink.ErrNoRDMA) {
			v = v.fixedBy("modprobe ib_uverbs")
		}
		e.note(machine, checkModules, v)
		return nil
	}
	defer e.conn.Close()

	driven := e.note(machine, checkModules, modules())
	if len(chosen) == 0 {
		// Soft-RoCE is no advice for a machine with an adapter.
		if driven {
			e.note(machine, checkDevices, e.noDevice(ctx))
		}
		return nil
	}
	e.note(machine, checkCM, e.connectionManager(ctx))
	for _, info := range chosen {
		e.checkDevice(ctx, info)
	}
	return nil
}

// modules looks for ConnectX adapters that have only their Ethernet driver.
func modules() verdict {
	if _, err := os.Stat("/sys/module"); err != nil {
		return okf("the kernel has RDMA; without /sys, an adapter that lacks its driver goes unnoticed")
	}
	const functions = "/sys/bus/pci/drivers/mlx5_core/*:*"
	// The patterns are well formed.
	adapters, _ := filepath.Glob(functions)
	withRDMA, _ := filepath.Glob(functions + "/infiniband/*")
	if _, err := os.Stat("/sys/module/mlx5_ib"); err != nil && len(adapters) > 0 && len(withRDMA) == 0 {
		return problemf("the adapter at %s has no RDMA driver", filepath.Base(adapters[0])).fixedBy("modprobe mlx5_ib")
	}
	return okf("the kernel has RDMA")
}

func (e *exam) noDevice(ctx context.Context) verdict {
	if system, err := e.conn.System(ctx); err == nil && system.NamespaceMode == netlink.NamespaceExclusive {
		return problemf("devices are exclusive to a network namespace, and this one has none; move one in from the host").
			fixedBy("rdma dev set DEVICE netns NAMESPACE")
	}
	return problemf("there is no RDMA device; Soft-RoCE makes one of any Ethernet interface").fixedBy(e.addSoftRoCE()...)
}

// addSoftRoCE returns the commands that make a device, under a name that is free.
func (e *exam) addSoftRoCE() []string {
	name := "rxe0"
	for n := 1; slices.ContainsFunc(e.devices, func(d uverbs.DeviceInfo) bool { return d.Name == name }); n++ {
		name = fmt.Sprint("rxe", n)
	}
	return []string{"modprobe rdma_rxe", fmt.Sprintf("rdma link add %s type rxe netdev %s", name, quote(likelyInterface()))}
}

// likelyInterface names the first Ethernet interface that is up and has a routable address.
func likelyInterface() string {
	const macLength = 6
	interfaces, _ := net.Interfaces() // Without them, the user chooses.
	for _, ifi := range interfaces {
		if ifi.Flags&net.FlagRunning != 0 && len(ifi.HardwareAddr) == macLength && slices.ContainsFunc(addresses(&ifi), net.IP.IsGlobalUnicast) {
			return ifi.Name
		}
	}
	return "INTERFACE"
}

// addresses returns none for an interface that has just gone.
func addresses(ifi *net.Interface) (ips []net.IP) {
	addrs, _ := ifi.Addrs()
	for _, addr := range addrs {
		if prefix, ok := addr.(*net.IPNet); ok {
			ips = append(ips, prefix.IP)
		}
	}
	return ips
}

// connectionManager gives at most a warning, since verbs work without it.
func (e *exam) connectionManager(ctx context.Context) verdict {
	const consequence = "programs that connect through rdma_cm will fail"
	node, err := e.conn.RDMACM(ctx)
	if err != nil {
		return warningf("%v; %s", err, consequence).fixedBy("modprobe rdma_ucm")
	}
	const path = "/dev/infiniband/rdma_cm"
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return warningf("%v; %s", err, consequence).fixedBy(fixNode(path, splitNumber(node.Number), err)...)
	}
	defer file.Close()
	return okf("%s opens", path)
}
