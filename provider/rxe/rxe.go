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
	driver.Plain
	kernel *kernel.Context
}

func open(config driver.Config, start driver.Command) (driver.Device, error) {
	if config.ABI != abiVersion {
		return nil, driver.TheProvider.Lacks(fmt.Sprint("rxe's interface version ", config.ABI))
	}
	if err := start.Bare(); err != nil {
		return nil, err
	}
	return &device{kernel: config.Context}, nil
}

// supported has the features that work here if the kernel reports them.
const supported = driver.FeatureAtomics | driver.FeatureGlobalAtomics | driver.FeatureAtomicWrite | driver.FeatureFlush |
	driver.FeatureFlushPersistent | driver.FeatureSRQ | driver.FeatureWindowType1 | driver.FeatureWindowType2 | driver.FeatureMulticast

var lackers = map[driver.Features]driver.Lacker{
	driver.FeatureAtomicWrite: driver.KernelBefore("6.2"),
	driver.FeatureFlush:       driver.KernelBefore("6.2"), driver.FeatureFlushPersistent: driver.KernelBefore("6.2"),
	driver.FeatureDMABuf: driver.TheDevice,
	// __rxe_odp_mr_copy in sw/rxe/rxe_odp.c ignores where in a page a packet belongs, and reports success.
	driver.FeatureOnDemand: "Soft-RoCE, whose paging from Linux 6.15 on misplaces bytes,",
}

func (*device) Query(query driver.Command) (driver.Capabilities, error) {
	reply, err := query(kernel.DriverData{})
	// The driver of Linux 5.10 leaves a remote access error unanswered, and can stall a
	// QP that was reset. Distributions backport it, so its age shows only in its
	// features, and windows are the first that came later.
	if err == nil && reply.Features&driver.FeatureWindowType1 == 0 {
		err = fmt.Errorf("this kernel's Soft-RoCE is too old; goverbs needs that of Linux 5.14 or later: %w", errors.ErrUnsupported)
	}
	return driver.Capabilities{
		Transports: map[driver.QPType]driver.Operations{
			driver.RC: encoded, driver.UC: encoded &^ driver.OperationsOf(driver.OpLocalInvalidate), driver.UD: encoded,
		},
		Features: reply.Features&supported | driver.Classic | driver.FeatureStateSQD, Lackers: lackers, MaxInline: maxInline,
	}, err
}

func (*device) NewAH(_ driver.AHConfig, create driver.Command) (driver.Address, error) {
	var response abi.RxeCreateAHResp
	if _, err := create(kernel.DriverData{Out: abi.Bytes(&response)}); err != nil {
		return driver.Address{}, err
	}
	if response.AHNum == 0 {
		return driver.Address{}, driver.KernelBefore("5.16").Lacks("address handles on rxe")
	}
	return driver.Address{uint64(response.AHNum)}, nil
}

// ahNumber returns the kernel's number for an address handle.
func ahNumber(address *driver.Address) uint32 { return uint32(address[0]) }
