package engine

import (
	"fmt"
	"slices"
)

// Rule is an entry of a flow table. A frame that it matches goes to all its receivers
// and tables, and so nowhere if it has none.
type Rule struct {
	Value, Mask Headers
	Tag         uint32 // stands in its completions where a QP's number would
	Receivers   []Receiver
	Tables      []uint32
}

// Receiver is a way into an Ethernet receive queue (a TIR).
type Receiver struct {
	Queue uint32
	// It takes frames sent from its own transport domain only if it says so.
	TransportDomain          uint32
	OwnUnicast, OwnMulticast bool
}

type flowTable struct {
	level   int
	miss    uint32   // the table for frames that match nothing, or zero
	indices []uint32 // of the rules, ascending
	rules   []Rule
}

// CreateFlowTable returns a new table's number. It can pass frames only to tables of a higher level.
func (d *Device) CreateFlowTable(level int, miss uint32) (uint32, error) {
	d.lock()
	defer d.unlock()
	t := &flowTable{level: level, miss: miss}
	if err := d.checkOnward(t, miss); err != nil {
		return 0, err
	}
	return d.flows.add(t)
}

// checkOnward is what keeps a frame from going round for ever.
func (d *Device) checkOnward(from *flowTable, numbers ...uint32) error {
	for _, number := range numbers {
		if to := d.flows.objects[number]; number != 0 && (to == nil || to.level <= from.level) {
			return fmt.Errorf("%w: flow table %#x does not follow level %d", ErrParameter, number, from.level)
		}
	}
	return nil
}

func (d *Device) withFlowTable(number uint32, use func(*flowTable) error) error {
	d.lock()
	defer d.unlock()
	t, err := d.flows.get(number)
	if err != nil {
		return err
	}
	return use(t)
}

// SetMissTable says where the frames go that match no rule of a table. Zero drops them.
func (d *Device) SetMissTable(number, miss uint32) error {
	return d.withFlowTable(number, func(t *flowTable) error {
		err := d.checkOnward(t, miss)
		if err == nil {
			t.miss = miss
		}
		return err
	})
}

// SetRootTable says where frames start.
func (d *Device) SetRootTable(number uint32) error {
	return d.withFlowTable(number, func(*flowTable) error {
		d.root = number
		return nil
	})
}

// SetRule adds or replaces a rule. Of those that match, the lowest index wins.
func (d *Device) SetRule(table, index uint32, rule Rule) error {
	return d.withFlowTable(table, func(t *flowTable) error {
		if err := d.checkOnward(t, rule.Tables...); err != nil {
			return err
		}
		if i, found := slices.BinarySearch(t.indices, index); found {
			t.rules[i] = rule
		} else {
			t.indices, t.rules = slices.Insert(t.indices, i, index), slices.Insert(t.rules, i, rule)
		}
		return nil
	})
}

// DeleteRule undoes SetRule.
func (d *Device) DeleteRule(table, index uint32) error {
	return d.withFlowTable(table, func(t *flowTable) error {
		i, found := slices.BinarySearch(t.indices, index)
		if !found {
			return fmt.Errorf("%w: rule %d", ErrNoObject, index)
		}
		t.indices, t.rules = slices.Delete(t.indices, i, i+1), slices.Delete(t.rules, i, i+1)
		return nil
	})
}

// DestroyFlowTable destroys a table. Frames that are still passed to it are dropped.
func (d *Device) DestroyFlowTable(number uint32) error {
	d.lock()
	defer d.unlock()
	return d.flows.remove(number)
}

func (r *Rule) matches(h *Headers) bool {
	for i := range h {
		if (h[i]^r.Value[i])&r.Mask[i] != 0 {
			return false
		}
	}
	return true
}

// steer passes a frame through a table, if that exists and is above the level that it has left.
func (d *Device) steer(number uint32, left int, p *packet, from *qp) {
	t := d.flows.objects[number]
	if t == nil || t.level <= left {
		return
	}
	for i := range t.rules {
		rule := &t.rules[i]
		if !rule.matches(&p.headers) {
			continue
		}
		for _, r := range rule.Receivers {
			if q := d.qps.objects[r.Queue]; q != nil && r.admits(p, d, from) {
				q.receiveFrame(p, rule.Tag)
			}
		}
		for _, next := range rule.Tables {
			d.steer(next, t.level, p, from)
		}
		return
	}
	d.steer(t.miss, t.level, p, from)
}

func (r Receiver) admits(p *packet, at *Device, from *qp) bool {
	switch multicast := p.frame[0]&1 != 0; {
	case at != from.dev || r.TransportDomain != from.transportDomain:
		return true
	case multicast:
		return r.OwnMulticast
	default:
		return r.OwnUnicast
	}
}
