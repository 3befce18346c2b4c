package rdmanet_test

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

// The mock's idea of the protocol is taken from librdmacm, apart from the package's.
const (
	opSGL, opIOMap, opControl = 4 << 29, 6 << 29, 7 << 29
	ctrlDisconnect            = opControl
	ctrlKeepAlive             = opControl | 1
	ctrlShutdown              = opControl | 2

	mockCredits, mockBuffer = 32, 4096
)

type sge struct {
	Addr     uint64
	Key, Len uint32
}

func (s sge) at(offset uint64) uverbs.Remote {
	return uverbs.Remote{Addr: s.Addr + offset, Key: uverbs.RKey(s.Key)}
}

type connData struct {
	Version, Flags uint8
	Credits        uint16
	Reserved       [4]uint8
	SGL, Buffer    sge
}

func encode(order binary.ByteOrder, value any) []byte {
	b, err := binary.Append(nil, order, value)
	if err != nil {
		panic(err)
	}
	return b
}

// A mock is a peer that does only what its test says.
type mock struct {
	*rdmatest.Side
	link         *cm.Conn
	ours, theirs connData
}

type mockOrigin interface {
	NewQP(*uverbs.PD, uverbs.QPConfig) (*uverbs.QP, error)
	Close() error
}

func newMock(t *testing.T, origin mockOrigin, receives int) *mock {
	t.Helper()
	pd := must(rdmatest.Open(t).NewPD())(t)
	t.Cleanup(func() { check(t, origin.Close()) })
	cq, mr := must(pd.Device().NewCQ(uverbs.CQConfig{}))(t), must(pd.Alloc(2*mockBuffer, uverbs.RemoteWrite))(t)
	m := &mock{Side: &rdmatest.Side{PD: pd, CQ: cq, MR: mr, QP: must(origin.NewQP(pd, uverbs.QPConfig{SendCQ: cq}))(t)}}
	m.Recv(t, make([]uverbs.RecvWR, receives)...)
	region := mr.Remote()
	m.ours = connData{
		Version: 1, Credits: mockCredits,
		SGL: sge{region.Addr + mockBuffer, uint32(region.Key), 2}, Buffer: sge{region.Addr, uint32(region.Key), mockBuffer},
	}
	if cpu.IsBigEndian {
		m.ours.Flags = 1
	}
	return m
}

func mockFor(t *testing.T, l net.Listener, receives int) (*mock, *cm.Route) {
	t.Helper()
	route := must(cm.Resolve(rdmatest.Context(t), l.Addr().String(), cm.Options{}))(t)
	return newMock(t, route, receives), route
}

func (m *mock) connect(t *testing.T, route *cm.Route, l net.Listener) *rdmanet.Conn {
	t.Helper()
	m.link = must(route.Connect(rdmatest.Context(t), encode(binary.BigEndian, m.ours)))(t)
	t.Cleanup(func() { check(t, m.link.Close()) })
	must(binary.Decode(m.link.PrivateData(), binary.BigEndian, &m.theirs))(t)
	return accept(t, l)
}

// withMock returns a connection from a mock that has taken its first grant.
func withMock(t *testing.T, config rdmanet.Config) (*rdmanet.Conn, *mock) {
	t.Helper()
	notOnIWARP(t)
	l := listen(t, config)
	m, route := mockFor(t, l, mockCredits)
	conn := m.connect(t, route, l)
	m.Succeed(t)
	return conn, m
}

func (m *mock) write(t *testing.T, imm uint32, length int, to uverbs.Remote) {
	t.Helper()
	m.Send(t, uverbs.SendWR{Op: uverbs.OpWriteImm, Flags: uverbs.Unsignaled, Imm: imm, Local: m.MR.Slice(0, length), Remote: to})
}

func (m *mock) offer(t *testing.T, slot uint64, buffer sge) {
	t.Helper()
	m.Send(t, uverbs.SendWR{
		Op: uverbs.OpWriteImm, Flags: uverbs.Unsignaled, Imm: opSGL | mockCredits,
		Inline: encode(binary.NativeEndian, buffer), Remote: m.theirs.SGL.at(16 * slot),
	})
}

func (m *mock) wantDisconnected(t *testing.T) {
	t.Helper()
	eventually(t, "the mock to be disconnected", func() bool { return m.link.Err() != nil })
}

