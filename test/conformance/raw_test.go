package conformance

import (
	"encoding/hex"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Each carries 22 bytes of UDP from port 1000 to 2000, from 02:00:00:00:00:01 to 02:00:00:00:00:02.
// The checksums were computed with Python, by RFC 1071.
var (
	// From 192.0.2.1 to 198.51.100.2.
	frame4 = decodeHex("0200000000020200000000010800450000320001000040118e83c0000201c633640203e807d0001e7e4f61206672616d6520666f7220726177207061636b6574")
	// From 2001:db8::1 to 2001:db8:1::2, on VLAN 7.
	frame6 = decodeHex("0200000000020200000000018100000786dd60000000001e114020010db800000000000000000000000120010db8000100000000000000000002" +
		"03e807d0001e0f1161206672616d6520666f7220726177207061636b6574")
)

func decodeHex(text string) []byte {
	b, _ := hex.DecodeString(text)
	return b
}

// newWire returns raw packet QPs on two openings of the device, since one does not hear itself.
func newWire(t *testing.T) (a, b *rdmatest.Side) {
	t.Helper()
	config := uverbs.QPConfig{Type: uverbs.RawPacket, SendDepth: 3, SendSGEs: 3, MaxInline: 100}
	a, b = rdmatest.NewSide(t, rdmatest.Open(t, uverbs.FeatureRawPacket), config), rdmatest.NewSide(t, rdmatest.Open(t), config)
	rdmatest.Check(t, errors.Join(a.QP.Activate(), b.QP.Activate()))
	return a, b
}

func TestRawFrames(t *testing.T) {
	a, b := newWire(t)
	flow := rdmatest.Must(b.QP.NewFlow(uverbs.FlowRule{DestinationMAC: frame4[:6]}))(t)
	blank := slices.Concat(frame4[:24], []byte{0, 0}, frame4[26:40], []byte{0, 0}, frame4[42:])
	whole := a.MR.Slice(0, len(frame4))
	for _, c := range []struct {
		wr         uverbs.SendWR
		sent, want []byte
	}{
		{uverbs.SendWR{Local: whole}, frame4, frame4},
		{uverbs.SendWR{Inline: frame6}, nil, frame6},
		{uverbs.SendWR{Local: whole.Slice(0, 5), SGL: []uverbs.Slice{{}, whole.Slice(5, 18), whole.Slice(18, len(frame4))}}, frame4, frame4},
		{uverbs.SendWR{Local: whole, Flags: uverbs.Checksum}, blank, frame4},
		{uverbs.SendWR{Local: whole, Flags: uverbs.Unsignaled}, blank, blank},
	} {
		copy(whole.Bytes(), c.sent)
		c.wr.Op = uverbs.OpSend
		b.Recv(t, uverbs.RecvWR{Local: b.MR.All()})
		a.Send(t, c.wr)
		rdmatest.Check(t, a.QP.Drain(rdmatest.Context(t)))
		if c.wr.Flags&uverbs.Unsignaled == 0 {
			expect(t, a, done(0, uverbs.OpSend, len(c.want)))
		}
		arrival := done(0, uverbs.OpRecv, len(c.want))
		if !slices.Equal(c.want, blank) {
			arrival.Flags = uverbs.ChecksumOK
		}
		expect(t, b, arrival)
		sameBytes(t, "the frame", b.MR.Bytes()[:len(c.want)], c.want)
	}
	expectError(t, a.QP.Send(0, whole.Slice(0, 17)), uverbs.ErrMessageSize, "18 bytes")
	expectError(t, a.QP.Write(0, whole, b.MR.Remote()), syscall.EINVAL, "type of QP")

	b.Recv(t, uverbs.RecvWR{ID: 1, Local: b.MR.Slice(0, 20)}, uverbs.RecvWR{ID: 2, Local: b.MR.All()})
	rdmatest.Check(t, a.QP.Send(0, whole))
	expect(t, b, failed(1, uverbs.OpRecv, uverbs.StatusLocalLength))
	rdmatest.Check(t, b.QP.Err())
	rdmatest.Check(t, b.QP.Fail(os.ErrClosed))
	expect(t, b, flushed(2, uverbs.OpRecv))
	rdmatest.Check(t, errors.Join(b.QP.Close(), b.MR.Close(), b.PD.Close(), flow.Close()))
}

// The adapter has two queues for such a QP, and fails only the sending one.
func TestFailedFrameFlushesReceives(t *testing.T) {
	a, _ := newWire(t)
	forged := []uverbs.Slice{rdmatest.Must(a.PD.Alloc(100, 0))(t).All()}
	driver.Lend[driver.Slice](forged)[0].Region.LKey ^= 0x7700
	for range 2 {
		a.Recv(t, uverbs.RecvWR{ID: 1, Local: a.MR.All()})
		rdmatest.Check(t, a.QP.Send(2, forged[0]))
		expect(t, a, failed(2, uverbs.OpSend, uverbs.StatusLocalProtection), flushed(1, uverbs.OpRecv))
		rdmatest.Check(t, errors.Join(a.QP.Fail(os.ErrClosed), a.QP.Reset(), a.QP.Activate()))
	}
}

func TestFlowRules(t *testing.T) {
	a, b := newWire(t)
	// What no rule under test takes comes here, so that every frame is seen to arrive.
	rest := rdmatest.Must(b.PD.NewQP(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: b.CQ}))(t)
	rdmatest.Check(t, rest.Activate())
	rdmatest.Must(rest.NewFlow(uverbs.FlowRule{Priority: 1, DestinationMAC: frame4[:6]}))(t)
	prefix := netip.MustParsePrefix
	for _, c := range []struct {
		rule uverbs.FlowRule
		want [2]bool
	}{
		{uverbs.FlowRule{}, [2]bool{true, true}},
		{uverbs.FlowRule{SourceMAC: frame4[6:12]}, [2]bool{true, true}},
		{uverbs.FlowRule{SourceMAC: frame4[:6]}, [2]bool{}},
		{uverbs.FlowRule{EtherType: 0x86dd}, [2]bool{false, true}},
		{uverbs.FlowRule{VLAN: 7}, [2]bool{false, true}},
		{uverbs.FlowRule{VLAN: 8}, [2]bool{}},
		{uverbs.FlowRule{Source: prefix("192.0.2.9/28"), Destination: prefix("::ffff:198.51.100.2/128")}, [2]bool{true, false}},
		{uverbs.FlowRule{Source: prefix("192.0.2.9/29")}, [2]bool{}},
		{uverbs.FlowRule{Destination: prefix("2001:db8:1::/48"), Protocol: uverbs.UDP}, [2]bool{false, true}},
		{uverbs.FlowRule{Source: prefix("0.0.0.0/0"), Protocol: 1}, [2]bool{}},
		{uverbs.FlowRule{Protocol: uverbs.UDP, SourcePort: 1000, DestinationPort: 2000}, [2]bool{true, true}},
		{uverbs.FlowRule{Protocol: uverbs.UDP, DestinationPort: 1000}, [2]bool{}},
		{uverbs.FlowRule{Protocol: uverbs.TCP, DestinationPort: 2000}, [2]bool{}},
	} {
		flow := rdmatest.Must(b.QP.NewFlow(c.rule))(t)
		for i, frame := range [][]byte{frame4, frame6} {
			for _, qp := range []*uverbs.QP{b.QP, rest} {
				rdmatest.Check(t, qp.Recv(0, b.MR.All()))
			}
			rdmatest.Check(t, a.QP.SendInline(0, frame))
			a.Succeed(t)
			if taken := b.Succeed(t).QP == b.QP.Number(); taken != c.want[i] {
				t.Errorf("%+v took frame %d: %t", c.rule, i, taken)
			}
		}
		rdmatest.Check(t, flow.Close())
	}

	for says, rule := range map[string]uverbs.FlowRule{
		"Ethernet address": {SourceMAC: net.HardwareAddr{1}}, "one family": {Source: prefix("::/0"), Destination: prefix("0.0.0.0/0")},
		"TCP or UDP": {SourcePort: 1}, "needs a Source": {Protocol: 1}, "contradicts": {EtherType: 0x0806, Protocol: uverbs.UDP},
		"Priority": {Priority: 16}, "VLAN": {VLAN: 4095},
	} {
		expectError(t, errorOf(b.QP.NewFlow(rule)), syscall.EINVAL, says)
	}
	expectError(t, errorOf(rdmatest.NewSide(t, a.PD.Device(), uverbs.QPConfig{}).QP.NewFlow(uverbs.FlowRule{})), syscall.EINVAL, "RawPacket")
}
