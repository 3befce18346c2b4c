package uverbs

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
)

func (f found) provider() (driver.Provider, error) {
	if f.err != nil {
		return nil, f.err
	}
	if virtual, _ := driver.LookupVirtual(f.Name); virtual.Provider != nil {
		return virtual.Provider, nil
	}
	if provider := driver.Lookup(ioctl.Driver(f.Driver)); provider != nil {
		return provider, nil
	}
	if f.Driver == abi.RDMA_DRIVER_MLX5 || f.Driver == abi.RDMA_DRIVER_RXE {
		return nil, fmt.Errorf("%w for %v; add import _ \"github.com/goverbs/goverbs/provider/%[2]v\"", ErrNoProvider, f.Driver)
	}
	return nil, fmt.Errorf("%w for %v; there are providers for mlx5 and rxe: %w", ErrNoProvider, f.Driver, errors.ErrUnsupported)
}
