//go:build linux && cgo

package main

/*
#cgo CFLAGS: -O2 -Wall
#cgo LDFLAGS: -libverbs -lmlx5
#cgo noescape ibv_post_send
#cgo nocallback ibv_post_send
#cgo noescape ibv_post_recv
#cgo nocallback ibv_post_recv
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
	"path/filepath"
	"testing/fstest"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/internal/sim/plainmlx5"
)

// What the two libraries are asked to do is declared once, in libmlx5.h.
const (
	depth, messageSize    = C.DEPTH, C.MESSAGE
	remoteKey, remoteAddr = C.REMOTE_KEY, C.REMOTE_ADDR

	write       work = C.WORK_WRITE
	inlineWrite work = C.WORK_INLINE
	recv        work = C.WORK_RECV
)

// withSysfs shows libibverbs a ConnectX-5 whose node has the number of /dev/zero.
// It works once in a process, since libibverbs remembers the path.
func withSysfs(use func() error) error {
	dir, err := os.MkdirTemp("", "goverbs-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	tree := fstest.MapFS{}
	for name, text := range map[string]string{
		"infiniband_verbs/abi_version":         "6",
		"infiniband_verbs/uverbs0/abi_version": "1",
		"infiniband_verbs/uverbs0/dev":         "1:5",
		"infiniband_verbs/uverbs0/ibdev":       "mlx5_0",
		"infiniband/mlx5_0/node_type":          "1: CA",
		"infiniband/mlx5_0/device/modalias":    "pci:v000015B3d00001017sv0sd0bc02sc00i00",
	} {
		tree[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	if err := errors.Join(os.CopyFS(filepath.Join(dir, "class"), tree), os.Setenv("SYSFS_PATH", dir)); err != nil {
		return err
	}
	return use()
}

// libmlx5 posts with ibv_post_send or ibv_post_recv, from C.
type libmlx5 struct{ rig *C.struct_rig }

func openLibmlx5(c benchCase) (libmlx5, *adapter, error) {
	// libmlx5 reads this when a device is opened, and its queues remember.
	if err := os.Setenv("MLX5_SINGLE_THREADED", map[bool]string{false: "0", true: "1"}[c.singleOwner]); err != nil {
		return libmlx5{}, nil, err
	}
	r := (*C.struct_rig)(C.calloc(1, C.sizeof_struct_rig))
	if failed, err := C.rig_open(r, C.enum_work(c.work), C.int(c.batch)); failed != nil {
		libmlx5{r}.close()
		return libmlx5{}, nil, fmt.Errorf("%s: %w", C.GoString(failed), err)
	}
	if r.raw_qp.bf.size == 0 {
		libmlx5{r}.close()
		return libmlx5{}, nil, errors.New("libmlx5 has not taken a BlueFlame register")
	}
	// Sound: the rig is C's memory, and lives until close.
	message := unsafe.Slice((*byte)(&r.message[0]), messageSize)
	ring := func(at unsafe.Pointer, entries, size C.uint32_t) plainmlx5.Ring {
		return plainmlx5.Ring{Addr: uint64(uintptr(at)), Entries: int(entries), EntrySize: int(size)}
	}
	cq := &plainmlx5.CQ{
		Ring: ring(r.raw_cq.buf, r.raw_cq.cqe_cnt, r.raw_cq.cqe_size), Record: uint64(uintptr(unsafe.Pointer(r.raw_cq.dbrec))),
	}
	sq, rq := r.raw_qp.sq, r.raw_qp.rq
	return libmlx5{r}, newAdapter(&plainmlx5.QP{
		Number: uint32(r.qp.qp_num), Index: uint32(r.index), Record: uint64(uintptr(unsafe.Pointer(r.raw_qp.dbrec))),
		SendRing: ring(sq.buf, sq.wqe_cnt, sq.stride), RecvRing: ring(rq.buf, rq.wqe_cnt, rq.stride), SendCQ: cq, RecvCQ: cq,
	}, c.work, message, C.LOCAL_KEY), nil
}

func (l libmlx5) close() {
	C.rig_close(l.rig)
	C.free(unsafe.Pointer(l.rig))
}

func timed(nanoseconds C.int64_t) (time.Duration, bool) {
	return time.Duration(nanoseconds), nanoseconds >= 0
}

func (l libmlx5) number(firstID uint64)       { C.rig_number(l.rig, C.uint64_t(firstID)) }
func (l libmlx5) post() (time.Duration, bool) { return timed(C.time_post(l.rig)) }
func (l libmlx5) poll() (time.Duration, bool) { return timed(C.time_poll(l.rig)) }
func (libmlx5) idle() time.Duration           { return time.Duration(C.time_nothing()) }

// libmlx5WR posts with ibv_wr_*.
type libmlx5WR struct{ libmlx5 }

func (l libmlx5WR) post() (time.Duration, bool) { return timed(C.time_wr(l.rig)) }

// libmlx5Lazy polls with ibv_start_poll, which decodes only the ID and the status.
type libmlx5Lazy struct{ libmlx5 }

func (l libmlx5Lazy) poll() (time.Duration, bool) { return timed(C.time_start_poll(l.rig)) }

// shim calls libmlx5 from Go in the cheapest way: once a batch, with requests and
// completions in C's memory, so that nothing is converted.
type shim struct{ libmlx5 }

func (shim) idle() time.Duration { return timeNothing() }

func (s shim) post() (time.Duration, bool) {
	r := s.rig
	qp, batch, sends, recvs, badSend, badRecv := r.qp, int(r.batch), &r.sends[0], &r.recvs[0], &r.bad_send, &r.bad_recv
	start := now()
	if work(r.work) == recv {
		for n := 0; n < depth; n += batch {
			if C.ibv_post_recv(qp, recvs, badRecv) != 0 {
				return 0, false
			}
		}
	} else {
		for n := 0; n < depth; n += batch {
			if C.ibv_post_send(qp, sends, badSend) != 0 {
				return 0, false
			}
		}
	}
	return now() - start, true
}

func (s shim) poll() (time.Duration, bool) {
	cq, batch, firstID := s.rig.cq, s.rig.batch, s.rig.first_id
	wcs := s.rig.wcs[:batch]
	first := &wcs[0]
	start := now()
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
	return now() - start, true
}
