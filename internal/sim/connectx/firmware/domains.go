package firmware

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// inUser is the user context (DEVX) on whose behalf a command comes, or zero.
var inUser = ifc.Bits(0x10, 16)

// domain is a protection domain.
type domain struct {
	user uint32
	// kernel is whether it has had a key for bus addresses, which no program gets.
	kernel bool
}

func (f *Firmware) allocPD(r request) error {
	number := f.nextID()
	f.domains[number] = &domain{user: inUser.Uint32(r.in)}
	return r.created(number, nil)
}

func (f *Firmware) deallocPD(r request) error {
	if f.domains[r.object()] == nil {
		return engine.ErrNoObject
	}
	delete(f.domains, r.object())
	return nil
}

// checkUserKey holds a key that a program has described itself, and the kernel only
// passed on, to what a program may have.
func (f *Firmware) checkUserKey(user uint32, m engine.MKey) error {
	const block = 64
	if pd := f.domains[m.PD]; pd == nil || pd.user != user {
		return fmt.Errorf("%w: the user context has no PD %#x", engine.ErrNoObject, m.PD)
	}
	if m.Mode != engine.Indirect || m.Capacity%block != 0 {
		return fmt.Errorf("%w: a program's key is indirect, with a list of whole blocks", engine.ErrParameter)
	}
	return nil
}
