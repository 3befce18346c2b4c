package engine

import "fmt"

// domain is an XRC domain: the SRQs that the XRC QPs in it may deliver to.
type domain struct{ users int }

// AllocXRCD returns the number of a new XRC domain.
func (d *Device) AllocXRCD() (uint32, error) {
	d.lock()
	defer d.unlock()
	return d.domains.add(new(domain))
}

// FreeXRCD releases a domain that has no QPs or SRQs.
func (d *Device) FreeXRCD(number uint32) error {
	d.lock()
	defer d.unlock()
	if x := d.domains.objects[number]; x != nil && x.users > 0 {
		return ErrInUse
	}
	return d.domains.remove(number)
}

// linkXRC gives an XRC SRQ what a QP would otherwise bring to its receives.
func (s *srq) linkXRC(d *Device) (err error) {
	if s.XRCD == 0 {
		if s.CQ != 0 {
			return fmt.Errorf("%w: only an SRQ in an XRC domain has a CQ", ErrParameter)
		}
		return nil
	}
	if s.domain, err = d.domains.get(s.XRCD); err != nil {
		return err
	}
	s.cq, err = d.cqs.get(s.CQ)
	return err
}

func (s *srq) countUses(delta int) {
	if s.domain != nil {
		s.domain.users += delta
		s.cq.users += delta
	}
}

// admit decides which SRQ and protection domain serve m. An XRC request names an SRQ
// whatever its opcode, and that must be in the responder's domain.
func (q *qp) admit(m *message) bool {
	m.srq, m.pd = q.srq, q.attr.PD
	if q.Transport != XRC {
		return true
	}
	s := q.dev.srqs.objects[m.srqNumber]
	if s == nil || s.domain != q.domain {
		return false
	}
	m.srq, m.pd = s, s.PD
	return true
}

// inbox returns the CQ in which a receive completes, and the index that it bears there.
func (q *qp) inbox(r receive) (*cq, uint32) {
	if q.Transport == XRC {
		return r.srq.cq, r.srq.UserIndex
	}
	return q.receiveCQ, q.UserIndex
}
