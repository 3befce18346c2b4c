package engine

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

func plain(name string, value uint64) record.Field {
	return record.Field{Name: name, Value: value}
}

func object(name string, number uint32) record.Field {
	return record.Field{Name: name, Value: uint64(number), Class: record.Object}
}

func (q *qp) recorded() bool { return !q.Kernel && q.dev.Log.Active() }

func (q *qp) recordDoorbell(uar uint32, offset int, word []byte) *record.Record {
	if !q.recorded() {
		return nil
	}
	r := &record.Record{Kind: record.Doorbell, Name: wqe(word).opcode().String(), Fields: []record.Field{
		object("qpn", q.number),
		object("uar", uar),
		{Name: "offset", Value: uint64(offset), Class: record.Address},
		plain("index", ctrlIndex.Get(word)),
		plain("ds", ctrlSegments.Get(word)),
		plain("record", uint64(q.dev.loadRecord(q.Record+sendCounter))),
	}}
	q.dev.Log.Add(r)
	return r
}

func (c *cq) recordArm(uar uint32, doorbell []byte) {
	if c.Kernel || !c.dev.Log.Active() {
		return
	}
	c.dev.Log.Add(&record.Record{Kind: record.Arm, Fields: []record.Field{
		object("cqn", c.number),
		object("uar", uar),
		plain("sequence", armSequence.Get(doorbell)),
		plain("solicited", armSolicited.Get(doorbell)),
		plain("index", armIndex.Get(doorbell)),
		plain("record", uint64(c.dev.loadRecord(c.Record+armWord))),
	}})
}

// recordKeyChange records the kernel's requests too, since ibv_reg_mr is one.
func (q *qp) recordKeyChange(key uint32, w wqe) {
	if !q.dev.Log.Active() {
		return
	}
	r := &record.Record{Kind: record.UMR, Fields: []record.Field{object("mkey", key)}}
	for _, f := range keyFields {
		if umrMask.Get(w)&f.mask != 0 {
			r.Fields = append(r.Fields, ifc.MKey.Name(f.field, umrKeyContext.Bytes(w)))
		}
	}
	q.dev.Log.Add(r)
}

// marker notes which bytes of a recorded WQE are not plain.
type marker struct{ record.Record }

func newMarker(kind record.Kind, entry []byte, fields ...record.Field) *marker {
	return &marker{record.Record{Kind: kind, Fields: fields, Bytes: slices.Clip(slices.Clone(entry))}}
}

// mark classes part, which must be a slice of m.Bytes.
func (m *marker) mark(part []byte, class record.Class) {
	if len(part) > 0 {
		m.Ranges = append(m.Ranges, record.Range{Offset: cap(m.Bytes) - cap(part), Length: len(part), Class: class})
	}
}

func (m *marker) markPointer(segment []byte) {
	m.mark(dataKey.Bytes(segment), record.Object)
	m.mark(dataAddress.Bytes(segment), record.Address)
}

// recordReceive records an entry whose scatter list starts at listAt.
func (q *qp) recordReceive(slot int, entry []byte, listAt int) {
	if !q.recorded() {
		return
	}
	m := newMarker(record.Receive, entry, object("qpn", q.number), plain("slot", uint64(slot)))
	for list := m.Bytes[listAt:]; len(list) > 0; list = list[segmentSize:] {
		if dataKey.Get(list) == EndOfList {
			m.mark(list[segmentSize:], record.Unused)
			break
		}
		m.markPointer(list)
	}
	q.dev.Log.Add(&m.Record)
}

func (q *qp) recordSend(original wqe) {
	if !q.recorded() {
		return
	}
	m := newMarker(record.Send, original,
		object("qpn", q.number), plain("index", uint64(q.sent)), plain("slot", uint64(int(q.sent)%q.SendBlocks)))
	w := wqe(m.Bytes)
	m.Name = w.opcode().String()
	m.mark(ctrlQP.Bytes(w), record.Object)
	switch w.opcode() {
	case opUMR, opSendInvalidate:
		m.mark(ctrlImmediate.Bytes(w), record.Object)
	case opSendImmediate, opWriteImmediate:
	default:
		m.mark(ctrlImmediate.Bytes(w), record.Unused)
	}
	if w.opcode() == opUMR {
		m.markUMR(w)
	} else if p, ok := w.split(q.Transport, operations[w.opcode()]); ok {
		m.markParts(q, p)
	}
	q.dev.Log.Add(&m.Record)
}

func (m *marker) markParts(q *qp, p parts) {
	if len(p.av) > 0 {
		m.mark(avQP.Bytes(p.av), record.Object)
		// Without a flow label, drivers pick the UDP source port at random.
		if q.port().Ethernet && !avFlowLabel.Bool(p.av) {
			m.mark(avLID.Bytes(p.av), record.Object)
		}
	}
	if len(p.xrc) > 0 {
		m.mark(xrcSRQ.Bytes(p.xrc), record.Object)
		m.mark(p.xrc[xrcSRQ.End():], record.Unused)
	}
	if len(p.remote) > 0 {
		m.mark(remoteAddress.Bytes(p.remote), record.Address)
		m.mark(remoteKey.Bytes(p.remote), record.Object)
	}
	if wqe(m.Bytes).opcode() == opFetchAdd {
		m.mark(atomicCompare.Bytes(p.atomic), record.Unused)
	}
	for list := p.data; len(list) > 0; {
		if !dataInline.Bool(list) {
			m.markPointer(list)
			list = list[segmentSize:]
			continue
		}
		data, rest, ok := inlineBytes(list)
		if !ok {
			return
		}
		m.mark(list[dataCount.End()+len(data):len(list)-len(rest)], record.Unused)
		list = rest
	}
}

// markUMR marks the bytes of the key context that the mask leaves out, and
// those that hold a number or an address.
func (m *marker) markUMR(w wqe) {
	if len(w) < umrTranslationAt {
		return
	}
	context := umrKeyContext.Bytes(w)
	classes := slices.Repeat([]record.Class{record.Unused}, len(context))
	for _, f := range keyFields {
		for i := f.field.Start(); i < f.field.End() && umrMask.Get(w)&f.mask != 0; i++ {
			classes[i] = ifc.MKey.Name(f.field, context).Class
		}
	}
	for start, end := 0, 0; start < len(classes); start = end {
		for end < len(classes) && classes[end] == classes[start] {
			end++
		}
		if classes[start] != record.Plain {
			m.mark(context[start:end], classes[start])
		}
	}
	for list := w[umrTranslationAt:]; len(list) > 0; list = list[segmentSize:] {
		m.markPointer(list)
	}
}
