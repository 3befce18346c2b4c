package engine

import "fmt"

// DCTConfig describes a DC target. It is born ready to receive, and has no transitions.
type DCTConfig struct {
	// Attr gives its PD, rights, MTU and RNR timer, and of the path the port, P_Key and GID index.
	Attr               QPAttr
	Key                uint64 // what an initiator must present
	SRQ, CQ, UserIndex uint32
	ScatterReceive     int // as in [QPConfig]
}

// CreateDCT returns the new target's number, which is among those of QPs.
func (d *Device) CreateDCT(config DCTConfig) (uint32, error) {
	d.lock()
	defer d.unlock()
	q := d.newQP(QPConfig{Transport: DCT, SRQ: config.SRQ, ReceiveCQ: config.CQ, UserIndex: config.UserIndex, ScatterReceive: config.ScatterReceive})
	q.state, q.attr, q.accessKey = StateRTR, config.Attr, config.Key
	// No one connection is established, so there is no event for it.
	q.established = true
	if config.SRQ == 0 || config.Attr.Path.GIDIndex >= GIDTableSize {
		return 0, fmt.Errorf("%w: DC target with SRQ %#x and GID index %d", ErrParameter, config.SRQ, config.Attr.Path.GIDIndex)
	}
	if err := q.checkAttr(StateRTR, q.attr); err != nil {
		return 0, err
	}
	return q.register()
}

// DrainDCT stops a target from taking requests. [Device.DestroyQP] requires that.
func (d *Device) DrainDCT(number uint32) error {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	if err != nil {
		return err
	}
	if q.Transport != DCT {
		return fmt.Errorf("%w: %#x is no DC target", ErrNoObject, number)
	}
	q.state = StateError
	q.touch()
	q.releaseCompletions()
	d.raise(EventDCTDrained, number)
	return nil
}

// sendDynamic carries an initiator's request to the target that its WQE names.
func (q *qp) sendDynamic(m *message, av []byte) syndrome {
	m.path, q.target = decodeAV(av), avQP.Uint32(av)
	from := q.port()
	to := from.route(&m.path)
	if to == nil {
		return unanswered
	}
	target := to.find(q.target)
	if !target.accepts(to, q) || !from.carries(to, min(m.length, uint64(q.attr.MTU))) || q.dev.interfere(m) ||
		target.accessKey != avAccessKey.Get(av) ||
		from.global(&m.path) && to.source(&target.attr.Path).empty() { // It answers from that address.
		return unanswered
	}
	return target.respond(m)
}
