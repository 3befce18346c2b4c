package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"weak"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// NewPD creates a PD on a shared device before there is any peer, so that memory can
// be registered and queues made first. The device is given by one of its IP addresses,
// or otherwise as to [uverbs.Open]. Its [uverbs.PD.Device] is the one that connections
// use for as long as the PD is open. Close the PD, and not the device.
func NewPD(device string) (*uverbs.PD, error) {
	var pd *uverbs.PD
	name, err := nameOf(device)
	if err == nil {
		pd, err = newNamedPD(name)
	}
	return pd, fail("open device", device, err)
}

// nameOf leaves an address to the connection manager, whose choice is what counts.
func nameOf(device string) (string, error) {
	addr, notAddress := netip.ParseAddr(device)
	if notAddress != nil {
		return device, nil //nolint:nilerr // It is a name.
	}
	id, err := bindOne(cmid.Connected, netip.AddrPortFrom(addr, 0), Options{})
	if err != nil {
		return "", err
	}
	defer id.Close()
	p, err := locate(id)
	if err != nil {
		return "", err
	}
	d, err := p.findDevice()
	return d.Name, err
}

func newNamedPD(name string) (*uverbs.PD, error) {
	// One that was opened by an interface prefers its addresses, so it cannot be shared.
	probe, err := uverbs.Open(name)
	if err != nil {
		return nil, err
	}
	defer probe.Close()
	return sharedFor(probe.Info()).newPD(func() (*uverbs.Device, error) { return uverbs.Open(probe.Name()) })
}

// sharedDevice is the open device that connections use by default. It counts
// nothing: each user has a PD, and the device closes itself after the last.
type sharedDevice struct {
	mu sync.Mutex
	// dev is kept alive by package uverbs while it is open.
	dev weak.Pointer[uverbs.Device]
}

// sharedDevices maps a device's index to its *sharedDevice. Names change, and GUIDs
// may be zero. Without netlink only the connection manager tells an index, so the
// path of the device's node is a key too.
var sharedDevices sync.Map

func sharedFor(d uverbs.DeviceInfo) *sharedDevice {
	var key any = uint32(d.Index)
	if d.Index == uverbs.UnknownIndex {
		key = d.Node
	}
	entry, _ := sharedDevices.LoadOrStore(key, &sharedDevice{})
	return entry.(*sharedDevice)
}

// newSharedPD creates a PD on the shared device, which it opens if need be.
func (p place) newSharedPD() (*uverbs.PD, error) {
	entry, known := sharedDevices.Load(p.device.Index)
	if !known {
		d, err := p.findDevice()
		if err != nil {
			return nil, err
		}
		entry, _ = sharedDevices.LoadOrStore(p.device.Index, sharedFor(d))
	}
	return entry.(*sharedDevice).newPD(p.openDevice)
}

func (s *sharedDevice) newPD(open func() (*uverbs.Device, error)) (*uverbs.PD, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if dev := s.dev.Value(); dev != nil {
		// After a reset, an adapter fails its open handles but can be opened again.
		pd, err := dev.NewPD()
		if !errors.Is(err, os.ErrClosed) && !errors.Is(err, uverbs.ErrDeviceRemoved) {
			return pd, err
		}
	}
	dev, err := open()
	if err != nil {
		return nil, err
	}
	defer dev.CloseWhenUnused()
	s.dev = weak.Make(dev)
	return dev.NewPD()
}

// isOn reports whether a device may be p's. Without netlink, only GUIDs tell.
func (p place) isOn(d uverbs.DeviceInfo) bool {
	if d.Index == uverbs.UnknownIndex {
		return d.NodeGUID == p.device.GUID
	}
	return uint32(d.Index) == p.device.Index
}

func (p place) findDevice() (none uverbs.DeviceInfo, _ error) {
	if p.device.Name != "" {
		return uverbs.DeviceInfo{Name: p.device.Name, Index: netlink.DeviceIndex(p.device.Index)}, nil
	}
	devices, err := uverbs.Devices()
	if err != nil {
		return none, err
	}
	devices = slices.DeleteFunc(devices, func(d uverbs.DeviceInfo) bool { return !p.isOn(d) })
	switch len(devices) {
	case 0:
		return none, fmt.Errorf("%w has index %d in this network namespace", uverbs.ErrNoDevice, p.device.Index)
	case 1:
		return devices[0], nil
	}
	// They have the same GUID.
	dev, err := uverbs.Open(p.local.Addr().String())
	if err != nil {
		return none, err
	}
	return dev.Info(), dev.Close()
}

func (p place) openDevice() (*uverbs.Device, error) {
	d, err := p.findDevice()
	if err != nil {
		return nil, err
	}
	dev, err := uverbs.Open(d.Name)
	if err == nil && !p.isOn(dev.Info()) {
		return nil, errors.Join(fmt.Errorf("%w: device %d was renamed while it was being opened", uverbs.ErrNoDevice, p.device.Index), dev.Close())
	}
	return dev, err
}
