package uverbs

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/driver"
)

// reason is why a queue refuses a request.
type reason uint8

const (
	accepted reason = iota
	refusedClosed
	refusedRemoved
	refusedOverrun
	refusedState
	refusedShutdown
	refusedShared
	refusedAbsent
	refusedFull
	refusedOpcode
	refusedTransport
	refusedNoPersistence
	refusedNoWindows
	refusedNoReads
	refusedSGEs
	refusedReadSGEs
	refusedInlineSize
	refusedInlineMixed
	refusedLocalData
	refusedTooLong
	refusedLongMessage
	refusedTooShort
	refusedNotBare
	refusedFence
	refusedUsedAfterClose
	refusedForeign
	refusedReadOnly
	refusedNotCPU
	refusedOnDemand
	refusedShortFrame
	refusedNoChecksum
	refusedNoRemote
	refusedRange
	refusedRights
	refusedAtomic
	refusedNoAH
	refusedNoSRQ
	refusedBind
	refusedList
	refusedDoorbell
	// refusedLacking, plus an opcode, means that the device or the provider lacks it.
	refusedLacking
	reasons = refusedLacking + reason(driver.Opcodes)
)

// explanations gives each reason its cause and its words. Those that take a
// number get it from refusal.limit.
var explanations = [reasons]struct {
	cause error
	text  string
}{
	refusedClosed:         {errClosed, "the queue is closed"},
	refusedRemoved:        {ErrDeviceRemoved, "the queue is dead"},
	refusedOverrun:        {ErrOverrun, "a CQ of the QP has lost completions; close the QP, and create a deeper CQ"},
	refusedState:          {ErrState, "a QP takes receives from the init state on, and sends once it is connected"},
	refusedShutdown:       {ErrState, "the QP has been shut down; close it, or reset it"},
	refusedShared:         {syscall.EINVAL, "the QP takes its receives from an SRQ"},
	refusedAbsent:         {syscall.EINVAL, "the QP has no such queue"},
	refusedFull:           {ErrQueueFull, "all %d slots are taken until the CQ is polled"},
	refusedOpcode:         {syscall.EINVAL, "Op is not an operation that can be posted"},
	refusedTransport:      {syscall.EINVAL, "this type of QP does not have the operation"},
	refusedNoWindows:      {syscall.EINVAL, "binding and invalidating windows needs QPConfig.Windows"},
	refusedNoReads:        {syscall.EINVAL, "reads, atomics and flushes need a ReadDepth above zero"},
	refusedSGEs:           {ErrTooManySGEs, "the queue was created for %d"},
	refusedReadSGEs:       {ErrTooManySGEs, "the device reads into at most %d"},
	refusedInlineSize:     {ErrInlineTooLarge, "the queue's MaxInline is %d"},
	refusedInlineMixed:    {syscall.EINVAL, "Inline is for sends and writes, in place of Local and SGL"},
	refusedLocalData:      {syscall.EINVAL, "the operation takes no local data"},
	refusedTooLong:        {ErrMessageSize, "the limit is %d bytes"},
	refusedTooShort:       {ErrMessageSize, "a UD receive needs at least the 40 bytes of the header, and an SRD receive one byte"},
	refusedLongMessage:    {ErrMessageSize, "the limit for a send is %d bytes"},
	refusedNotBare:        {syscall.EINVAL, "an SRD read or write takes a Local that is not empty, and no SGL or Inline"},
	refusedFence:          {errors.ErrUnsupported, "SRD keeps no order, so it has no Fence; wait for the completion"},
	refusedUsedAfterClose: {errClosed, "a region, window or address handle of the request is closed"},
	refusedForeign:        {syscall.EINVAL, "a region, window or address handle of the request belongs to another PD"},
	refusedReadOnly:       {ErrAccess, "the local region lacks LocalWrite"},
	refusedNotCPU:         {ErrAccess, "with ScatterToCQE, and for a raw frame, the CPU must be able to use the local region, which a dma-buf, a GPU's memory and OnDemand do not allow"},
	refusedOnDemand:       {errors.ErrUnsupported, "the local region has OnDemand, and the device cannot wait for pages on this kind of queue"},
	refusedShortFrame:     {ErrMessageSize, "a frame needs at least 18 bytes"},
	refusedNoRemote:       {ErrAccess, "the Remote is zero; set it to a range from the peer"},
	refusedRange:          {ErrOutOfRange, "the request is longer than its Remote"},
	refusedRights:         {ErrAccess, "the Remote is empty or does not allow the operation"},
	refusedAtomic:         {syscall.EINVAL, "an atomic needs a Remote aligned to 8 bytes, and a Local of exactly 8 for any result"},
	refusedNoAH:           {syscall.EINVAL, "a datagram or DC request needs To.AH, and a To.QP within the device's 16 or 24 bits"},
	refusedNoSRQ:          {syscall.EINVAL, "an XRC request needs SRQ, the number of one of the peer's"},
	refusedList:           {ErrTooManySGEs, "a WindowList takes the QP's BindSGEs, which is %d, and another window one"},
	refusedBind: {syscall.EINVAL, "a bind needs a Window, a region with WindowBind, only remote write, read and atomic " +
		"access, and from 1 byte (0 for type 1) to 2 GiB in each slice"},
	refusedDoorbell: {syscall.EIO, "the requests are queued, but the kernel refused the doorbell"},
}

