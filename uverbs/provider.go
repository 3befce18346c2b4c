package uverbs

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/netlink"
)

func (f found) provider() (driver.Provider, error) {
	if f.err != nil {
		return nil, f.err
	}
	if f.ownProvider != nil {
		return f.ownProvider, nil
	}
	if provider := driver.Lookup(ioctl.Driver(f.Driver)); provider != nil {
		return provider, nil
	}
	if slices.Contains(driver.Provided, ioctl.Driver(f.Driver)) {
		return nil, fmt.Errorf("%w for %v; add import _ \"github.com/goverbs/goverbs/provider/%[2]v\"", ErrNoProvider, f.Driver)
	}
	var names []string
	for _, id := range driver.Provided {
		names = append(names, netlink.DriverID(id).String())
	}
	return nil, fmt.Errorf("%w for %v; there are providers for %s: %w", ErrNoProvider, f.Driver, enumerate(names, "and"), errors.ErrUnsupported)
}
