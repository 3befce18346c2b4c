// Package rxe is the provider for Soft-RoCE, the kernel's RDMA over any Ethernet
// interface. Importing it registers it with package uverbs:
//
//	import _ "github.com/goverbs/goverbs/provider/rxe"
//
// Requests and completions pass through rings shared with the kernel. A batch of
// sends costs one system call; posting receives and polling cost none.
package rxe

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

func init() { driver.Register(abi.RDMA_DRIVER_RXE, open) }

// From the kernel's sw/rxe/rxe.h and rxe_param.h.
const (
	abiVersion = 2
	maxInline  = 512
)

type device struct {
	kernel *kernel.Context
	// sharers has each QP with a shared receive queue, by its number.
	sharersMu sync.RWMutex
	sharers   map[driver.QPN]*qp
}

func open(config driver.Config, start driver.Command) (driver.Device, error) {
	if config.ABI != abiVersion {
		return nil, fmt.Errorf("rxe interface version %d, not %d: %w", config.ABI, abiVersion, errors.ErrUnsupported)
	}
	if err := start(kernel.DriverData{}); err != nil {
		return nil, err
	}
	return &device{kernel: config.Context, sharers: map[driver.QPN]*qp{}}, nil
}

func (*device) Capabilities() driver.Capabilities {
	return driver.Capabilities{MaxInline: maxInline, DrainState: true}
}

func (*device) NewPD(create driver.Command) error { return create(kernel.DriverData{}) }

func (*device) NewAH(_ driver.AHConfig, create driver.Command) (driver.Address, error) {
	var response abi.RxeCreateAHResp
	if err := create(kernel.DriverData{Out: abi.Bytes(&response)}); err != nil {
		return driver.Address{}, err
	}
	if response.AHNum == 0 {
		return driver.Address{}, fmt.Errorf("address handles on rxe need Linux 5.16: %w", errors.ErrUnsupported)
	}
	return driver.Address{uint64(response.AHNum)}, nil
}

// ahNumber returns the kernel's number for an address handle.
func ahNumber(address *driver.Address) uint32 { return uint32(address[0]) }

// Time is never called: rxe has no clock.
func (*device) Time(driver.Clock, uint64) time.Time { return time.Time{} }

func (*device) Close() {}
