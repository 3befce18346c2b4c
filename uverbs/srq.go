package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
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
	// ScatterToCQE lets QPs that have [QPConfig.ScatterToCQE] use the queue, which
	// then refuses memory that the CPU cannot write.
	ScatterToCQE bool
	// SingleOwner must be as in the CQs of the QPs that use the queue, and all of
	// them must have the same owner. See [CQConfig.SingleOwner].
	SingleOwner bool
	// XRCDomain, if set, makes the queue one that XRC peers name by its [SRQ.Number], and that no QP
	// has as its own. Its receives then complete on CQ.
	XRCDomain *XRCDomain
	CQ        *CQ
}

// SRQ is a shared receive queue: a pool of receives for many QPs. It is safe for
// concurrent use, unless created with SingleOwner.
type SRQ struct {
	queue    workQueue
	index    driver.Index
	number   SRQN
	provider driver.SRQ
	config   SRQConfig
	res      resource
}

// NewSRQ creates a shared receive queue.
func (pd *PD) NewSRQ(config SRQConfig) (*SRQ, error) {
	srq := &SRQ{config: config}
	needs := []*resource{&pd.res}
	if config.XRCDomain != nil && config.CQ != nil {
		needs = append(needs, &config.XRCDomain.res, &config.CQ.res)
	}
	srq.res.init(pd.res.dev, srq, "SRQ", needs...)
	if err := srq.res.create("create SRQ", func() error { return srq.create(pd) }); err != nil {
		return nil, err
	}
	return srq, nil
}

func (c *SRQConfig) check() error {
	switch {
	case (c.XRCDomain == nil) != (c.CQ == nil):
		return invalid.Errorf("an SRQ has both an XRCDomain and a CQ, or neither")
	case c.CQ != nil && c.CQ.config.SingleOwner != c.SingleOwner:
		return invalid.Errorf("SingleOwner must be the same for an SRQ and its CQ")
	}
	return nil
}

func (srq *SRQ) create(pd *PD) (err error) {
	d, c := srq.res.dev, &srq.config
	sizes := []size{
		{name: "Depth", value: &c.Depth, byDefault: defaultDepth, limit: d.attr.MaxSRQDepth},
		{name: "SGEs", value: &c.SGEs, byDefault: defaultSGEs, limit: d.attr.MaxSRQSGEs},
	}
	if err := firstError(d.require(FeatureSRQ), c.check(), ask(sizes)); err != nil {
		return err
	}
	if srq.index, err = d.srqs.reserve(); err != nil {
		return err
	}
	config := driver.SRQConfig{
		Sizes: driver.Sizes{RecvDepth: c.Depth, RecvSGEs: c.SGEs},
		PD:    pd.provider, Index: driver.FirstSRQ + srq.index, Slots: newSlots(driver.Slotted, c.Depth, d.attr.MaxSRQDepth),
		XRC: c.XRCDomain != nil,
	}
	provider, granted, err := d.provider.NewSRQ(config, srq.res.creating(func(data kernel.DriverData) (driver.Reply, error) {
		// The kernel rounds the depth up to the number of slots.
		request := kernel.SRQRequest{Token: srq.res.token, PD: pd.res.handle, Depth: uint32(max(c.Depth, config.Slots.Count()/2)), SGEs: uint32(c.SGEs)}
		if config.XRC {
			request.XRC, request.Domain, request.CQ = true, c.XRCDomain.res.handle, c.CQ.res.handle
		}
		reply, err := d.kernel.CreateSRQ(request, data)
		srq.number = SRQN(reply.Number)
		return driver.Reply{Handle: reply.Handle, Sizes: driver.Sizes{RecvDepth: count(reply.Depth), RecvSGEs: count(reply.SGEs)}}, err
	}))
	if err != nil {
		d.srqs.vacate(srq.index)
		return err
	}
	err = accept(sizes, granted.RecvDepth, granted.RecvSGEs)
	srq.provider = provider
	srq.queue.init("receive", &srq.res, pd, c.Depth, c.SGEs, config.Slots, new(progress))
	srq.queue.pool.reset(config.Slots)
	if c.ScatterToCQE {
		srq.queue.scatterToCQE()
	}
	served := RC
	if config.XRC {
		served = XRCSend
		c.CQ.demand.Add(int64(c.Depth))
	}
	srq.queue.allowPaging(d.paging[served]&pagesForShared != 0)
	srq.queue.locked, srq.queue.claim = !c.SingleOwner, nil
	d.srqs.Set(srq.index, srq)
	if err != nil {
		_ = srq.res.destroy()
		srq.free()
	}
	return err
}

// Number returns what XRC requests call the queue, or zero if it is in no domain.
func (srq *SRQ) Number() SRQN { return srq.number }

// Config returns the queue's configuration, with the defaults filled in.
func (srq *SRQ) Config() SRQConfig { return srq.config }

