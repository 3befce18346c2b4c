package uverbs

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// PD is a protection domain: its queues can use its regions, windows and address
// handles, and no others. It is safe for concurrent use.
type PD struct {
	res      resource
	provider driver.PD
	uses     uses
	// scatters says that a queue with ScatterToCQE has been made from it.
	scatters atomic.Bool
	// peers has the handles that AHs share, on a device that wants one for each GID.
	peersMu sync.Mutex
	peers   map[GID]peerAH
}

// NewPD creates a protection domain.
func (d *Device) NewPD() (*PD, error) {
	pd := &PD{peers: map[GID]peerAH{}}
	pd.res.init(d, pd, "PD")
	err := pd.res.create("create PD", func() (err error) {
		pd.provider, err = d.provider.NewPD(pd.res.creating(func(data kernel.DriverData) (driver.Reply, error) {
			handle, err := d.kernel.AllocPD(data)
			return driver.Reply{Handle: handle}, err
		}))
		return err
	})
	if err != nil {
		return nil, err
	}
	return pd, nil
}

// Device returns the device that the domain was made from.
func (pd *PD) Device() *Device { return pd.res.dev }

// Close closes the domain. It returns [ErrInUse] while anything made from it is open.
func (pd *PD) Close() error { return pd.res.close() }

func (pd *PD) shut() {}
func (pd *PD) free() {}

func (pd *PD) destroy() error {
	for gid, peer := range pd.peers {
		if err := pd.res.dev.kernel.DestroyAH(peer.handle); err != nil {
			return err
		}
		delete(pd.peers, gid)
	}
	return pd.res.dev.kernel.DestroyPD(pd.res.handle)
}

// permit says in one word where and how the data path may use an object: it is
// the token of its PD, and bits for what it allows. A closed object has none.
type permit uint64

const (
	// permitWrite lets the device write. permitCPU says that the CPU can do what the device
	// may, and permitPinned that the device never has to wait for a page.
	permitWrite permit = 1 << iota
	permitCPU
	permitPinned
	permitRights = permitWrite | permitCPU | permitPinned
)

func (pd *PD) permit() permit { return permit(pd.res.token) << 3 }
