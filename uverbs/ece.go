package uverbs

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
	defer qp.unlockControl()
	return qp.ece
}
