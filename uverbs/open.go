package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/netlink"
)

// Open opens a device, given one of these:
//
//   - Its name, such as "mlx5_0". That counts first.
//   - One of its addresses, in any form that [ParseGID] reads. QPs and paths then
//     use that address and its port by default.
//   - A network interface: a port's own, or a VLAN, bond or macvlan above it. QPs and
//     paths then use that interface's addresses and their port by default.
//   - "", for the first usable device that has an active port. It prefers one with
//     a routable address in this network namespace, and then one with a link-local one.
//     One that lacks [FeatureConnect] comes last.
func Open(name string) (*Device, error) { return OpenWithOptions(name, OpenOptions{}) }

// OpenWithOptions is [Open] with options.
func OpenWithOptions(name string, options OpenOptions) (*Device, error) {
	refuse := func(err error) (*Device, error) { return nil, &Error{Op: "open", Device: name, Err: err} }
	options, err := options.withEnvironment()
	if err != nil {
		return refuse(err)
	}
	if virtual, ok := driver.LookupVirtual(name); ok {
		info := DeviceInfo{Name: name, Index: netlink.DeviceIndex(virtual.Index), Ports: virtual.Ports, Driver: netlink.DriverID(virtual.Driver)}
		return open(found{DeviceInfo: info, abi: virtual.ABI, open: virtual.Open, ownProvider: virtual.Provider}, options)
	}
	devices, err := discover()
	switch {
	case errors.Is(err, netlink.ErrNoRDMA), errors.Is(err, errors.ErrUnsupported):
		return refuse(fmt.Errorf("%w: %w", ErrNoDevice, err))
	case err != nil:
		return refuse(err)
	case len(devices) == 0:
		return refuse(noDevices())
	case name == "":
		return openBest(devices, options)
	}
	if i := slices.IndexFunc(devices, func(f found) bool { return f.Name == name }); i >= 0 {
		return open(devices[i], options)
	}
	t, err := parseTarget(name)
	if errors.Is(err, errUnknownName) {
		err = fmt.Errorf("%w or network interface of that name; there is %s%s", ErrNoDevice, deviceNames(devices), exclusiveHint())
	}
	if err != nil {
		return refuse(err)
	}
	return t.open(devices, options)
}

func noDevices() error {
	if hint := exclusiveHint(); hint != "" {
		return fmt.Errorf("%w in this network namespace%s", ErrNoDevice, hint)
	}
	return fmt.Errorf("%w: the kernel lists none; for Soft-RoCE, run `rdma link add rxe0 type rxe netdev INTERFACE`", ErrNoDevice)
}

// openBest prefers the reason why a device could not be opened to the
// observation that the others are down. A missing node is the reason only if all
// are missing: a container is not meant to use the devices that it was not given.
func openBest(devices []found, options OpenOptions) (*Device, error) {
	var (
		best             *Device
		bestReach        reach
		refusal, missing error
		down             []found
	)
	for _, f := range devices {
		d, err := open(f, options)
		switch {
		case errors.Is(err, errNotPassedIn):
			missing = firstError(missing, err)
			continue
		case err != nil:
			refusal = firstError(refusal, err)
			continue
		}
		r := d.settleOnBestPort()
		if d.caps.LastResort {
			r = min(r, lastResort)
		}
		switch {
		case r > bestReach:
			best, d, bestReach = d, best, r
		case !slices.ContainsFunc(d.ports, Port.active):
			down = append(down, f)
		case r == portDown:
			refusal = firstError(refusal, d.fail("open", errRoCEOff))
		}
		discard(d)
		if bestReach == routable {
			break
		}
	}
	switch {
	case best != nil:
		return best, nil
	case refusal != nil:
		return nil, refusal
	case len(down) == 0:
		return nil, missing
	}
	return nil, &Error{Op: "open", Err: fmt.Errorf("%w has an active port; there is %s", ErrNoDevice, deviceNames(down))}
}

// discard closes a device, if there is one, that was opened only for a look.
func discard(d *Device) {
	if d != nil {
		_ = d.Close() // Nothing was made from it.
	}
}

func deviceNames(devices []found) string {
	names := make([]string, len(devices))
	for i, device := range devices {
		names[i] = printable(device.Name)
	}
	return strings.Join(names, ", ")
}
