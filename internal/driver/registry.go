package driver

import (
	"sync"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
)

// Provided has the kernel drivers for which this module has a provider, in the
// package named after each. It tells a missing import from a missing provider.
var Provided = []ioctl.Driver{abi.RDMA_DRIVER_MLX5, abi.RDMA_DRIVER_RXE, abi.RDMA_DRIVER_EFA, abi.RDMA_DRIVER_SIW}

// OnBus has the RDMA driver that goes with a bus's driver, for a process that has only sysfs to ask.
var OnBus = map[string]ioctl.Driver{"mlx5_core": abi.RDMA_DRIVER_MLX5, "efa": abi.RDMA_DRIVER_EFA}

var (
	providersMu sync.Mutex
	providers   = map[ioctl.Driver]Provider{}
)

// Register makes p the provider for the devices of a kernel driver.
func Register(id ioctl.Driver, p Provider) {
	providersMu.Lock()
	defer providersMu.Unlock()
	providers[id] = p
}

// Lookup returns the provider for a kernel driver, or nil.
func Lookup(id ioctl.Driver) Provider {
	providersMu.Lock()
	defer providersMu.Unlock()
	return providers[id]
}
