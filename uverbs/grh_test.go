package uverbs

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"
)

// An IPv4 header for UDP with a valid checksum, and an IPv6 header for UDP.
const (
	ipv4Sample = "45b80073000040004011b5bec0000201c0000202"
	ipv6Sample = "6b81234500201107" + "20010db8000000000000000000000001" + "20010db8000000000000000000000002"
)

func TestParseGRH(t *testing.T) {
	v4 := GRH{Source: gid(t, "192.0.2.1"), Destination: gid(t, "192.0.2.2"), UDP: true, TrafficClass: 0xb8, HopLimit: 64}
	v6 := GRH{Source: gid(t, "2001:db8::1"), Destination: gid(t, "2001:db8::2"), UDP: true, TrafficClass: 0xb8, FlowLabel: 0x12345, HopLimit: 7}
	ib := v6
	ib.UDP = false
	for name, c := range map[string]struct {
		hex  string
		want GRH
	}{
		"IPv4":                         {strings.Repeat("00", 20) + ipv4Sample, v4},
		"IPv4 after what looks like 6": {strings.Repeat("60", 20) + ipv4Sample, v4},
		"IPv6":                         {ipv6Sample + "ffff", v6},
		"InfiniBand":                   {strings.Replace(ipv6Sample, "1107", "1b07", 1), ib},
		"too short":                    {hex: ipv6Sample[:78]},
		"nothing":                      {hex: strings.Repeat("00", GRHLen)},
	} {
		buffer, _ := hex.DecodeString(c.hex)
		if got, err := ParseGRH(buffer); got != c.want || (err != nil) != (c.want == GRH{}) {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
		}
	}
}

func FuzzParseGRH(f *testing.F) {
	for _, sample := range []string{ipv6Sample, strings.Repeat("60", 20) + ipv4Sample} {
		seed, _ := hex.DecodeString(sample)
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, buffer []byte) {
		header, err := ParseGRH(buffer)
		if err == nil && !bytes.HasSuffix(buffer[:GRHLen], header.Destination.Addr().AsSlice()) {
			t.Fatalf("the destination %v is not where both headers end", header.Destination)
		}
	})
}
