package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// ECE is an offer in enhanced connection establishment, by which two adapters of
// one vendor agree on features of their own, such as selective repeat. Package cm
// negotiates it. By hand, one end gives the other's offer to [QP.Modify] and
// answers with its own, which the other end then gives to Modify.
type ECE struct {
	_ struct{}
	// Vendor is zero for a device that takes no part.
	Vendor, Options uint32
}

// ECE returns the options that the QP offers, or after [QPChange.ECE] those that
// it has taken, until it is reset. It takes none of another vendor's.
func (qp *QP) ECE() ECE {
	qp.controlMu.Lock()
	defer qp.controlMu.Unlock()
	return qp.ece
}

// proposing makes a move between states that carries the peer's offer, if any.
func (qp *QP) proposing(offer *ECE, modify driver.Command) (err error) {
	var taken uint32
	if offer != nil && qp.negotiate != nil && offer.Vendor == qp.ece.Vendor && offer.Options != 0 {
		taken, err = qp.negotiate(offer.Options, modify)
	} else {
		err = modify(kernel.DriverData{})
	}
	if offer != nil && err == nil {
		qp.ece.Options = taken
	}
	return err
}
