package mlx5

import (
	"math/bits"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/cpu"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
)

// be32 and be64 convert between this CPU's byte order and the adapter's. Storing
// through encoding/binary would do, but the compiler splits such a store into
// bytes when it can see how the value was put together.
func be32(v uint32) uint32 {
	if cpu.IsBigEndian {
		return v
	}
	return bits.ReverseBytes32(v)
}

func be64(v uint64) uint64 {
	if cpu.IsBigEndian {
		return v
	}
	return bits.ReverseBytes64(v)
}

// record is a doorbell record: two big-endian counters that the adapter reads.
type record [2]uint32

// The words of a QP's or SRQ's record, and of a CQ's.
const (
	recordRecv, recordSend    = 0, 1
	recordConsumed, recordArm = 0, 1
)

// queueMemory is what the kernel pins for one queue.
type queueMemory struct {
	ring   []byte
	record *record
	pool   *recordPool
	page   *recordPage
}

func (d *device) newQueueMemory(size int) (m queueMemory, err error) {
	if m.ring, err = d.kernel.MapAnonymous(size, sys.Private); err != nil {
		return m, err
	}
	m.pool = &d.records
	if m.page, m.record, err = m.pool.get(); err != nil {
		d.kernel.Unmap(m.ring)
	}
	return m, err
}

func (m *queueMemory) addresses() (ring, record uint64) {
	return abi.Address(m.ring), abi.Address(abi.Bytes(m.record))
}

func (m *queueMemory) free() {
	m.pool.kernel.Unmap(m.ring)
	m.pool.put(m.page, m.record)
}

// refused frees the memory of a queue that the kernel would not create.
func (m *queueMemory) refused(err error) error {
	m.free()
	return &driver.PinError{Bytes: len(m.ring), Err: err}
}

// recordPool shares pages among records, each on a cache line of its own. The
// kernel knows a page by its address for as long as a queue uses it.
type recordPool struct {
	kernel *kernel.Context
	stride int

	mu sync.Mutex
	// partial has the pages with room.
	partial []*recordPage
}

type recordPage struct {
	memory []byte
	unused []*record
	// at is the page's place in partial, while it has room.
	at int
}

func (p *recordPool) get() (*recordPage, *record, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.partial) == 0 {
		memory, err := p.kernel.MapAnonymous(os.Getpagesize(), sys.Private)
		if err != nil {
			return nil, nil, err
		}
		page := &recordPage{memory: memory}
		for line := range slices.Chunk(memory, p.stride) {
			page.unused = append(page.unused, abi.View[record](line))
		}
		p.addPartial(page)
	}
	page := p.partial[len(p.partial)-1]
	r := page.unused[len(page.unused)-1]
	page.unused = page.unused[:len(page.unused)-1]
	if len(page.unused) == 0 {
		p.removePartial(page)
	}
	*r = record{}
	return page, r, nil
}

func (p *recordPool) put(page *recordPage, r *record) {
	p.mu.Lock()
	defer p.mu.Unlock()
	page.unused = append(page.unused, r)
	if len(page.unused) == 1 {
		p.addPartial(page)
	}
	if len(page.unused) == len(page.memory)/p.stride {
		p.removePartial(page)
		p.kernel.Unmap(page.memory)
	}
}

func (p *recordPool) addPartial(page *recordPage) {
	page.at, p.partial = len(p.partial), append(p.partial, page)
}

func (p *recordPool) removePartial(page *recordPage) {
	last := p.partial[len(p.partial)-1]
	p.partial[page.at], last.at = last, page.at
	p.partial = slices.Delete(p.partial, len(p.partial)-1, len(p.partial))
}