// refusal is the error for one reason on one queue. Each queue has all of its
// refusals ready, so that even a failing post does not allocate.
type refusal struct {
	queue  *workQueue
	reason reason
}

func (q *workQueue) refuse(why reason) error {
	if why == accepted {
		return nil
	}
	return &q.refusals[why]
}

func (r *refusal) Error() string { return r.expand().Error() }
func (r *refusal) Unwrap() error {
	switch {
	case r.reason >= refusedLacking, r.reason == refusedNoPersistence, r.reason == refusedNoChecksum:
		return errors.ErrUnsupported
	case r.reason == refusedDoorbell:
		return r.cause()
	}
	return explanations[r.reason].cause
}

// As lets a refusal pass for the [Error] that it stands for.
func (r *refusal) As(target any) bool {
	e, ok := target.(**Error)
	if ok {
		*e = r.expand()
	}
	return ok
}

func (r *refusal) expand() *Error {
	q := r.queue
	return &Error{Op: fmt.Sprintf("post %s on %s", q.kind, q.owner.name), Device: q.owner.dev.info.Name, Err: r.cause()}
}

func (r *refusal) cause() error {
	q, d, explanation := r.queue, r.queue.owner.dev, explanations[r.reason]
	switch {
	case r.reason >= refusedLacking:
		op := Opcode(r.reason - refusedLacking)
		return firstError(d.require(q.owner.object.(*QP).needs(driver.Opcode(op))), driver.TheProvider.Lacks(fmt.Sprintf("%v on this type of QP", op)))
	case r.reason == refusedNoPersistence:
		return d.require(FeatureFlushPersistent)
	case r.reason == refusedNoChecksum:
		return d.require(FeatureChecksum)
	case r.reason == refusedDoorbell:
		q.doorbellMu.Lock()
		defer q.doorbellMu.Unlock()
		return fmt.Errorf("%w: %s: %w", explanation.cause, explanation.text, q.doorbell)
	}
	if limit, ok := r.limit(); ok {
		explanation.text = fmt.Sprintf(explanation.text, limit)
	}
	return fmt.Errorf("%w: %s", explanation.cause, explanation.text)
}

func (r *refusal) limit() (uint32, bool) {
	switch q := r.queue; r.reason {
	case refusedFull:
		return q.depth, true
	case refusedSGEs:
		return q.maxSGEs, true
	case refusedReadSGEs:
		return uint32(q.owner.dev.attr.MaxReadSGEs), true
	case refusedList:
		return uint32(q.owner.object.(*QP).config.BindSGEs), true
	case refusedInlineSize:
		return q.maxInline, true
	case refusedLongMessage:
		return q.maxMessage.Load(), true
	case refusedTooLong:
		return q.maxLength.Load(), true
	default:
		return 0, false
	}
}
