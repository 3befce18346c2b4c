package uverbs

import (
	"fmt"
	"math"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
)

// The bits of enum ib_odp_general_cap_bits.
const pagesExplicitly, pagesImplicitly = 1 << 0, 1 << 1

// paging says which of a transport's queues can wait for a page: enum ib_odp_transport_cap_bits.
type paging uint32

const pagesForSends, pagesForReceives, pagesForShared paging = 1 << 0, 1 << 1, 1 << 5

func newPaging(reported *abi.ExQueryDeviceResp) map[QPType]paging {
	caps := abi.ViewAll[paging](reported.ODPCaps.PerTransportCaps[:])
	// The kernel does not report DC's here, so RC's stand in for them.
	return map[QPType]paging{RC: caps[0], UC: caps[1], UD: caps[2], XRCSend: paging(reported.XRCODPCaps), DCInitiator: caps[0]}
}

func (q *workQueue) allowPaging(allowed bool) {
	if allowed {
		q.sinkExcused |= permitPinned
		q.sourceExcused |= permitPinned
	}
}

// ImplicitMR is a key for all of the process's memory, with [OnDemand]. It makes regions
// without a system call. It is safe for concurrent use.
//
// Requests name only those regions, so that their memory stays alive and in place. Peers get no
// access through the key, which would reach Go's own heap and stacks, and outlive any region.
// For them, bind a window to a region, or register it by itself.
type ImplicitMR struct{ mr *MR }

// RegisterImplicit creates an implicit key. Its access is any of [LocalWrite], [WindowBind]
// and [RelaxedOrdering].
func (pd *PD) RegisterImplicit(access Access) (*ImplicitMR, error) {
	mr, err := pd.newMR("register implicit region", 1, access&^OnDemand, nil, func(mr *MR) error {
		if err := pd.res.dev.require(FeatureImplicit); err != nil {
			return err
		}
		if access&remoteAccess != 0 {
			return invalid.Errorf("access %v would open the whole process to peers; use a window, or Register with OnDemand", access&remoteAccess)
		}
		mr.length, mr.access = math.MaxUint64, mr.access|OnDemand
		return mr.create(driver.MRConfig{}, pd.res.dev.kernel.RegisterMR)
	})
	if err != nil {
		return nil, err
	}
	return &ImplicitMR{mr}, nil
}

// Register returns a region for memory, which is as for [PD.Register]. It has the key's access.
func (m *ImplicitMR) Register(memory []byte) (*MR, error) {
	whole := m.mr
	return whole.pd.newMR("register implicitly", len(memory), whole.access, &whole.res, func(mr *MR) error {
		mr.borrow(memory)
		mr.pinner.Pin(&memory[0])
		mr.region, mr.rkey, mr.start = whole.region, whole.rkey, abi.Address(memory)
		mr.open(mr.start)
		return nil
	})
}

// sharesKey reports whether the region is one of an ImplicitMR's.
func (mr *MR) sharesKey() bool { return mr.res.needs[0] != &mr.pd.res }

// Close closes the key. It returns [ErrInUse] while one of its regions is open.
func (m *ImplicitMR) Close() error { return m.mr.Close() }

// Advice says what [Slice.Prefetch] prepares for.
type Advice uint8

// The kinds of advice.
const (
	// PrefetchRead brings in pages that the device will read.
	PrefetchRead Advice = abi.IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH
	// PrefetchWrite brings in pages that it will write too, in a region with [LocalWrite].
	PrefetchWrite Advice = abi.IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE
	// PrefetchResident tells the device of the pages that are in memory already, and brings in none.
	PrefetchResident Advice = abi.IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT
)

func (a Advice) String() string {
	return nameOf([]string{PrefetchRead: "read", PrefetchWrite: "write", PrefetchResident: "resident"}, "Advice", a)
}

// Prefetch returns once the device has the pages of a slice with [OnDemand], so that requests
// need not wait for them. The kernel may take them back at any time.
func (s Slice) Prefetch(advice Advice) error {
	if s.length == 0 {
		return nil
	}
	mr := s.mr
	return mr.res.control("prefetch "+mr.res.name, func() error {
		switch {
		case advice > PrefetchResident:
			return invalid.Errorf("the advice is %d, which is unknown", advice)
		case mr.access&OnDemand == 0:
			return invalid.Errorf("the region lacks OnDemand, so its pages are pinned already")
		case advice == PrefetchWrite && mr.access&LocalWrite == 0:
			return fmt.Errorf("%w: the region lacks LocalWrite", ErrAccess)
		}
		const step = 1 << 30
		for done := uint64(0); done < s.length; done += step {
			pages := abi.SGE{Addr: s.addr + done, Length: uint32(min(step, s.length-done)), Lkey: mr.region.LKey}
			if err := mr.res.dev.kernel.Prefetch(mr.pd.res.handle, uint8(advice), pages); err != nil {
				return err
			}
		}
		return nil
	})
}
