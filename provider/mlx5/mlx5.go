// Package mlx5 is the provider for NVIDIA (Mellanox) adapters from ConnectX-4 on.
// Importing it registers it with package uverbs:
//
//	import _ "github.com/goverbs/goverbs/provider/mlx5"
//
// It writes work requests into rings that the adapter reads, and rings its
// doorbell directly: posting and polling make no system call.
//
// It has been tested against the kernel's drivers on a model of the adapter,
// and has not run on a physical one.
package mlx5

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/mmio"
)

func init() { driver.Register(abi.RDMA_DRIVER_MLX5, open) }

// cqeVersion 1 makes completions carry an index of our choosing, not a QP number.
const cqeVersion = 1

type device struct {
	driver.Plain
	kernel              *kernel.Context
	limits              abi.Mlx5AllocUcontextResp
	conservative        bool
	oldKernel, noDMABuf bool
	uars                uars
	records             recordPool
	clock               clock
	scatterers          scatterers
}

func open(config driver.Config, start driver.Command) (driver.Device, error) {
	switch {
	case !mmio.Supported() && !config.Coherent:
		return nil, driver.TheProvider.Lacks("memory barriers for " + runtime.GOARCH)
	case config.ABI != abi.MLX5_IB_UVERBS_ABI_VERSION:
		return nil, driver.TheProvider.Lacks(fmt.Sprint("mlx5's interface version ", config.ABI))
	}
	d := &device{kernel: config.Context, conservative: config.Conservative}
	request := abi.Mlx5AllocUcontextReqV2{
		// With dynamic UARs the kernel allocates none of these, but checks the count.
		TotalNumBfregs: registersPerUAR,
		MaxCQEVersion:  cqeVersion,
		LibCaps:        abi.MLX5_LIB_CAP_4K_UAR | abi.MLX5_LIB_CAP_DYN_UAR,
	}
	if _, err := start(kernel.DriverData{In: abi.Bytes(&request), Out: abi.Bytes(&d.limits)}); err != nil {
		return nil, err
	}
	if d.limits.CQEVersion != cqeVersion {
		return nil, driver.TheDevice.Lacks(fmt.Sprintf("completion format %d, which newer firmware has", cqeVersion))
	}
	d.uars.init(config.Context, &d.limits, config.Conservative)
	d.records.kernel, d.records.stride = config.Context, max(int(d.limits.CacheLineSize), blockSize)
	if d.limits.ClockInfoVersions&(1<<abi.MLX5_IB_CLOCK_INFO_V1) != 0 {
		d.clock.open(config.Context)
	}
	d.scatterers.shifts = map[uint32]uint64{}
	err := config.Context.ProbeDMABuf()
	d.oldKernel, d.noDMABuf = errors.Is(err, syscall.EPROTONOSUPPORT), errors.Is(err, syscall.EOPNOTSUPP)
	return d, nil
}

func (d *device) has(feature uint32) bool { return d.limits.CompMask&feature != 0 }

func (*device) NewPD(create driver.Command) (driver.PD, error) {
	var response abi.Mlx5AllocPDResp
	_, err := create(kernel.DriverData{Out: abi.Bytes(&response)})
	return driver.PD(response.Pdn), err
}

func (d *device) Close() {
	d.uars.close()
	d.kernel.Unmap(d.clock.page)
}
