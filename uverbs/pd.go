package uverbs

import (
	"maps"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/kernel"
)

// PD is a protection domain: its queues can use its regions, windows and address
// handles, and no others. It is safe for concurrent use.
type PD struct {
	res resource

	mu     sync.Mutex
	queues map[*workQueue]struct{}
}

// NewPD creates a protection domain.
func (d *Device) NewPD() (*PD, error) {
	pd := &PD{queues: map[*workQueue]struct{}{}}
	pd.res.init(d, pd, "PD")
	err := pd.res.create("create PD", func() error {
		return d.provider.NewPD(func(data kernel.DriverData) (err error) {
			pd.res.handle, err = d.kernel.AllocPD(data)
			return err
		})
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

func (pd *PD) shut()          {}
func (pd *PD) destroy() error { return pd.res.dev.kernel.DestroyPD(pd.res.handle) }
func (pd *PD) free()          {}

// permit says in one word where and how the data path may use an object: it is
// the token of its PD, and a bit for being writable. A closed object has none.
type permit uint64

const permitWrite permit = 1

func (pd *PD) permit() permit { return permit(pd.res.token) << 1 }

func (pd *PD) addQueues(queues ...*workQueue) {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	for _, q := range queues {
		pd.queues[q] = struct{}{}
	}
}

func (pd *PD) removeQueues(queues ...*workQueue) {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	for _, q := range queues {
		delete(pd.queues, q)
	}
}

// holdWhileQueued has every outstanding request that uses r hold it. The caller
// has withdrawn r's permit, so a post either was refused or is found here. This
// search is what spares the data path a reference count.
func (pd *PD) holdWhileQueued(r *resource) {
	pd.mu.Lock()
	queues := slices.Collect(maps.Keys(pd.queues))
	pd.mu.Unlock()
	for _, q := range queues {
		q.holdWhileQueued(r)
	}
}
