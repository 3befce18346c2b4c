package cm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// sharedDevice is the open device that connections use by default. It counts
// nothing: each user has a PD, and the device closes itself after the last.
type sharedDevice struct {
	mu  sync.Mutex
	dev *uverbs.Device
}

// sharedDevices maps a [netlink.DeviceIndex] to its *sharedDevice. Names change,
// and GUIDs may be zero.
var sharedDevices sync.Map

// newSharedPD creates a PD on the shared device, which it opens if need be.
func newSharedPD(index netlink.DeviceIndex) (*uverbs.PD, error) {
	entry, _ := sharedDevices.LoadOrStore(index, &sharedDevice{})
	s := entry.(*sharedDevice)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dev != nil {
		// A device that was taken from its users can be there to open again.
		if pd, err := s.dev.NewPD(); !errors.Is(err, os.ErrClosed) && !errors.Is(err, uverbs.ErrDeviceRemoved) {
			return pd, err
		}
	}
	dev, err := openByIndex(index)
	if err != nil {
		return nil, err
	}
	defer dev.CloseWhenUnused()
	s.dev = dev
	return dev.NewPD()
}

func findDevice(index netlink.DeviceIndex) (name string, err error) {
	devices, err := uverbs.Devices()
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(devices, func(d uverbs.DeviceInfo) bool { return d.Index == index })
	if i < 0 {
		return "", fmt.Errorf("%w has index %d in this network namespace", uverbs.ErrNoDevice, index)
	}
	return devices[i].Name, nil
}

func openByIndex(index netlink.DeviceIndex) (*uverbs.Device, error) {
	name, err := findDevice(index)
	if err != nil {
		return nil, err
	}
	dev, err := uverbs.Open(name)
	if err == nil && !isDevice(dev, index) {
		return nil, errors.Join(fmt.Errorf("%w: device %d was renamed while it was being opened", uverbs.ErrNoDevice, index), dev.Close())
	}
	return dev, err
}

// isDevice is false for a simulated device, which has no node.
func isDevice(dev *uverbs.Device, index netlink.DeviceIndex) bool {
	return dev.Info().Index == index && dev.Info().Node != ""
}
