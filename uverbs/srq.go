package uverbs

import (
	"cmp"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/race"
)

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	_ [0]func()
	// Depth is how many receives can be outstanding. The default is 128.
	Depth int
	// SGEs is how many slices a receive can have. The default is 2.
	SGEs int
	// SingleOwner must be as in the CQs of the QPs that use the queue, and all of
	// them must have the same owner. See [CQConfig.SingleOwner].
	SingleOwner bool
}

// SRQ is a shared receive queue: a pool of receives for many QPs. It is safe for
// concurrent use, unless created with SingleOwner.
type SRQ struct {
	// In queue, head counts posts and tail retirements: slots are taken from
	// unused at the one and put back at the other. A record's op is OpRecv while
	// its slot is taken.
	queue    workQueue
	unused   []uint32
	provider driver.SRQ
	config   SRQConfig
	pd       *PD
	res      resource
}

// NewSRQ creates a shared receive queue.
func (pd *PD) NewSRQ(config SRQConfig) (*SRQ, error) {
	config.Depth, config.SGEs = cmp.Or(config.Depth, defaultDepth), cmp.Or(config.SGEs, defaultSGEs)
	srq := &SRQ{config: config, pd: pd}
	srq.res.init(pd.res.dev, srq, "SRQ", &pd.res)
	if err := srq.res.create("create SRQ", srq.create); err != nil {
		return nil, err
	}
	return srq, nil
}

func (srq *SRQ) create() (err error) {
	d, c := srq.res.dev, srq.config
	if err := firstError(d.require(FeatureSRQ),
		checkRange("Depth", c.Depth, d.attr.MaxSRQDepth), checkRange("SGEs", c.SGEs, d.attr.MaxSRQSGEs)); err != nil {
		return err
	}
	created := false
	request := kernel.SRQRequest{Token: srq.res.token, PD: srq.pd.res.handle, Depth: uint32(c.Depth), SGEs: uint32(c.SGEs)}
	srq.provider, err = d.provider.NewSRQ(driver.SRQConfig{Depth: c.Depth, SGEs: c.SGEs}, func(data kernel.DriverData) (err error) {
		srq.res.handle, err = d.kernel.CreateSRQ(request, data)
		created = err == nil
		return err
	})
	if err != nil {
		if created {
			_ = srq.destroy()
		}
		return err
	}
	slots := driver.CeilPow2(c.Depth + 1)
	srq.queue.init("receive", &srq.res, srq.pd, c.Depth, slots, c.SGEs)
	srq.queue.locked = !c.SingleOwner
	srq.unused = make([]uint32, slots)
	for i := range srq.unused {
		srq.unused[i] = uint32(i)
	}
	srq.pd.addQueues(&srq.queue)
	return nil
}

// Config returns the queue's configuration, with the defaults filled in.
func (srq *SRQ) Config() SRQConfig { return srq.config }

// PostRecv posts receives as [QP.PostRecv] does. Each completes on the CQ of the QP
// whose message took it, even if that QP has been reset or closed since. The
// exception is rxe on recent kernels, which loses the receive of a message that
// is half way in when its QP ends.
func (srq *SRQ) PostRecv(wrs ...RecvWR) (n int, err error) {
	q := &srq.queue
	q.lock()
	n, why := q.fit(len(wrs))
	slots := driver.FreeSlots{Ring: srq.unused, Head: q.head}
	for i := range wrs[:n] {
		slot := slots.At(i)
		if refused := q.admitRecv(slot, &wrs[i], 0); refused != accepted {
			q.records[slot] = record{}
			n, why = i, refused
			break
		}
		q.records[slot].op = OpRecv
	}
	if n > 0 {
		q.head += uint32(n)
		race.ToDevice()
		srq.provider.PostRecv(providerRecvs(wrs[:n]), slots)
	}
	q.unlock()
	return n, q.refuse(why)
}

// retire frees a slot and returns the ID of the receive that had it, if one did.
func (srq *SRQ) retire(position uint32) (id uint64, ok bool) {
	q := &srq.queue
	slot := q.slot(position)
	q.lock()
	if id, ok = q.records[slot].id, q.records[slot].op == OpRecv; ok {
		q.records[slot] = record{}
		srq.unused[q.slot(q.tail)] = slot
		q.tail++
		q.limit++
		if len(q.watches) != 0 {
			q.settle(func(w watch) (bool, bool) { return w.request == slot, true })
		}
	}
	q.unlock()
	return id, ok
}

// SetLimit asks for one [EventSRQLimit] when fewer than limit receives remain.
func (srq *SRQ) SetLimit(limit int) error {
	return srq.res.control("set SRQ limit", func() error {
		if err := checkRange("limit", limit, srq.config.Depth); err != nil {
			return err
		}
		return srq.provider.SetLimit(func(data kernel.DriverData) error {
			return srq.res.dev.kernel.SetSRQLimit(srq.res.handle, uint32(limit), data)
		})
	})
}

// Limit returns the limit that is set, or zero once its event has come.
func (srq *SRQ) Limit() (limit int, err error) {
	err = srq.res.control("query SRQ", func() error {
		reported, err := srq.res.dev.kernel.QuerySRQ(srq.res.handle)
		limit = count(reported.SRQLimit)
		return err
	})
	return limit, err
}

// Close closes the queue and drops its receives. It returns [ErrInUse] while a QP uses it.
func (srq *SRQ) Close() error { return srq.res.close() }

func (srq *SRQ) shut()          { srq.queue.quiesce(gateClosed) }
func (srq *SRQ) destroy() error { return srq.res.dev.kernel.DestroySRQ(srq.res.handle) }

func (srq *SRQ) free() {
	q := &srq.queue
	srq.pd.removeQueues(q)
	srq.provider.Close()
	q.mu.Lock()
	defer q.mu.Unlock()
	clear(q.records)
	q.settle(func(watch) (bool, bool) { return true, true })
}