// PostRecv posts receives as [QP.PostRecv] does. Each completes on the CQ of the QP
// whose message took it, even if that QP has been reset or closed since. The
// exception is rxe on recent kernels, which loses the receive of a message that
// is half way in when its QP ends.
func (srq *SRQ) PostRecv(wrs ...RecvWR) (n int, err error) {
	q := &srq.queue
	if q.locked {
		q.mu.Lock()
	}
	switch {
	case len(wrs) != 1, q.gate.Load() != 0, !q.hasRoom(1) && !q.fitsNow(1), len(wrs[0].SGL) != 0,
		!q.takesRecvLength(wrs[0].Local.length), !q.takesSink(wrs[0].Local.mr):
		n, err = srq.postAny(wrs)
	default:
		local := &wrs[0].Local
		q.receipts[q.slots.Of(q.head)].noteRecv(wrs[0].ID, local.mr.tag)
		q.head, n = q.head+1, 1
		race.ToDevice()
		srq.provider.PostOneRecv(local.addr, uint32(local.length), local.mr.region.LKey)
	}
	if q.locked {
		q.mu.Unlock()
	}
	return n, err
}

func (srq *SRQ) postAny(wrs []RecvWR) (int, error) {
	n, err := srq.queue.admitAnyRecvs(wrs)
	if n > 0 {
		srq.queue.head += uint32(n)
		race.ToDevice()
		srq.provider.PostRecv(providerRecvs(wrs[:n]))
	}
	return n, err
}

// retireFast is [CQ.retireFast] for one successful receive.
func (srq *SRQ) retireFast(wc *Completion, position uint32) (retired bool) {
	q := &srq.queue
	if q.locked {
		q.mu.Lock()
	}
	slot := position & q.mask
	if rec := &q.receipts[slot]; rec.op != 0 && !rec.watched {
		wc.ID, retired = rec.id, true
		q.vacate(slot)
	}
	if q.locked {
		q.mu.Unlock()
	}
	return retired
}

// retire is [CQ.retire] for a shared receive. The SRQ is nil if there is no such one,
// and qp if the ticket does not name it.
func (srq *SRQ) retire(wc *Completion, position uint32, qp *QP) *workQueue {
	if srq == nil {
		return nil
	}
	q, d := &srq.queue, srq.res.dev
	if q.locked {
		q.mu.Lock()
	}
	var rec receipt
	var found bool
	if wc.Status == Status(driver.StatusFaulted) {
		srq.repost(position & q.mask)
	} else {
		rec, found = q.retire(position, wc)
	}
	if q.locked {
		q.mu.Unlock()
	}
	if !found {
		return nil
	}
	// In a domain, the QP may be another process's.
	if qp == nil && srq.config.XRCDomain == nil {
		qp = d.numberedQP(wc.QP)
	}
	d.received(wc, rec.id, qp)
	return q
}

// repost moves a receive that the device has given up to the end of the queue.
func (srq *SRQ) repost(slot uint32) {
	q := &srq.queue
	if q.receipts[slot].op == 0 || q.gate.Load() != 0 {
		return
	}
	// The next request has its slot already, so that cannot be this one.
	next := q.slots.Of(q.head)
	q.receipts[next], q.receipts[slot].watched = q.receipts[slot], false
	copy(q.overflow[next*q.maxSGEs:][:q.maxSGEs], q.overflow[slot*q.maxSGEs:])
	if q.receipts[next].watched {
		q.holds[next] = q.holds[slot]
		delete(q.holds, slot)
	}
	q.vacate(slot)
	q.raiseLimit()
	q.head++
	q.survey.moves = true
	race.ToDevice()
	srq.provider.Repost(slot)
}

// SetLimit asks for one [EventSRQLimit] when fewer than limit receives remain.
func (srq *SRQ) SetLimit(limit int) error {
	return srq.res.control("set SRQ limit", func() error {
		if err := invalid.Range("limit", limit, srq.config.Depth); err != nil {
			return err
		}
		return srq.provider.Modify(func(data kernel.DriverData) (driver.Reply, error) {
			return driver.Reply{}, srq.res.dev.kernel.SetSRQLimit(srq.res.handle, uint32(limit), data)
		})
	})
}

// Limit returns the limit that is set, or zero once its event has come. Some drivers go on reporting it.
func (srq *SRQ) Limit() (limit int, err error) {
	err = srq.res.control("query SRQ", func() error {
		reported, err := srq.res.dev.kernel.QuerySRQ(srq.res.handle)
		limit = count(reported.SRQLimit)
		return err
	})
	return limit, err
}

// Close closes the queue and drops the receives that have not completed. It returns [ErrInUse] while a QP uses it.
func (srq *SRQ) Close() error { return srq.res.close() }

func (srq *SRQ) shut()          { srq.queue.quiesce(gateClosed) }
func (srq *SRQ) destroy() error { return srq.res.dev.kernel.DestroySRQ(srq.res.handle) }

func (srq *SRQ) free() {
	q := &srq.queue
	q.pd.uses.forget(q)
	if cq := srq.config.CQ; cq != nil {
		// Its completions name it by its index, which another SRQ may have next.
		cq.ringMu.Lock()
		cq.mu.Lock()
		cq.collect()
		cq.mu.Unlock()
		cq.ringMu.Unlock()
		cq.demand.Add(-int64(srq.config.Depth))
	}
	srq.provider.Close()
	srq.res.dev.srqs.vacate(srq.index)
	q.freeze()
	defer q.thaw()
	q.restart()
}
