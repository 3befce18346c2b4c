package uverbs

import (
	"bytes"
	"encoding"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
)

// These bytes are a promise: whatever a release has written must always decode.
// They were made with Python's struct and zlib from the layout in docs/connections.md.
const (
	endpointV1Hex = "450100010203000405061122334400000000000000000000ffffc0000201070804000203100155dfe104"
	endpointV2Hex = "450200010203000405061122334400000000000000000000ffffc00002010708040002031001000a0b0c111213141516171887a4ef13"
	remoteV1Hex   = "520101020304050607080000000000001000a1b2c3d4000000067336f00e"
)

var (
	goldenEndpoint = Endpoint{
		QP: 0x010203, PSN: 0x040506, QKey: 0x11223344, GID: GIDFromAddr(netip.MustParseAddr("192.0.2.1")), LID: 0x0708,
		MTU: 1024, Type: RC, GIDType: GIDTypeRoCEv2, ReadDepth: 16, GRHRequired: true,
	}
	goldenRemote = Remote{Addr: 0x0102030405060708, Len: 4096, Key: 0xa1b2c3d4, Access: RemoteWrite | RemoteRead}
)

type encodable[T any] interface {
	*T
	encoding.BinaryAppender
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
	encoding.TextUnmarshaler
}

func checkEncoding[T comparable, P encodable[T]](t *testing.T, value T, golden string) {
	data, err := P(&value).MarshalBinary()
	if got := hex.EncodeToString(data); err != nil || got != golden {
		t.Fatalf("marshalled %s, %v; want %s", got, err, golden)
	}
	if got, err := json.Marshal(value); err != nil || string(got) != `"`+golden+`"` {
		t.Errorf("JSON is %s, %v", got, err)
	}
	for _, text := range []string{golden, strings.ToUpper(golden), " " + golden + "\r\n"} {
		var decoded T
		if err := P(&decoded).UnmarshalText([]byte(text)); err != nil || decoded != value {
			t.Errorf("%q decoded to %v, %v", text, decoded, err)
		}
	}

	if got, err := P(&value).AppendBinary([]byte{7}); err != nil || !bytes.Equal(got, append([]byte{7}, data...)) {
		t.Errorf("appended %x, %v", got, err)
	}
	var padded T
	if err := P(&padded).UnmarshalBinary(append(bytes.Clone(data), 0, 0, 0)); err != nil || padded != value {
		t.Errorf("with zeros after it, decoded to %v, %v", padded, err)
	}

	damaged := [][]byte{append(bytes.Clone(data), 0, 1, 0)}
	for i := range 8 * len(data) {
		flipped := bytes.Clone(data)
		flipped[i/8] ^= 1 << (i % 8)
		damaged = append(damaged, flipped, data[:i/8])
	}
	for _, bad := range damaged {
		kept := value
		if err := P(&kept).UnmarshalBinary(bad); !errors.Is(err, syscall.EINVAL) || kept != value {
			t.Fatalf("%x gave %v, %v; want EINVAL and no change", bad, kept, err)
		}
	}
}

func TestEndpointEncoding(t *testing.T) {
	checkEncoding(t, goldenEndpoint, endpointV1Hex)
	larger := goldenEndpoint
	larger.SRQ, larger.DCKey = 0x0a0b0c, 0x1112131415161718
	checkEncoding(t, larger, endpointV2Hex)
}

func TestRemoteEncoding(t *testing.T) { checkEncoding(t, goldenRemote, remoteV1Hex) }

func TestInvalidValuesAreNotMarshalled(t *testing.T) {
	for field, value := range map[string]encoding.BinaryMarshaler{
		"QP": Endpoint{QP: 1 << 24}, "PSN": Endpoint{PSN: 1 << 24}, "MTU": Endpoint{MTU: 1500}, "Type": Endpoint{Type: 99}, "SRQ": Endpoint{SRQ: 1 << 24},
		"ReadDepth": Endpoint{ReadDepth: 256}, "GIDType": Endpoint{GIDType: 4}, "address space": Remote{Addr: 1 << 63, Len: 1 << 63},
	} {
		if _, err := value.MarshalBinary(); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%v gave %v, which does not mention %s", value, err, field)
		}
	}
}

func fuzzEncoding[T comparable, P encodable[T]](f *testing.F, golden string) {
	seed, _ := hex.DecodeString(golden)
	f.Add(seed)
	f.Add([]byte(golden))
	f.Fuzz(func(t *testing.T, data []byte) {
		var first, second T
		if P(&first).UnmarshalBinary(data) != nil && P(&first).UnmarshalText(data) != nil {
			return
		}
		again, err := P(&first).MarshalBinary()
		if err := errors.Join(err, P(&second).UnmarshalBinary(again)); err != nil || first != second {
			t.Fatalf("%v came back as %v, %v", first, second, err)
		}
	})
}

func FuzzEndpoint(f *testing.F) { fuzzEncoding[Endpoint](f, endpointV1Hex) }
func FuzzRemote(f *testing.F)   { fuzzEncoding[Remote](f, remoteV1Hex) }

func TestRemoteSlice(t *testing.T) {
	known, unknown := Remote{Addr: 100, Len: 10, Key: 7, Access: RemoteRead}, Remote{Addr: 100, Key: 7}
	empty := Remote{Addr: 105, Key: 7, Access: NoAccess}
	for _, c := range []struct {
		from   Remote
		lo, hi uint64
		want   Remote
	}{
		{known, 2, 10, Remote{Addr: 102, Len: 8, Key: 7, Access: RemoteRead}},
		{known, 5, 5, empty},
		{unknown, 1000, 1008, Remote{Addr: 1100, Len: 8, Key: 7}},
		{from: known, lo: 0, hi: 11},
		{from: known, lo: 6, hi: 5},
		{from: empty, lo: 0, hi: 1},
		{from: unknown, lo: 0, hi: 1<<64 - 1},
	} {
		got, err := c.from.Slice(c.lo, c.hi)
		if got != c.want || errors.Is(err, ErrOutOfRange) != (c.want == Remote{}) {
			t.Errorf("(%v)[%d:%d] = %v, %v; want %v", c.from, c.lo, c.hi, got, err, c.want)
		}
	}
}
