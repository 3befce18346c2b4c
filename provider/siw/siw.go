// Package siw is the provider for Soft-iWARP, the kernel's RDMA over TCP on any network
// interface. Importing it registers it with package uverbs:
//
//	import _ "github.com/goverbs/goverbs/provider/siw"
//
// It has only RC, which package cm connects. Requests and completions pass through rings
// shared with the kernel. A batch of sends costs at most one system call; posting
// receives, polling and arming cost none.
package siw

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

func init() { driver.Register(abi.RDMA_DRIVER_SIW, open) }

type device struct {
	driver.Plain
	kernel *kernel.Context
	// qps lets a CQ find the QP of a completion.
	qps driver.Table[qp]
}

func open(config driver.Config, start driver.Command) (driver.Device, error) {
	if config.ABI != abi.SIW_ABI_VERSION {
		return nil, driver.TheProvider.Lacks(fmt.Sprint("siw's interface version ", config.ABI))
	}
	if _, err := start(kernel.DriverData{Out: abi.Bytes(&abi.SIWUrespAllocCtx{})}); err != nil {
		return nil, err
	}
	return &device{kernel: config.Context}, nil
}

var lackers = map[driver.Features]driver.Lacker{driver.FeatureConnect: "iWARP", driver.FeatureImmediate: "iWARP"}

func (*device) Query(query driver.Command) (driver.Capabilities, error) {
	return driver.Capabilities{
		Transports: map[driver.QPType]driver.Operations{driver.RC: encoded},
		Features:   driver.FeatureRC | driver.FeatureSRQ | driver.FeatureOverrun, Lackers: lackers,
		MaxInline: maxInline, IWARP: true, LastResort: true,
	}, query.Bare()
}

func (*device) NewMR(_ driver.MRConfig, create driver.Command) (driver.Region, error) {
	reply, err := create(kernel.DriverData{In: abi.Bytes(&abi.SIWUreqRegMR{}), Out: abi.Bytes(&abi.SIWUrespRegMR{})})
	return driver.Region{LKey: reply.LKey}, err
}

func (*device) NewAH(driver.AHConfig, driver.Command) (driver.Address, error) {
	return driver.Address{}, driver.TheDevice.Lacks("address handles")
}
