package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// exam is one run of the checks.
type exam struct {
	// only is the value of -d, until port has been taken off it.
	only    string
	port    int
	timeout time.Duration

	// conn is nil if netlink is forbidden.
	conn     *netlink.Conn
	devices  []uverbs.DeviceInfo
	netdevs  netdevs
	hasCM    bool
	findings []finding
}

var machine subject

const deviceClass = "/sys/class/infiniband"

// checkMachine fails only if it cannot do as asked. All else is a finding.
func (e *exam) checkMachine(ctx context.Context) (err error) {
	e.devices, err = uverbs.Devices()
	if err != nil {
		e.note(machine, checkModules, problemf("%v", err))
		return nil
	}
	chosen := e.devices
	if e.only != "" {
		info, port, err := adapter.Find(e.only)
		if err != nil {
			return fmt.Errorf("%q: %w; leave out -d to check the machine", e.only, cause(err))
		}
		chosen = []uverbs.DeviceInfo{info}
		e.only, _, _ = strings.Cut(e.only, "/")
		e.port = port
	}
	e.netdevs = listNetdevs()

	e.conn, err = adapter.DialNetlink(ctx)
	if err == nil {
		defer e.conn.Close()
	} else if len(e.devices) == 0 && (errors.Is(err, netlink.ErrNoRDMA) || isMissing(deviceClass)) {
		e.note(machine, checkModules, problemf("%v", netlink.ErrNoRDMA).fixedBy("modprobe ib_uverbs"))
		return nil
	}
	drivers := modules()
	e.note(machine, checkModules, drivers)
	if err != nil {
		e.note(machine, checkNetlink, warningf("devices come from sysfs, but package netlink and the commands res, stat, link and monitor will fail: %v", err))
	}
	if len(chosen) == 0 {
		// Soft-RoCE is no advice for a machine with an adapter.
		if !drivers.isProblem() {
			e.note(machine, checkDevices, e.noDevice(ctx))
		}
		return nil
	}
	manager := e.connectionManager(ctx)
	e.note(machine, checkCM, manager)
	e.hasCM = manager.Status == statusOK
	for _, info := range chosen {
		e.checkDevice(ctx, info)
	}
	return nil
}

func isMissing(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// modules looks for ConnectX adapters that have only their Ethernet driver.
func modules() verdict {
	if isMissing("/sys/module") {
		return okf("the kernel has RDMA; without /sys, an adapter that lacks its driver goes unnoticed")
	}
	const functions = "/sys/bus/pci/drivers/mlx5_core/*:*"
	// The patterns are well formed.
	adapters, _ := filepath.Glob(functions)
	withRDMA, _ := filepath.Glob(functions + "/infiniband/*")
	if isMissing("/sys/module/mlx5_ib") && len(adapters) > 0 && len(withRDMA) == 0 {
		return problemf("the adapter at %s has no RDMA driver", filepath.Base(adapters[0])).fixedBy("modprobe mlx5_ib")
	}
	return okf("the kernel has RDMA")
}

func (e *exam) noDevice(ctx context.Context) verdict {
	if e.isExclusive(ctx) {
		return problemf("devices are exclusive to a network namespace, and this one has none; move one in from the host").
			fixedBy("rdma dev set DEVICE netns NAMESPACE")
	}
	return problemf("there is no RDMA device; Soft-RoCE makes one of any Ethernet interface").fixedBy(e.addSoftRoCE(e.netdevs.likely())...)
}

func (e *exam) isExclusive(ctx context.Context) bool {
	if e.conn == nil {
		return false
	}
	system, err := e.conn.System(ctx)
	return err == nil && system.NamespaceMode == netlink.NamespaceExclusive
}

// connectionManager gives at most a warning, since verbs work without it.
func (e *exam) connectionManager(ctx context.Context) verdict {
	const consequence = "programs that connect through rdma_cm will fail"
	number, err := e.managerNumber(ctx)
	if err != nil {
		return warningf("%v; %s", err, consequence).fixedBy("modprobe rdma_ucm")
	}
	const path = "/dev/infiniband/rdma_cm"
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return warningf("%v; %s", err, consequence).fixedBy(fixNode(path, number, err)...)
	}
	defer file.Close()
	return okf("%s opens", path)
}

// managerNumber returns the number of the connection manager's node.
func (e *exam) managerNumber(ctx context.Context) (deviceNumber, error) {
	if e.conn == nil {
		return readNumber("/sys/class/misc/rdma_cm/dev")
	}
	node, err := e.conn.RDMACM(ctx)
	return splitNumber(node.Number), err
}
