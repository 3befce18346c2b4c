package uverbs

import (
	"cmp"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// MRChange is what [MR.Reregister] changes. Nil fields are left alone.
type MRChange struct {
	_  [0]func()
	PD *PD
	// Memory is as for [PD.Register].
	Memory []byte
	Access *Access
}

// Reregister turns the region into a new one, which costs less than closing it and registering
// again. The keys may change or stay. The old MR and its slices are closed, so nothing may post them meanwhile.
//
// While a request or a window uses the region, it returns [ErrInUse]. That, like any mistake
// in the change, leaves the region as it was. After the kernel's refusal it is closed.
func (mr *MR) Reregister(change MRChange) (*MR, error) {
	d, pd := mr.res.dev, cmp.Or(change.PD, mr.pd)
	memory, iova, access := mr.memory, mr.addr, *cmp.Or(change.Access, &mr.access)
	changes := kernel.ChangeAccess
	if change.Memory != nil {
		memory, iova, changes = change.Memory, abi.Address(change.Memory), changes|kernel.ChangeMemory
	}
	if pd != mr.pd {
		changes |= kernel.ChangePD
	}
	var renewed *MR
	var spent bool
	op := "reregister " + mr.res.name
	err := d.control(op, func() (err error) {
		switch {
		case !d.Supports(FeatureReregister):
			return d.require(FeatureReregister)
		case mr.memory == nil, mr.sharesKey():
			return invalid.Errorf("a dma-buf or a region of an implicit key cannot be registered again")
		}
		renewed = pd.initMR(len(memory), access, nil)
		// Pages that were pinned only for reading, or not at all, must be pinned anew.
		const pinning = LocalWrite | WindowBind | OnDemand
		// mlx5 makes some changes to an OnDemand region only along with its memory.
		if (renewed.access^mr.access)&pinning != 0 || mr.access&OnDemand != 0 {
			changes |= kernel.ChangeMemory
		}
		return renewed.build(access, func(renewed *MR) error {
			renewed.borrow(memory)
			return renewed.registerBy(iova, func(request abi.RegMR, data kernel.DriverData) (abi.RegMRResp, error) {
				if err := mr.retireIfIdle(); err != nil {
					return abi.RegMRResp{}, err
				}
				response, err := d.kernel.ReregisterMR(mr.res.handle, changes, request, data)
				spent, mr.res.inKernel = true, err != nil
				return response, err
			})
		})
	}, &mr.res, &pd.res)
	if spent {
		_ = mr.Close() // Nothing uses it.
	}
	if err != nil {
		return nil, err
	}
	return renewed, nil
}

// retireIfIdle keeps new requests off the region, unless some use it already.
func (mr *MR) retireIfIdle() error {
	allowed := mr.permit.Swap(0)
	if allowed == 0 {
		return errClosed
	}
	mr.pd.uses.holdWhileQueued(&mr.res, mr.tag)
	l := &mr.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	if mr.res.idle() {
		return nil
	}
	mr.permit.Store(allowed)
	return fmt.Errorf("%w by %s", ErrInUse, mr.res.user())
}
