//go:build linux && cgo

package main

/*
#cgo CFLAGS: -O2 -Wall
#cgo LDFLAGS: -libverbs -lmlx5
#cgo noescape ibv_post_send
#cgo nocallback ibv_post_send
#cgo noescape ibv_post_recv
#cgo nocallback ibv_post_recv
#cgo noescape ibv_post_srq_recv
#cgo nocallback ibv_post_srq_recv
#cgo noescape ibv_poll_cq
#cgo nocallback ibv_poll_cq
#include <stdlib.h>
#include "libmlx5.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
	"github.com/goverbs/goverbs/uverbs"
)

// What the two libraries are asked to do is declared once, in libmlx5.h.
const (
	depth, messageSize              = C.DEPTH, C.MESSAGE
	remoteKey, remoteAddr           = C.REMOTE_KEY, C.REMOTE_ADDR
	remoteLID, remoteQP, remoteQKey = C.REMOTE_LID, C.REMOTE_QP, C.REMOTE_QKEY
	remoteSRQ, remoteDCKey          = C.REMOTE_SRQ, C.REMOTE_DC_KEY
	wordSize, addend, timestamp     = C.WORD, C.ADDEND, C.TIMESTAMP
	burst, burstBatch               = C.BURST, C.MAX_BATCH

	write       work = C.WORK_WRITE
	inlineWrite work = C.WORK_INLINE
	recv        work = C.WORK_RECV
	datagram    work = C.WORK_DATAGRAM
	sharedRecv  work = C.WORK_SHARED_RECV
	fetchAdd    work = C.WORK_FETCH_ADD
	xrcWrite    work = C.WORK_XRC
	dcWrite     work = C.WORK_DC
)

var _ [sidebyside.Depth]struct{} = [depth]struct{}{}

// libmlx5 posts with ibv_post_send or its like, from C.
type libmlx5 struct {
	rig *C.struct_rig
	cq  *plainmlx5.CQ
}

func address(p unsafe.Pointer) uint64 { return uint64(uintptr(p)) }

func ring(at unsafe.Pointer, entries, size C.uint32_t) plainmlx5.Ring {
	return plainmlx5.Ring{Addr: address(at), Entries: int(entries), EntrySize: int(size)}
}

// openRig makes all that the case needs but QPs.
func openRig(c benchCase) (libmlx5, error) {
	// libmlx5 reads this when a device is opened, and its queues remember.
	if err := os.Setenv("MLX5_SINGLE_THREADED", map[bool]string{false: "0", true: "1"}[c.singleOwner]); err != nil {
		return libmlx5{}, err
	}
	r := (*C.struct_rig)(C.calloc(1, C.sizeof_struct_rig))
	r.work, r.batch, r.single_owner, r.timestamps = uint32(c.work), C.int(c.batch), C.bool(c.singleOwner), C.bool(c.timestamps)
	failed, err := C.rig_open(r)
	if failed != nil {
		libmlx5{rig: r}.Close()
		return libmlx5{}, fmt.Errorf("%s: %w", C.GoString(failed), err)
	}
	return libmlx5{r, &plainmlx5.CQ{Ring: ring(r.raw_cq.buf, r.raw_cq.cqe_cnt, r.raw_cq.cqe_size), Record: address(unsafe.Pointer(r.raw_cq.dbrec))}}, nil
}

// addQP makes a QP that is ready to send, with the sizes in config.
func (l libmlx5) addQP(config uverbs.QPConfig) (*adapter, error) {
	r := l.rig
	failed, err := C.rig_add_qp(r, C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(config.SendDepth), max_recv_wr: C.uint32_t(config.RecvDepth),
		max_send_sge: C.uint32_t(config.SendSGEs), max_recv_sge: C.uint32_t(config.RecvSGEs), max_inline_data: C.uint32_t(config.MaxInline),
	})
	if failed != nil {
		return nil, fmt.Errorf("%s: %w", C.GoString(failed), err)
	}
	if r.raw_qp.bf.size == 0 {
		return nil, errors.New("libmlx5 has not taken a BlueFlame register")
	}
	sq, rq, srq := r.raw_qp.sq, r.raw_qp.rq, r.raw_srq
	qp := &plainmlx5.QP{
		Number: uint32(r.qp.qp_num), Index: uint32(r.index), Record: address(unsafe.Pointer(r.raw_qp.dbrec)),
		SendRing: ring(sq.buf, sq.wqe_cnt, sq.stride), RecvRing: ring(rq.buf, rq.wqe_cnt, rq.stride), SendCQ: l.cq, RecvCQ: l.cq,
	}
	if r.srq != nil {
		// The entries after the first tail are used only after a page fault.
		qp.SRQ = &plainmlx5.SRQ{Ring: ring(srq.buf, srq.tail+1, srq.stride), Record: address(unsafe.Pointer(srq.dbrec))}
	}
	// Sound: the rig is C's memory, and lives until close.
	return newAdapter(qp, work(r.work), unsafe.Slice((*byte)(&r.message[0]), messageSize), C.LOCAL_KEY), nil
}

// openLibmlx5 makes one QP with the sizes in config.
func openLibmlx5(c benchCase, config uverbs.QPConfig) (libmlx5, *adapter, error) {
	l, err := openRig(c)
	if err != nil {
		return l, nil, err
	}
	if c.work == fetchAdd || c.work == xrcWrite {
		// Room for inline data would take these entries past one block.
		config.MaxInline, config.SendSGEs = 0, 1
	}
	a, err := l.addQP(config)
	if err != nil {
		l.Close()
	}
	return l, a, err
}

func (l libmlx5) Close() {
	C.rig_close(l.rig)
	C.free(unsafe.Pointer(l.rig))
}

func (l libmlx5) Number(firstID uint64)       { C.rig_number(l.rig, C.uint64_t(firstID)) }
func (l libmlx5) Post() (time.Duration, bool) { return sidebyside.Timed(C.time_post(l.rig)) }
func (libmlx5) Idle() time.Duration           { return sidebyside.TimeNothingInC() }

func (l libmlx5) Poll() (time.Duration, bool) {
	if l.rig.timestamps {
		// ibv_poll_cq gives none.
		return sidebyside.Timed(C.time_start_poll(l.rig))
	}
	return sidebyside.Timed(C.time_poll(l.rig))
}

func timeSpinlock() time.Duration { return time.Duration(C.time_spinlock()) }

// libmlx5WR posts with ibv_wr_*.
type libmlx5WR struct{ libmlx5 }

func (l libmlx5WR) Post() (time.Duration, bool) { return sidebyside.Timed(C.time_wr(l.rig)) }

// libmlx5Lazy polls with ibv_start_poll, which decodes only the ID and the status.
type libmlx5Lazy struct{ libmlx5 }

func (l libmlx5Lazy) Poll() (time.Duration, bool) { return sidebyside.Timed(C.time_start_poll(l.rig)) }

// shim calls libmlx5 from Go in the cheapest way: once a batch, with requests and
// completions in C's memory, so that nothing is converted.
type shim struct{ libmlx5 }

func (shim) Idle() time.Duration { return sidebyside.TimeNothing() }

func (s shim) Post() (time.Duration, bool) {
	r := s.rig
	qp, srq, batch, sends, recvs, badSend, badRecv := r.qp, r.srq, int(r.batch), &r.sends[0], &r.recvs[0], &r.bad_send, &r.bad_recv
	start := sidebyside.Now()
	switch work(r.work) {
	case recv:
		for n := 0; n < depth; n += batch {
			if C.ibv_post_recv(qp, recvs, badRecv) != 0 {
				return 0, false
			}
		}
	case sharedRecv:
		for n := 0; n < depth; n += batch {
			if C.ibv_post_srq_recv(srq, recvs, badRecv) != 0 {
				return 0, false
			}
		}
	default:
		for n := 0; n < depth; n += batch {
			if C.ibv_post_send(qp, sends, badSend) != 0 {
				return 0, false
			}
		}
	}
	return sidebyside.Now() - start, true
}

func (s shim) Poll() (time.Duration, bool) {
	cq, batch, firstID := s.rig.cq, s.rig.batch, s.rig.first_id
	wcs := s.rig.wcs[:batch]
	first := &wcs[0]
	start := sidebyside.Now()
	for n := 0; n < depth; n += len(wcs) {
		if C.ibv_poll_cq(cq, batch, first) != batch {
			return 0, false
		}
		for i := range wcs {
			if wcs[i].status != C.IBV_WC_SUCCESS || wcs[i].wr_id != firstID+C.uint64_t(i) {
				return 0, false
			}
		}
	}
	return sidebyside.Now() - start, true
}

// libmlx5Crowd is many QPs of libmlx5 on one CQ.
type libmlx5Crowd struct {
	libmlx5
	qps []*C.struct_ibv_qp
}

func (l *libmlx5Crowd) join(config uverbs.QPConfig) (*adapter, error) {
	a, err := l.addQP(config)
	l.qps = append(l.qps, l.rig.qp)
	return a, err
}

func (l *libmlx5Crowd) write(member int) bool {
	wr, bad := &l.rig.sends[0], &l.rig.bad_send
	wr.wr_id, wr.next = C.uint64_t(member), nil
	return C.ibv_post_send(l.qps[member], wr, bad) == 0
}

func (l *libmlx5Crowd) pollBurst() (time.Duration, bool) {
	return sidebyside.Timed(C.time_burst(l.rig))
}

func (l *libmlx5Crowd) polled(i, member int) bool {
	wc := &l.rig.wcs[i]
	return wc.status == C.IBV_WC_SUCCESS && wc.wr_id == C.uint64_t(member) && wc.qp_num == l.qps[member].qp_num
}