func TestPeerBreaksTheProtocol(t *testing.T) {
	const afterTheEnd = "after the end of its stream"
	var nowhere uverbs.Remote
	for want, act := range map[string]func(*testing.T, *mock){
		"wrote 1 bytes and announced 536870911": func(t *testing.T, m *mock) { m.write(t, 1<<29-1, 1, m.theirs.Buffer.at(3)) },
		"wrote 0 bytes and announced 10":        func(t *testing.T, m *mock) { m.write(t, 10, 0, nowhere) },
		"wrote 4094 bytes with room for 4093":   func(t *testing.T, m *mock) { m.write(t, 4094, 4094, m.theirs.Buffer.at(3)) },
		afterTheEnd: func(t *testing.T, m *mock) {
			m.write(t, ctrlShutdown, 0, nowhere)
			m.write(t, 1, 1, m.theirs.Buffer.at(3))
		},
		"granted 33 credits":                func(t *testing.T, m *mock) { m.write(t, opSGL|(mockCredits+1), 0, nowhere) },
		"granted 65535 credits":             func(t *testing.T, m *mock) { m.write(t, opSGL|0xffff, 0, nowhere) },
		"unknown message 0xc0000000":        func(t *testing.T, m *mock) { m.write(t, opIOMap, 0, nowhere) },
		"0x80000020 with 8 bytes":           func(t *testing.T, m *mock) { m.write(t, opSGL|mockCredits, 8, m.theirs.SGL.at(16)) },
		"offered 0 bytes":                   func(t *testing.T, m *mock) { m.offer(t, 1, sge{Addr: 4096}) },
		"offered 2 bytes at 0xffffffffffff": func(t *testing.T, m *mock) { m.offer(t, 1, sge{Addr: math.MaxUint64, Len: 2}) },
		"more than 2 buffers": func(t *testing.T, m *mock) {
			m.offer(t, 1, m.ours.Buffer)
			m.offer(t, 0, m.ours.Buffer)
		},
		"used a send": func(t *testing.T, m *mock) { m.Send(t, uverbs.SendWR{Op: uverbs.OpSend}) },
	} {
		t.Run(want, func(t *testing.T) {
			conn, m := withMock(t, smallest)
			pattern(m.MR.Bytes()[:3], 0)
			m.write(t, 3, 3, m.theirs.Buffer.at(0))
			m.write(t, ctrlKeepAlive, 0, nowhere) // As old versions of librdmacm send it.
			act(t, m)

			m.wantDisconnected(t)
			wantError(t, writeError(conn), syscall.EPROTO, want)
			check(t, receive(conn, 3))
			if want == afterTheEnd {
				wantEOF(t, conn)
			} else {
				wantError(t, readError(conn), syscall.EPROTO, want)
			}
			check(t, conn.Close())
		})
	}
}

func TestPeerOffersMemoryThatItLacks(t *testing.T) {
	notOnIWARP(t)
	l := listen(t, smallest)
	m, route := mockFor(t, l, mockCredits)
	m.ours.Buffer.Addr += 1 << 20
	conn := m.connect(t, route, l)
	check(t, writeError(conn))
	wantError(t, readError(conn), syscall.ECONNRESET)
	wantError(t, conn.Close(), syscall.ECONNRESET)
}

// failure returns the status of the mock's first failed send.
func (m *mock) failure(t *testing.T) uverbs.Status {
	t.Helper()
	for {
		if wc := rdmatest.Await(t, m.CQ, 1)[0]; wc.Op != uverbs.OpRecv && wc.Op != uverbs.OpRecvWrite {
			return wc.Status
		}
	}
}

func TestKeysOpenNothingElse(t *testing.T) {
	victim, owner := withMock(t, smallest)
	pattern(owner.MR.Bytes()[:8], 0)
	owner.write(t, 8, 8, owner.theirs.Buffer.at(0))

	for name, request := range map[string]func(*mock) (uverbs.Opcode, uverbs.Remote){
		"another connection's buffer": func(*mock) (uverbs.Opcode, uverbs.Remote) { return uverbs.OpWrite, owner.theirs.Buffer.at(0) },
		"past the slots":              func(m *mock) (uverbs.Opcode, uverbs.Remote) { return uverbs.OpWrite, m.theirs.SGL.at(2*16 - 7) },
		"reading":                     func(m *mock) (uverbs.Opcode, uverbs.Remote) { return uverbs.OpRead, m.theirs.Buffer.at(0) },
	} {
		t.Run(name, func(t *testing.T) {
			conn, m := withMock(t, smallest)
			op, remote := request(m)
			m.Send(t, uverbs.SendWR{Op: op, Local: m.MR.Slice(0, 8), Remote: remote})
			// The disconnection that follows may overtake the refusal.
			if status := m.failure(t); status != uverbs.StatusRemoteAccess && status != uverbs.StatusFlushed {
				t.Errorf("the request ended with %v", status)
			}
			wantError(t, readError(conn), syscall.ECONNRESET)
		})
	}
	check(t, receive(victim, 8))
}

