package uverbs

import (
	"errors"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// AH is an address handle: a resolved [Path] for datagrams and DC. It is safe for
// concurrent use.
type AH struct {
	// address comes first: providers see a *AH as a *driver.Address.
	address driver.Address
	permit  atomicPermit
	pd      *PD
	tag     tag
	res     resource
}

// peerAH is the kernel's handle behind all of a PD's AHs for one GID.
type peerAH struct {
	handle  kernel.Handle
	address driver.Address
}

// NewAH creates an address handle. On RoCE it may block for a second while the
// kernel looks for the destination's MAC address.
func (pd *PD) NewAH(path Path) (*AH, error) {
	d := pd.res.dev
	ah := &AH{pd: pd}
	ah.res.init(d, ah, "address handle", &pd.res)
	ah.permit.Store(uint64(pd.permit()))
	err := ah.res.create("create address handle", func() error {
		port, err := d.choosePort(path.Port)
		if err != nil {
			return err
		}
		route, err := d.resolve(path, port)
		if err != nil {
			return err
		}
		if d.caps.OneAHPerPeer {
			err = ah.share(route)
		} else {
			err = ah.create(route)
		}
		if err == nil {
			ah.tag = pd.uses.newTag()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return ah, nil
}

func (ah *AH) create(route route) (err error) {
	d, pd := ah.res.dev, ah.pd
	config := driver.AHConfig{PD: pd.provider, Attr: route.attr, Ethernet: route.ethernet, RoCEv2: route.source.Type == GIDTypeRoCEv2}
	ah.address, err = d.provider.NewAH(config, ah.res.creating(func(data kernel.DriverData) (driver.Reply, error) {
		handle, err := d.kernel.CreateAH(pd.res.handle, route.attr, data)
		return driver.Reply{Handle: handle}, route.explain(err)
	}))
	return err
}

// share leaves the kernel's handle to the PD. Completions name senders by its number,
// which must not pass to another peer while one may be waiting.
func (ah *AH) share(route route) error {
	pd, gid := ah.pd, GID(route.attr.GRH.DGID)
	pd.peersMu.Lock()
	defer pd.peersMu.Unlock()
	if _, known := pd.peers[gid]; !known {
		if err := ah.create(route); err != nil {
			return err
		}
		pd.peers[gid] = peerAH{ah.res.handle, ah.address}
	}
	ah.address, ah.res.inKernel = pd.peers[gid].address, false
	return nil
}

// Close closes the handle. It may follow a post at once: requests that use the
// handle keep what they need until they complete.
func (ah *AH) Close() error {
	if err := ah.res.close(); !errors.Is(err, ErrInUse) {
		return err
	}
	return nil
}

func (ah *AH) shut() {
	ah.permit.Store(0)
	ah.pd.uses.holdWhileQueued(&ah.res, ah.tag)
}

func (ah *AH) destroy() error { return ah.res.dev.kernel.DestroyAH(ah.res.handle) }

func (ah *AH) free() { ah.pd.uses.freeTag(ah.tag) }

// Destination is where a datagram or a DC request goes. Whoever made the AH closes it.
type Destination struct {
	_  struct{}
	AH *AH
	QP QPN
	// QKey is for a UD or SRD QP, and DCKey for a DC target.
	QKey  QKey
	DCKey DCKey
}
