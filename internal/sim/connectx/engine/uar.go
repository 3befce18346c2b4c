package engine

import (
	"bytes"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

// The layout of a UAR: include/linux/mlx5/doorbell.h and uar.c.
const (
	UARSize         = 4096
	LogRegisterSize = 9

	ArmOffset      = 0x20
	FirstRegister  = 0x800
	registerSize   = 1 << LogRegisterSize
	HalfSize       = registerSize / 2
	registersInUAR = (UARSize - FirstRegister) / registerSize
	doorbellSize   = 8
)

type uar struct {
	registers [registersInUAR]register
}

// register is a BlueFlame register, and the last doorbell written to it.
//
// A BlueFlame copy starts with the same eight bytes as a plain doorbell, so the
// request runs from its ring at once, and the rest of the copy is only checked.
type register struct {
	qp      *qp
	half    int
	written int // bytes so far
	// sameHalf is whether the doorbell before this one used the same half.
	sameHalf bool
	ring     [HalfSize]byte // the start of the WQE, as the ring had it
	size     int            // of the whole WQE
	// announced is how many bytes of the ring the doorbell added.
	announced int
	record    *record.Record
	// late is whether the doorbell was ignored, as its copy will be.
	late bool
}

func (r *register) copied() bool { return r.written > doorbellSize }

func (r *register) copySize() int { return blocksFor(r.size) * blockSize }

// AllocUAR returns the number of a new UAR.
func (d *Device) AllocUAR() (uint32, error) {
	d.lock()
	defer d.unlock()
	return d.uars.add(new(uar))
}

// FreeUAR releases a UAR. A BlueFlame copy may be unfinished, since its process
// may have been killed.
func (d *Device) FreeUAR(number uint32) error {
	d.lock()
	defer d.unlock()
	return d.uars.remove(number)
}

// ReadUAR reports a read of a UAR, which no driver has reason to make.
func (d *Device) ReadUAR(number uint32, offset int) {
	d.lock()
	defer d.unlock()
	d.faultf("read of UAR %#x at offset %#x: a UAR is write-only", number, offset)
}

// WriteUAR is a store to a UAR, of one or more aligned 8-byte words in
// ascending order.
func (d *Device) WriteUAR(number uint32, offset int, data []byte) {
	d.lock()
	defer d.unlock()
	d.writeUAR(number, offset, data)
}

// ReplayUAR is WriteUAR for an owner that queues stores. In the same step, it gives
// a word of a doorbell record the value that it had at the time.
func (d *Device) ReplayUAR(record *atomic.Uint32, value, number uint32, offset int, data []byte) {
	d.lock()
	defer d.unlock()
	record.Store(value)
	d.writeUAR(number, offset, data)
}

func (d *Device) writeUAR(number uint32, offset int, data []byte) {
	u := d.uars.objects[number]
	if u == nil {
		d.faultf("write to UAR %#x, which is not allocated", number)
		return
	}
	if offset%doorbellSize != 0 || len(data)%doorbellSize != 0 || offset+len(data) > UARSize {
		d.faultf("write of %d bytes to UAR %#x at offset %#x: doorbells are aligned 64-bit words", len(data), number, offset)
		return
	}
	for ; len(data) > 0; data, offset = data[doorbellSize:], offset+doorbellSize {
		d.writeWord(number, u, offset, data[:doorbellSize])
	}
}

func (d *Device) writeWord(number uint32, u *uar, offset int, word []byte) {
	if offset == ArmOffset {
		d.arm(number, word)
		return
	}
	if offset < FirstRegister {
		d.faultf("write to UAR %#x at offset %#x, where there is no register", number, offset)
		return
	}
	at := offset - FirstRegister
	r, half := &u.registers[at/registerSize], at%registerSize/HalfSize
	if at%HalfSize != 0 {
		d.continueCopy(r, half, at%HalfSize, word)
		return
	}

	d.checkCopyEnded(r)
	sameHalf := r.qp != nil && r.half == half
	if sameHalf && r.copied() {
		d.faultf("UAR %#x: the halves of a BlueFlame register must alternate, but %#x was used twice running", number, offset)
	}
	*r = register{half: half, sameHalf: sameHalf, written: doorbellSize}
	r.late = d.tornDown(ctrlQP.Uint32(word))
	if r.late {
		return
	}
	r.qp = d.checkDoorbell(r, number, word)
	if r.qp != nil {
		r.record = r.qp.recordDoorbell(number, offset, word)
		r.qp.bus.mmioWrite()
		r.qp.bus.read(uint64(r.announced))
		r.qp.runSends()
	}
}

// tornDown reports whether a QP is in reset or destroyed. No program can help
// ringing for one: when a device is removed, the kernel takes the QPs first and
// the UAR mappings last (uverbs_destroy_ufile_hw).
func (d *Device) tornDown(number uint32) bool {
	if q := d.qps.objects[number]; q != nil {
		return q.state == StateReset
	}
	return d.qps.destroyed(number)
}

func (d *Device) checkCopyEnded(r *register) {
	if r.qp != nil && r.copied() && r.written < r.copySize() {
		d.faultf("BlueFlame copy for QP %#x stopped after %d of %d bytes: it is short, or writers are interleaved",
			r.qp.number, r.written, r.copySize())
	}
}

// checkDoorbell returns the QP that a sound doorbell is for, or nil.
func (d *Device) checkDoorbell(r *register, uar uint32, word []byte) *qp {
	q := d.qps.objects[ctrlQP.Uint32(word)]
	if q == nil || q.SendBlocks == 0 {
		d.faultf("doorbell %x on UAR %#x names no send queue", word, uar)
		return nil
	}
	if q.UAR != uar {
		d.faultf("QP %#x belongs to UAR %#x but was rung on the wrong UAR, %#x", q.number, q.UAR, uar)
		return nil
	}
	before := q.announced
	if !q.readSendCounter() {
		return nil
	}
	r.announced = int(q.announced-before) * blockSize
	index := uint16(ctrlIndex.Get(word))
	w := q.fetch(index)
	r.size = len(w)
	copy(r.ring[:], w)
	if q.Transport == Frames && q.Kernel {
		return q
	}
	if !bytes.HasPrefix(w, word) {
		d.faultf("QP %#x: doorbell %x differs from the ring, which has %x", q.number, word, w[:doorbellSize])
		return nil
	}
	if end := index + uint16(blocksFor(len(w))); end != q.announced {
		d.faultf("QP %#x: the doorbell's WQE ends at block %#x but the doorbell record says %#x", q.number, end, q.announced)
		return nil
	}
	return q
}

func (d *Device) continueCopy(r *register, half, at int, word []byte) {
	if r.late {
		return
	}
	q := r.qp
	if q == nil {
		d.faultf("BlueFlame write at byte %d follows no doorbell", at)
		return
	}
	var problem string
	switch {
	case half != r.half:
		problem = "goes to the half that another doorbell has left: writers are interleaved"
	case at < r.written:
		problem = "is repeated"
	case at > r.written:
		problem = "is out of order"
	case r.sameHalf:
		problem = "reuses the last doorbell's half: halves must alternate, and writers take turns"
	case r.size > HalfSize:
		problem = "belongs to a WQE larger than half a register"
	case at >= r.copySize():
		problem = "is past the WQE's last block"
	case d.config.NoBlueFlame && !r.probing():
		problem = "came to a device without write combining"
	case at < r.size && !bytes.HasPrefix(r.ring[at:], word) && !r.answerProbe(at, word):
		problem = "differs from the ring"
	}
	if problem != "" {
		d.faultf("QP %#x: BlueFlame write at byte %d %s", q.number, at, problem)
		r.qp = nil
		return
	}
	r.written += doorbellSize
	if at%blockSize == 0 {
		q.bus.mmioWrite()
	}
	if r.written < r.copySize() {
		return
	}
	if r.written == r.announced {
		q.bus.spareRead(uint64(r.announced))
	}
	if r.record != nil {
		d.Log.Amend(r.record, record.Field{Name: "blueflame_bytes", Value: uint64(r.written)})
	}
}

func (r *register) probing() bool { return r.qp.Kernel && wqe(r.ring[:]).opcode() == opNop }

// answerProbe handles the kernel's test for write combining (wc.c): NOPs that
// ask for a completion in their BlueFlame copy alone.
func (r *register) answerProbe(at int, word []byte) bool {
	signaled := [segmentSize]byte(r.ring[:])
	ctrlSignaled.SetBool(signaled[:], true)
	if !r.probing() || at != doorbellSize || !bytes.Equal(signaled[at:], word) {
		return false
	}
	if q := r.qp; !q.dev.config.NoBlueFlame {
		q.completeSend(&completion{kind: cqeRequest}, uint16(ctrlIndex.Get(r.ring[:])), success)
	}
	return true
}