var badGreetings = map[string]func(*connData){
	"version 0":          func(c *connData) { *c = connData{} },
	"version 2":          func(c *connData) { c.Version = 2 },
	"no credits":         func(c *connData) { c.Credits = 0 },
	"1 slots":            func(c *connData) { c.SGL.Len = 1 },
	"offered 32 bytes":   func(c *connData) { c.SGL.Addr = math.MaxUint64 - 16 },
	"offered 0 bytes":    func(c *connData) { c.Buffer.Len = 0 },
	"offered 4096 bytes": func(c *connData) { c.Buffer.Addr = math.MaxUint64 - 4000 },
}

func TestListenerRefusesBadGreetings(t *testing.T) {
	config := smallest
	config.MaxPending = 1
	l := listen(t, config)
	for name, spoil := range badGreetings {
		m, route := mockFor(t, l, 1)
		spoil(&m.ours)
		if _, err := route.Connect(rdmatest.Context(t), encode(binary.BigEndian, m.ours)); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("%s: got %v, want a refusal", name, err)
		}
	}
	a, b := dial(t, smallest, l.Addr().String()), accept(t, l)
	check(t, send(a, 10))
	check(t, receive(b, 10))
}

func TestDialRefusesBadGreetings(t *testing.T) {
	l := must(cm.Listen(anyPort(t), cm.Options{}))(t)
	defer l.Close()
	for want, spoil := range badGreetings {
		dialed := background(t, func() error { return errorOf(smallest.Dial(t.Context(), l.Addr().String())) })
		request := must(l.Next(rdmatest.Context(t)))(t)
		m := newMock(t, request, 1)
		spoil(&m.ours)
		if link, err := request.Accept(rdmatest.Context(t), encode(binary.BigEndian, m.ours)); err == nil {
			defer link.Close()
		}
		wantError(t, dialed(), syscall.EPROTO, want)
	}
}

// A peer whose disconnection is lost has just fallen silent.
func TestCloseAfterAPeerThatIsGone(t *testing.T) {
	config := smallest
	config.KeepAlive, config.Linger, config.CM.AckTimeout = -1, time.Hour, uverbs.Forever
	leave := func(t *testing.T, conn *rdmanet.Conn, m *mock, last uint32) {
		m.write(t, last, 0, uverbs.Remote{})
		wantEOF(t, conn)
		check(t, m.QP.Reset())
	}
	t.Run("it closed", func(t *testing.T) {
		conn, m := withMock(t, config)
		check(t, writeError(conn))
		leave(t, conn, m, ctrlDisconnect)
		check(t, background(t, conn.Close)())
	})
	t.Run("both streams ended", func(t *testing.T) {
		conn, m := withMock(t, config)
		check(t, errors.Join(writeError(conn), conn.CloseWrite()))
		eventually(t, "the acknowledgement", conn.Idle)
		leave(t, conn, m, ctrlShutdown)
		check(t, background(t, conn.Close)())
	})
	t.Run("it has yet to read", func(t *testing.T) {
		conn, m := withMock(t, config)
		leave(t, conn, m, ctrlShutdown)
		check(t, errors.Join(writeError(conn), conn.CloseWrite()))
		if conn.PeerHasFinished() {
			t.Error("Close would not linger")
		}
		closed := background(t, conn.Close)
		check(t, m.link.Close())
		wantError(t, closed(), syscall.ECONNRESET)
	})
}

func TestWritesKeepWithinCredits(t *testing.T) {
	conn, m := withMock(t, rdmanet.Config{})
	const usable = mockCredits - 8
	for range usable {
		check(t, writeError(conn))
	}
	check(t, conn.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
	wantTimeout(t, writeError(conn), os.ErrDeadlineExceeded)
	check(t, conn.SetWriteDeadline(time.Time{}))
	m.write(t, opSGL|(mockCredits+1), 0, uverbs.Remote{})
	check(t, background(t, func() error { return writeError(conn) })())
	if got := rdmatest.Await(t, m.CQ, usable+1); slices.ContainsFunc(got, func(wc uverbs.Completion) bool { return wc.Imm != 1 }) {
		t.Errorf("the mock got %+v", got)
	}
}
