package cm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/cmid"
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
func newSharedPD(device cmid.Device) (*uverbs.PD, error) {
	entry, _ := sharedDevices.LoadOrStore(device.Index, &sharedDevice{})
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
	dev, err := openDevice(device)
	if err != nil {
		return nil, err
	}
	defer dev.CloseWhenUnused()
	s.dev = dev
	return dev.NewPD()
}

func findDevice(device cmid.Device) (name string, err error) {
	if device.Name != "" {
		return device.Name, nil
	}
	devices, err := uverbs.Devices()
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(devices, func(d uverbs.DeviceInfo) bool { return uint32(d.Index) == device.Index })
	if i < 0 {
		return "", fmt.Errorf("%w has index %d in this network namespace", uverbs.ErrNoDevice, device.Index)
	}
	return devices[i].Name, nil
}

func openDevice(device cmid.Device) (*uverbs.Device, error) {
	name, err := findDevice(device)
	if err != nil {
		return nil, err
	}
	dev, err := uverbs.Open(name)
	if err == nil && !isDevice(dev, device) {
		return nil, errors.Join(fmt.Errorf("%w: device %d was renamed while it was being opened", uverbs.ErrNoDevice, device.Index), dev.Close())
	}
	return dev, err
}

func isDevice(dev *uverbs.Device, device cmid.Device) bool {
	return uint32(dev.Info().Index) == device.Index
}
