//go:build linux && cgo

package main

/*
#cgo CFLAGS: -O2 -Wall
#cgo LDFLAGS: -libverbs -lefa
#include <stdlib.h>
#include "libefa.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
	"github.com/goverbs/goverbs/internal/sim/plainefa"
)

// What the two libraries are asked to do is declared once, in libefa.h.
const (
	depth, maxBatch, messageSize = C.DEPTH, C.MAX_BATCH, C.MESSAGE
	remoteKey, remoteAddr        = C.REMOTE_KEY, C.REMOTE_ADDR
	handle, remoteQP, remoteQKey = C.HANDLE, C.REMOTE_QP, C.REMOTE_QKEY
	shuffle                      = C.SHUFFLE

	send       work = C.WORK_SEND
	inlineSend work = C.WORK_INLINE
	read       work = C.WORK_READ
	write      work = C.WORK_WRITE
	recv       work = C.WORK_RECV
	udSend     work = C.WORK_UD
)

var _ [sidebyside.Depth]struct{} = [depth]struct{}{}

// libefa does the work from C. It posts with ibv_wr_* if builds is set, and polls with ibv_start_poll if lazy is.
type libefa struct {
	rig          *C.struct_rig
	builds, lazy bool
}

// open returns [errors.ErrUnsupported] for a write, if the release has none.
func (l *libefa) open(c benchCase) (*adapter, error) {
	r := (*C.struct_rig)(C.calloc(1, C.sizeof_struct_rig))
	r.work, r.batch, r.single_owner = uint32(c.work), C.int(c.batch), C.bool(c.singleOwner)
	l.rig = r
	if failed, err := C.rig_open(r); failed != nil {
		l.Close()
		if c.work == write && errors.Is(err, syscall.EOPNOTSUPP) {
			return nil, errors.ErrUnsupported
		}
		return nil, fmt.Errorf("%s: %w", C.GoString(failed), err)
	}
	mapped := func(page int) []byte { return sidebyside.Mapped(uint64(page * os.Getpagesize())) }
	created := C.created
	cq := plainefa.NewCQ(cqRings, int(created.completions), int(created.completion))
	cq.Memory, cq.Doorbell = mapped(C.PAGE_CQ), mapped(C.PAGE_CQ_BELL)
	qp := &plainefa.QP{
		Number: uint16(r.qp.qp_num),
		Send:   plainefa.Queue{Memory: mapped(C.PAGE_SEND), Doorbell: mapped(C.PAGE_SEND_BELL), Size: int(created.send_ring), CQ: cq},
		Recv:   plainefa.Queue{Memory: mapped(C.PAGE_RECV), Doorbell: mapped(C.PAGE_RECV_BELL), Size: int(created.recv_ring), CQ: cq},
	}
	// Sound: the rig is C's memory, and lives until Close.
	return newAdapter(qp, c.work, unsafe.Slice((*byte)(&r.message[0]), messageSize), C.LOCAL_KEY), nil
}

func (l *libefa) Close() {
	C.rig_close(l.rig)
	C.free(unsafe.Pointer(l.rig))
}

func (l *libefa) Number(firstID uint64) { C.rig_number(l.rig, C.uint64_t(firstID)) }
func (*libefa) Idle() time.Duration     { return sidebyside.TimeNothingInC() }

func (l *libefa) Post() (time.Duration, bool) {
	if l.builds {
		return sidebyside.Timed(C.time_wr(l.rig))
	}
	return sidebyside.Timed(C.time_post(l.rig))
}

func (l *libefa) Poll() (time.Duration, bool) {
	if l.lazy {
		return sidebyside.Timed(C.time_start_poll(l.rig))
	}
	return sidebyside.Timed(C.time_poll(l.rig))
}
