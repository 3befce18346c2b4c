package engine

// Mischief is harm done on purpose to what a device's user QPs send. Each
// count runs down in turn, in the order of the fields.
type Mischief struct {
	// Spare lets this many transmissions pass.
	Spare int
	// Drop loses this many transmissions. RC sends a lost message again after
	// its timeout, and that counts as another.
	Drop int
	// Corrupt inverts the last byte of this many payloads, with no error on
	// either side. Messages without a payload do not count.
	Corrupt int
}

// SetMischief replaces whatever mischief is left to do.
func (d *Device) SetMischief(m Mischief) {
	d.lock()
	defer d.unlock()
	d.mischief = m
}

// interfere reports whether m is lost, and may mark it to be corrupted.
func (d *Device) interfere(m *message) (lost bool) {
	switch left := &d.mischief; {
	case m.from.Kernel:
	case left.Spare > 0:
		left.Spare--
	case left.Drop > 0:
		left.Drop--
		return true
	case left.Corrupt > 0 && m.length > 0:
		m.corrupt = true
	}
	return false
}
