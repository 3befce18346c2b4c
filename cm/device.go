package cm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/uverbs"
)

// sharedDevice is the open device that connections use by default. It counts
// nothing: each user has a PD, and the device closes itself after the last.
type sharedDevice struct {
	mu  sync.Mutex
	dev *uverbs.Device
}

// sharedDevices maps a device's index to its *sharedDevice. Names change,
// and GUIDs may be zero.
var sharedDevices sync.Map

// newSharedPD creates a PD on the shared device, which it opens if need be.
func (p place) newSharedPD() (*uverbs.PD, error) {
	entry, _ := sharedDevices.LoadOrStore(p.device.Index, &sharedDevice{})
	s := entry.(*sharedDevice)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dev != nil {
		// After a reset, an adapter fails its open handles but can be opened again.
		pd, err := s.dev.NewPD()
		if !errors.Is(err, os.ErrClosed) && !errors.Is(err, uverbs.ErrDeviceRemoved) {
			return pd, err
		}
	}
	dev, err := p.openDevice()
	if err != nil {
		return nil, err
	}
	defer dev.CloseWhenUnused()
	s.dev = dev
	return dev.NewPD()
}

// isOn reports whether a device may be p's. Without netlink, only GUIDs tell.
func (p place) isOn(d uverbs.DeviceInfo) bool {
	if d.Index == uverbs.UnknownIndex {
		return d.NodeGUID == p.device.GUID
	}
	return uint32(d.Index) == p.device.Index
}

func (p place) deviceName() (string, error) {
	if p.device.Name != "" {
		return p.device.Name, nil
	}
	devices, err := uverbs.Devices()
	if err != nil {
		return "", err
	}
	devices = slices.DeleteFunc(devices, func(d uverbs.DeviceInfo) bool { return !p.isOn(d) })
	switch len(devices) {
	case 0:
		return "", fmt.Errorf("%w has index %d in this network namespace", uverbs.ErrNoDevice, p.device.Index)
	case 1:
		return devices[0].Name, nil
	}
	// They have the same GUID.
	dev, err := uverbs.Open(p.local.Addr().String())
	if err != nil {
		return "", err
	}
	return dev.Name(), dev.Close()
}

func (p place) openDevice() (*uverbs.Device, error) {
	name, err := p.deviceName()
	if err != nil {
		return nil, err
	}
	dev, err := uverbs.Open(name)
	if err == nil && !p.isOn(dev.Info()) {
		return nil, errors.Join(fmt.Errorf("%w: device %d was renamed while it was being opened", uverbs.ErrNoDevice, p.device.Index), dev.Close())
	}
	return dev, err
}
