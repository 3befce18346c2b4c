package engine

import "fmt"

// pd is a protection domain.
type pd struct {
	ahs   map[GID]*ah
	users int // QPs and regions
}

// ah is an address handle. A domain has one for each destination, however often
// it was created.
type ah struct {
	number  uint32
	pd      *pd
	gid     GID
	creates int
	// answered is whether the destination has ever acknowledged a request.
	answered bool
}

// AllocPD returns the number of a new protection domain.
func (d *Device) AllocPD() (uint32, error) {
	d.lock()
	defer d.unlock()
	return d.pds.add(&pd{ahs: make(map[GID]*ah)})
}

// FreePD releases a protection domain.
func (d *Device) FreePD(number uint32) error {
	d.lock()
	defer d.unlock()
	p, err := d.pds.get(number)
	if err != nil {
		return err
	}
	if p.users > 0 || len(p.ahs) > 0 {
		return ErrInUse
	}
	d.pds.remove(number)
	return nil
}

// CreateAH returns the number of a domain's handle for a device of the fabric.
func (d *Device) CreateAH(domain uint32, gid GID) (uint32, error) {
	d.lock()
	defer d.unlock()
	p, err := d.pds.get(domain)
	if err != nil {
		return 0, err
	}
	if d.fabric.find(gid) == nil {
		return 0, fmt.Errorf("%w: no device has GID %x", ErrParameter, gid)
	}
	a := p.ahs[gid]
	if a == nil {
		a = &ah{pd: p, gid: gid}
		if a.number, err = d.ahs.add(a); err != nil {
			return 0, err
		}
		p.ahs[gid] = a
	}
	a.creates++
	return a.number, nil
}

// DestroyAH undoes one CreateAH. Whatever is in flight with that number is
// flushed, even if another CreateAH keeps the number alive.
func (d *Device) DestroyAH(domain, number uint32) error {
	d.lock()
	defer d.unlock()
	a, err := d.ahs.get(number)
	if err != nil {
		return err
	}
	if a.pd != d.pds.find(domain) {
		return fmt.Errorf("%w: address handle %#x is not in PD %#x", ErrParameter, number, domain)
	}
	for _, q := range d.qps.slots {
		if q.object.pd == a.pd {
			q.object.flushSends(func(r *request) bool { return r.ah() == number })
		}
	}
	if a.creates--; a.creates == 0 {
		delete(a.pd.ahs, a.gid)
		d.ahs.remove(number)
	}
	return nil
}
