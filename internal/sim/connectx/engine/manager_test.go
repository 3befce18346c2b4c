package engine

import (
	"bytes"
	"slices"
	"testing"
)

const testManagerLID = 9

func portGID(port byte) []byte { return []byte{0xfe, 0x80, 15: port} }

// inquirer is QP 1 of the first of two managed ports.
func inquirer(t *testing.T) *end {
	r := newRig(t, func(c *Config, _ *QPAttr) {
		c.Ports = []Port{
			{MTU: 4096, LID: 1, PKeys: []uint16{0xffff, 0x8001}, GIDs: []GID{{Address: [16]byte(portGID(1))}}, ManagerLID: testManagerLID},
			{MTU: 1024, LID: 2, PKeys: []uint16{0xffff}, GIDs: []GID{{Address: [16]byte(portGID(2))}}, ManagerLID: testManagerLID},
		}
	})
	e := r.newEnd(GSI, true)
	r.attr.QKey = 0x80010000
	e.connect(e, r.attr)
	return e
}

// ask returns the status and the record of the administrator's answer.
func (e *end) ask(method, attribute byte, components uint64, record []byte) (uint16, []byte) {
	e.t.Helper()
	mad := slices.Concat([]byte{1, 3, 2, method, 15: 0x77, 17: attribute, 47: 0}, be.AppendUint64(nil, components), record)
	clear(e.bytes())
	copy(e.bytes(), mad)
	e.receive(dataSegment(40+256, e.key, e.buf+1024))
	e.post(e.build(opSend, []byte{0x80, 0x01, 8: 0x80, 11: 1, 15: testManagerLID, 47: 0}, e.data(256)))
	e.expect(0)
	e.expect(0)
	answer := e.bytes()[1024+40:][:256]
	if want := map[byte]byte{0x01: 0x81, 0x02: 0x81, 0x12: 0x92, 0x15: 0x95}[method]; answer[3] != want || answer[15] != 0x77 {
		e.t.Errorf("the answer's header is %x, want method %#x and the query's transaction", answer[:24], want)
	}
	return be.Uint16(answer[4:]), answer[56:]
}

func TestPathRecords(t *testing.T) {
	e := inquirer(t)
	const ends, partition = 0b1100, 1 << 13
	path := func(to byte, pkey uint16) []byte {
		return be.AppendUint16(slices.Concat(make([]byte, 8), portGID(to), portGID(1), make([]byte, 10)), pkey)
	}
	status, got := e.ask(0x01, 0x35, ends, path(2, 0))
	// Two LIDs, reversible, the default P_Key, and exactly: 1024 bytes, 100 Gb/s, a second.
	if want := []byte{0, 2, 0, 1, 9: 0x80, 0xff, 0xff, 14: 0x83, 0x90, 0x92}; status != 0 || !bytes.HasPrefix(got[40:], want) {
		t.Errorf("status %#x and path %x, want %x", status, got[40:64], want)
	}
	refused := func(name string, components uint64, record []byte, want uint16) {
		if status, _ := e.ask(0x01, 0x35, components, record); status != want {
			t.Errorf("%s: status %#x, want %#x", name, status, want)
		}
	}
	refused("no destination", 0b1000, path(2, 0), 0x600)
	refused("an unknown GID", ends, path(3, 0), 0x300)
	refused("a partition of one end", ends|partition, path(2, 0x8001), 0x300)
	e.number(0, e.SetLink(2, false))
	refused("a port that is down", ends, path(2, 0), 0x300)
	if status, _ := e.ask(0x12, 0x35, ends, path(1, 0)); status != 0x0c {
		t.Errorf("a query for a table: status %#x", status)
	}
}

func TestMemberRecords(t *testing.T) {
	e := inquirer(t)
	const join, leave, named, defined = 0x02, 0x15, 0x10003, 0x130c7
	broadcast, other := []byte{0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 12: 0xff, 0xff, 0xff, 0xff}, []byte{0xff, 0x12, 15: 1}
	member := func(group []byte, port, qkey, state byte) []byte {
		return slices.Concat(group, portGID(port), []byte{3: qkey, 8: 0xff, 0xff, 16: state})
	}
	for _, step := range []struct {
		name        string
		method      byte
		components  uint64
		record      []byte
		status, lid uint16
	}{
		{"join the broadcast group", join, named, member(broadcast, 1, 0, 1), 0, 0xc000},
		{"join for another port", join, named, member(broadcast, 2, 0, 1), 0x200, 0},
		{"join a unicast GID", join, defined, member(portGID(2), 1, 5, 1), 0x200, 0},
		{"create without a definition", join, named, member(other, 1, 5, 1), 0x600, 0},
		{"create as no full member", join, defined, member(other, 1, 5, 2), 0x200, 0},
		{"create", join, defined, member(other, 1, 5, 1), 0, 0xc001},
		{"join with another Q_Key", join, defined, member(other, 1, 6, 1), 0x200, 0},
		{"leave a state not held", leave, named, member(other, 1, 0, 2), 0x200, 0},
		{"leave", leave, named, member(other, 1, 0, 1), 0, 0},
		{"create anew with another Q_Key", join, defined, member(other, 1, 6, 8), 0, 0xc001},
	} {
		status, got := e.ask(step.method, 0x38, step.components, step.record)
		if lid := be.Uint16(got[36:]); status != step.status || lid != step.lid {
			t.Errorf("%s: status %#x and LID %#x, want %#x and %#x", step.name, status, lid, step.status, step.lid)
		}
	}
	e.number(0, firstError(e.SetLink(1, false), e.SetLink(1, true)))
	if status, _ := e.ask(leave, 0x38, named, member(broadcast, 1, 0, 1)); status != 0x200 {
		t.Errorf("a membership outlived the link: status %#x", status)
	}
}
