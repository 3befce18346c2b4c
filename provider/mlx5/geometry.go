package mlx5

import (
	"cmp"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
)

// service is how the adapter treats one type of QP.
type service struct {
	// address is how many segments follow the control segment to say where a request goes,
	// and operands the most that then come before data of any length.
	address, operands int
	// flags are for its creation.
	flags uint32
	// entries is what the CQEs of its receives have.
	entries entryClass
	// scatters says that it can have payloads scattered to CQEs.
	scatters bool
}

var services = map[driver.QPType]service{
	driver.RC:          {operands: 1, scatters: true},
	driver.UC:          {operands: 1, scatters: true},
	driver.UD:          {address: addressSegments, entries: datagramEntries, scatters: true},
	driver.XRCSend:     {address: 1, operands: 1},
	driver.DCInitiator: {address: addressSegments, operands: 1, flags: abi.MLX5_QP_FLAG_TYPE_DCI},
	driver.DCTarget:    {flags: abi.MLX5_QP_FLAG_TYPE_DCT},
	driver.RawPacket:   {address: 1, operands: 1, entries: frameEntries},
}

// header is how many segments can precede the data.
func (s service) header() int { return 1 + s.address + s.operands }

// maxSendSegments is the adapter's limit, or the most that a control segment counts.
func (d *device) maxSendSegments() int { return min(int(d.limits.MaxSQDescSz)/segmentSize, 63) }

func (d *device) maxInline(t driver.QPType) int {
	return (d.maxSendSegments()-services[t].header())*segmentSize - inlineHeaderSize
}

// maxListSegments is the most slices that one entry can bind.
func (d *device) maxListSegments() int {
	return (d.maxSendSegments() - keyListAt) &^ (segmentsPerBlock - 1)
}

// geometry is the size of a QP's rings.
type geometry struct {
	// entryBlocks is the size of the largest send entry.
	entryBlocks, sendBlocks int
	recvEntries, recvStride int
}

func (d *device) measure(c driver.QPConfig) (g geometry, err error) {
	header := services[c.Type].header()
	if err := cmp.Or(
		invalid.Range("SendSGEs", c.SendSGEs, d.maxSendSegments()-header),
		invalid.Range("MaxInline", c.MaxInline, d.maxInline(c.Type)),
		invalid.Range("RecvSGEs", c.RecvSGEs, int(d.limits.MaxRQDescSz)/segmentSize),
		invalid.Range("RecvDepth", c.RecvDepth, int(d.limits.MaxRecvWR)),
	); err != nil {
		return g, err
	}
	segments := header + max(c.SendSGEs, inlineSegments(c.MaxInline))
	if c.Transport.Operations.Has(driver.OpFetchAdd) {
		segments = max(segments, header+2) // Its operands, and its result.
	}
	if c.BindSGEs != 0 {
		segments = max(segments, keyListAt+c.BindSGEs)
	}
	g.entryBlocks = int(blocksFor(uint32(segments)))
	// Positions have 16 bits, and a full ring must not look like an empty one.
	maxDepth := min(int(d.limits.MaxSendWqebb), 1<<15) / g.entryBlocks
	if err := invalid.Range("with these SendSGEs, MaxInline and Windows, SendDepth", c.SendDepth, maxDepth); err != nil {
		return g, err
	}
	if c.SendDepth != 0 {
		g.sendBlocks = driver.CeilPow2(c.SendDepth * g.entryBlocks)
	}
	if c.RecvDepth != 0 {
		g.recvStride = driver.CeilPow2(c.RecvSGEs)
		// The send ring comes next, and must start at a block.
		g.recvEntries = driver.CeilPow2(max(c.RecvDepth, segmentsPerBlock/g.recvStride))
	}
	return g, nil
}

// sizes returns what the rings have room for.
func (g geometry) sizes(s service) driver.Sizes {
	data := g.entryBlocks*segmentsPerBlock - s.header()
	return driver.Sizes{
		SendDepth: g.sendBlocks / g.entryBlocks, SendSGEs: data, MaxInline: data*segmentSize - inlineHeaderSize,
		RecvDepth: g.recvEntries, RecvSGEs: g.recvStride,
	}
}

func blocksFor(segments uint32) uint32 { return (segments + segmentsPerBlock - 1) / segmentsPerBlock }
