// Package dispatch lets any goroutine post requests on queue pairs that share
// a completion queue, block, and get an error.
//
//	d, err := dispatch.New(dev, uverbs.CQConfig{})
//	qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: d.SendCQ(), RecvCQ: d.RecvCQ()})
//	q, err := d.Attach(qp)
//	// Connect qp, and then from any goroutine:
//	err = q.Do(ctx, uverbs.SendWR{Op: uverbs.OpWrite, Local: local, Remote: remote})
//
// Neither a queue nor a CQ can overflow, since [Queue.Submit] waits for room in both.
// Every request ends exactly once, also if its QP fails, its [Queue] is closed or
// the device is removed. Waits hold no thread, and once warm nothing is allocated
// for a request that succeeds.
//
// A request cannot be taken back. A wait that is cancelled gives a [PendingError],
// and the memory belongs to the device until that error's batch is done. Closing
// the Queue hastens that.
package dispatch
