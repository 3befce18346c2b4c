// Package efa is the provider for Amazon's Elastic Fabric Adapter, which has UD and SRD
// and no connections. Importing it registers it with package uverbs:
//
//	import _ "github.com/goverbs/goverbs/provider/efa"
//
// It copies sends into the adapter's own memory, and rings its doorbells directly:
// posting and polling make no system call.
//
// It has been tested against the kernel's driver on a model of the adapter, and has
// not run on a physical one.
package efa

import (
	"fmt"
	"os"
	"runtime"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/mmio"
)

func init() { driver.Register(abi.RDMA_DRIVER_EFA, open) }

type device struct {
	driver.Plain
	kernel       *kernel.Context
	conservative bool
	context      abi.EFAIbvAllocUcontextResp
	limits       abi.EFAIbvExQueryDeviceResp
	qps          qpTable
	peers        peerTable
}

// The adapter's words are little-endian, as are those of every CPU that has the barriers.
func open(config driver.Config, start driver.Command) (driver.Device, error) {
	switch {
	case !mmio.Supported():
		return nil, driver.TheProvider.Lacks("memory barriers for " + runtime.GOARCH)
	case config.ABI != abi.EFA_UVERBS_ABI_VERSION:
		return nil, driver.TheProvider.Lacks(fmt.Sprint("efa's interface version ", config.ABI))
	}
	d := &device{kernel: config.Context, conservative: config.Conservative}
	d.qps.vacated.L = &d.qps.mu
	request := abi.EFAIbvAllocUcontextCmd{CompMask: abi.EFA_ALLOC_UCONTEXT_CMD_COMP_TX_BATCH | abi.EFA_ALLOC_UCONTEXT_CMD_COMP_MIN_SQ_WR}
	if _, err := start(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&d.context)}); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *device) has(capability uint32) bool { return d.limits.DeviceCaps&capability != 0 }

func (d *device) maxInline() int { return min(int(d.context.InlineBufSize), inlineSize) }

var encoded = driver.OperationsOf(driver.OpSend, driver.OpSendImm, driver.OpRead, driver.OpWrite, driver.OpWriteImm)

func (d *device) Query(query driver.Command) (driver.Capabilities, error) {
	_, err := query(kernel.DriverData{Out: abi.Bytes(&d.limits)})
	if err == nil && !d.has(abi.EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS) {
		err = driver.Lacker("the device, or a kernel before Linux 5.16,").Lacks("completion events")
	}
	features := driver.FeatureUD | driver.FeatureSRD | driver.FeatureImmediate | driver.FeatureIOVA
	if d.has(abi.EFA_QUERY_DEVICE_CAPS_RDMA_READ) {
		features |= driver.FeatureSRDRead
	}
	if d.has(abi.EFA_QUERY_DEVICE_CAPS_RDMA_WRITE) {
		features |= driver.FeatureSRDWrite
	}
	return driver.Capabilities{
		Transports: map[driver.QPType]driver.Operations{driver.UD: encoded, driver.SRD: encoded},
		Features:   features, MaxInline: d.maxInline(), MaxTransfer: d.limits.MaxRDMASize,
		Slotted: true, OneAHPerPeer: true, LastResort: true,
	}, err
}

func (*device) NewSRQ(driver.SRQConfig, driver.Command) (driver.SRQ, driver.Sizes, error) {
	return nil, driver.Sizes{}, driver.TheDevice.Lacks("shared receive queues")
}

// mappings are those of one queue.
type mappings struct {
	kernel *kernel.Context
	held   [][]byte
	// err is the first failure, after which nothing more is mapped.
	err error
}

// add maps whole pages, and returns the length bytes at offset within them.
func (m *mappings) add(key uint64, offset, length int, protection sys.Protection) []byte {
	if m.err != nil {
		return nil
	}
	end := offset + length
	memory, err := m.kernel.Map(key, end+(-end&(os.Getpagesize()-1)), protection)
	if m.err = err; err != nil {
		return nil
	}
	m.held = append(m.held, memory)
	return memory[offset:end]
}

func (m *mappings) doorbell(key uint64, offset uint32) (bell mmio.Doorbell) {
	if page := m.add(key, 0, os.Getpagesize(), sys.Write); page != nil {
		bell = mmio.Plain(page).Doorbell(int(offset))
	}
	return bell
}

func (m *mappings) free() {
	for _, memory := range m.held {
		m.kernel.Unmap(memory)
	}
	m.held = nil
}
