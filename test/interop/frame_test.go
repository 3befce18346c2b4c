package interop

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func (b bench) testFrames(t *testing.T) {
	// UDP from 192.0.2.1:1000 to 198.51.100.2:2000. The checksums were computed with Python, by RFC 1071.
	frame := rdmatest.Must(hex.DecodeString("0200000000020200000000010800450000320001000040118e83c0000201c6336402" +
		"03e807d0001e7e4f61206672616d6520666f7220726177207061636b6574"))(t)
	const destinationMAC, sourceMAC, protocol, ipSum, sourceIP, sourcePort, destinationPort, udpSum = 5, 11, 23, 24, 29, 35, 37, 40
	altered := func(bits byte, places ...int) []byte {
		other := slices.Clone(frame)
		for _, at := range places {
			other[at] ^= bits
		}
		return other
	}
	b.eachWay(t, plain(uverbs.RawPacket), func(_ *testing.T, from, to *side) {
		to.steer(uverbs.FlowRule{
			DestinationMAC: frame[:6], Source: netip.MustParsePrefix("192.0.2.0/28"), Protocol: uverbs.UDP, DestinationPort: 2000,
		})
		to.recv(request{id: recvID, spans: room})
		for _, c := range []struct {
			name  string
			sent  []byte
			flags uverbs.SendFlags
			// want is nil for a frame that must not arrive, which would take the place of the next.
			want  []byte
			right bool
		}{
			{name: "another destination", sent: altered(1, destinationMAC)},
			{name: "a source outside the prefix", sent: altered(16, sourceIP)},
			{name: "another protocol", sent: altered(byte(uverbs.UDP^uverbs.TCP), protocol)},
			{name: "another port", sent: altered(1, destinationPort)},
			{"the frame", frame, 0, frame, true},
			{"another sender", altered(1, sourceMAC), 0, altered(1, sourceMAC), true},
			{"a source inside the prefix", altered(8, sourceIP, sourcePort), 0, altered(8, sourceIP, sourcePort), false},
			{"a wrong IP checksum", altered(1, ipSum), 0, altered(1, ipSum), false},
			{"a wrong UDP checksum", altered(1, udpSum), 0, altered(1, udpSum), false},
			{"offloaded checksums", altered(1, ipSum, udpSum), uverbs.Checksum, frame, true},
		} {
			// The second splits the header.
			for _, r := range []request{{spans: []span{{9, len(frame)}}}, {spans: []span{{900, 5}, {30, 20}, {7000, len(frame) - 25}}}, {inline: c.sent}} {
				r.op, r.flags = uverbs.OpSend, c.flags
				from.scatter(r.spans, c.sent)
				from.store(from.want)
				from.do(r)
				if c.want == nil {
					continue
				}
				want := arrival(r)
				if c.right {
					want.Flags = uverbs.ChecksumOK
				}
				to.expect(want)
				to.scatter(room, c.want)
				to.check(c.name)
				to.recv(request{id: recvID, spans: room})
			}
		}
	})
}
