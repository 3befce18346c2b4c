package engine

// Traffic counts the PCIe transactions that an adapter would take part in for the
// work of user QPs and CQs. They are not the model's own accesses, which also check
// what the driver wrote. docs/connectx-model.md gives the rules.
type Traffic struct {
	MMIOWrites, DMAReads, DMAWrites uint64
}

// The most bytes in one transaction: usual values of PCIe's Max_Read_Request_Size
// and Max_Payload_Size.
const (
	maxRead  = 512
	maxWrite = 256
)

// Traffic returns the totals since the device was attached.
func (d *Device) Traffic() Traffic {
	d.lock()
	defer d.unlock()
	return d.traffic
}

// meter counts for one queue. The kernel's queues have the zero value, which does not.
type meter struct{ *Traffic }

func (d *Device) meter(kernel bool) meter {
	if kernel {
		return meter{}
	}
	return meter{&d.traffic}
}

func pieces(bytes, most uint64) uint64 { return (bytes + most - 1) / most }

func (m meter) mmioWrite() {
	if m.Traffic != nil {
		m.MMIOWrites++
	}
}

func (m meter) read(bytes uint64) {
	if m.Traffic != nil {
		m.DMAReads += pieces(bytes, maxRead)
	}
}

// spareRead takes back a read, of bytes that turned out to come with their doorbell.
func (m meter) spareRead(bytes uint64) {
	if m.Traffic != nil {
		m.DMAReads -= pieces(bytes, maxRead)
	}
}

func (m meter) write(bytes uint64) {
	if m.Traffic != nil {
		m.DMAWrites += pieces(bytes, maxWrite)
	}
}

// scatter counts the writes that put bytes in a list of data segments, which holds them.
func (m meter) scatter(list []byte, bytes uint64) {
	for ; bytes > 0; list = list[segmentSize:] {
		n := min(decodePointer(list).length, bytes)
		m.write(n)
		bytes -= n
	}
}
