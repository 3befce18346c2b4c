package netlink

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/rig/need"
)

func decoder[T any](decode func(record) T) func([]byte) (any, error) {
	return func(data []byte) (any, error) { return parse(data, decode) }
}

// decoders are named like the captured files.
var decoders = map[string]func([]byte) (any, error){
	"device": decoder(decodeDevice), "port": decoder(decodePort), "chardev": decoder(decodeCharDevice),
	"system": decoder(decodeSystem), "summary": decoder(decodeSummary), "event": decoder(decodeEvent),
	"qp": decoder(decodeQPs), "cq": decoder(decodeCQs), "mr": decoder(decodeMRs), "pd": decoder(decodePDs),
	"srq": decoder(decodeSRQs), "ctx": decoder(decodeContexts), "cm_id": decoder(decodeCMIDs),
	"counters": decoder(decodeCounters), "status": decoder(decodeCounterStatuses), "sets": decoder(decodeCounterSets),
}

// captures returns the messages in testdata, by names such as 6.1-rxe/qp.
func captures(t testing.TB) map[string][]byte {
	t.Helper()
	if binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		need.Architecture.Skip(t, "the captures are little-endian")
	}
	dir := os.DirFS("../testdata/netlink")
	names, err := fs.Glob(dir, "*/*.bin")
	if err != nil || len(names) == 0 {
		t.Fatalf("no captures: %v", err)
	}
	all := map[string][]byte{}
	for _, name := range names {
		all[strings.TrimSuffix(name, ".bin")], err = fs.ReadFile(dir, name)
		if err != nil {
			t.Fatal(err)
		}
	}
	return all
}

func encode(t *testing.T, fill func(*netlink.AttributeEncoder)) []byte {
	t.Helper()
	attrs := netlink.NewAttributeEncoder()
	fill(attrs)
	data, err := attrs.Encode()
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func bits(positions ...int) (mask uint64) {
	for _, position := range positions {
		mask |= 1 << position
	}
	return mask
}

func zeroed(names string) (counters []Counter) {
	for name := range strings.FieldsSeq(names) {
		counters = append(counters, Counter{Name: name})
	}
	return counters
}

// capturedValues are what rdma(8) and sysfs showed at the time of the capture, and
// where they show nothing, what the kernel's source sends.
func capturedValues() map[string]any {
	n, lkey, rkey := some[ResourceID], some[LKey], some[RKey]
	pid := func(pid int) Owner { return Owner{TID: some(pid)} }
	core, driver := Owner{Kernel: "ib_core"}, Owner{Kernel: "mlx5_ib"}
	on, off := some(true), some(false)
	gsi := QP{Number: 1, Port: some(1), Type: QPGSI, State: QPRTS, Owner: core}
	rc := func(number QPN, pd ResourceID, owner int) QP {
		return QP{
			Number: number, Port: some(1), Type: QPRC, State: QPInit, PeerQP: some[QPN](0), RecvPSN: some[PSN](0),
			Migration: some(MigrationMigrated), PD: n(pd), Owner: pid(owner),
		}
	}
	listener := func(id ResourceID, owner int, source, destination string) CMID {
		return CMID{
			ID: id, Port: some(1), State: CMListen, PortSpace: SpaceTCP, Owner: pid(owner),
			Source: netip.MustParseAddrPort(source), Destination: netip.MustParseAddrPort(destination),
		}
	}
	port := func(netdev string) Port {
		return Port{Number: 1, State: PortActive, PhysicalState: LinkUp, Interface: some(Interface{Index: 2, Name: netdev})}
	}
	rxeGUID, mlx5GUID := GUID{0xa8, 0xcf, 0x1f, 0xff, 0xfe, 0xf3, 0x77, 0x38}, GUID{2, 0, 0, 0, 0, 0xc5, 0, 0x10}
	mlx5Counters := zeroed("rx_write_requests rx_read_requests rx_atomic_requests rx_dct_connect out_of_buffer")
	return map[string]any{
		"6.1-rxe/device": Device{
			Name: "rxe0", Ports: 1, NodeType: NodeAdapter, Protocol: "roce", NodeGUID: rxeGUID, SystemImageGUID: rxeGUID,
			Capabilities: bits(1, 2, 4, 5, 6, 10, 11, 12, 13, 17, 21, 24), AdaptiveModeration: off,
		},
		"6.1-rxe/port":    port("dummy-rxe0"),
		"6.1-rxe/chardev": CharDevice{Name: "uverbs0", Number: 0xe7c0, ABI: 2, Driver: 14},
		"6.1-rxe/system":  System{NamespaceMode: NamespaceShared, CopyOnFork: on, PrivilegedQKey: off},
		"6.1-rxe/summary": Summary{PDs: some(4), CQs: some(2), QPs: some(3), CMIDs: some(2), MRs: some(1), Contexts: some(3), SRQs: some(1)},
		"6.1-rxe/qp":      []QP{rc(17, 3, 101), rc(18, 3, 101), gsi},
		"6.1-rxe/cq": []CQ{
			{ID: 0, Depth: 1023, Users: 2, PollContext: some(PollUnboundWorkqueue), AdaptiveModeration: off, Owner: core},
			{ID: 1, Depth: 15, Users: 4, AdaptiveModeration: off, Context: n(2), Owner: pid(101)},
		},
		"6.1-rxe/mr": []MR{{Len: 4096, LKey: lkey(0x2ee), RKey: rkey(0), PD: n(3), Owner: pid(101)}},
		"6.1-rxe/pd": []PD{
			{ID: 0, Users: 1, DMALKey: lkey(0x179), Owner: core},
			{ID: 1, DMALKey: lkey(0), Context: n(0), Owner: pid(95)},
			{ID: 2, DMALKey: lkey(0), Context: n(1), Owner: pid(98)},
			{ID: 3, Users: 4, DMALKey: lkey(0), Context: n(2), Owner: pid(101)},
		},
		"6.1-rxe/srq":   []SRQ{{QPs: []QPRange{{First: 17, Last: 18}}, PD: n(3), Owner: pid(101)}},
		"6.1-rxe/ctx":   []Context{{ID: 0, Owner: pid(95)}, {ID: 1, Owner: pid(98)}, {ID: 2, Owner: pid(101)}},
		"6.1-rxe/cm_id": []CMID{listener(0, 95, "192.0.2.1:7000", "0.0.0.0:0"), listener(1, 98, "[fd00:4791::1]:7001", "[::]:0")},
		"6.1-rxe/counters": zeroed(`sent_pkts rcvd_pkts duplicate_request out_of_seq_request rcvd_rnr_err send_rnr_err rcvd_seq_err
			ack_deferred retry_exceeded_err retry_rnr_exceeded_err completer_retry_err send_err link_downed rdma_sends rdma_recvs`),
		"6.1-rxe/status": []counterStatus{},

		"6.12-mlx5/device": Device{
			Name: "mlx5_0", Ports: 1, NodeType: NodeAdapter, Protocol: "roce", Firmware: "16.35.1000",
			NodeGUID: mlx5GUID, SystemImageGUID: mlx5GUID,
			Capabilities: bits(5, 10, 11, 12, 17, 20, 21, 24, 26, 29), AdaptiveModeration: on,
		},
		"6.12-mlx5/port":    port("eth0"),
		"6.12-mlx5/chardev": CharDevice{Name: "uverbs0", Number: 0xe7c0, ABI: 1, Driver: 1},
		"6.12-mlx5/system":  System{NamespaceMode: NamespaceShared, CopyOnFork: on, PrivilegedQKey: off, Events: true},
		"6.12-mlx5/summary": Summary{PDs: some(6), CQs: some(5), QPs: some(3), CMIDs: some(2), MRs: some(1), Contexts: some(3), SRQs: some(3)},
		"6.12-mlx5/qp":      []QP{rc(263, 5, 147), rc(264, 5, 147), gsi},
		"6.12-mlx5/cq": []CQ{
			{ID: 0, Depth: 1023, Users: 3, PollContext: some(PollUnboundWorkqueue), AdaptiveModeration: on, Owner: core},
			{ID: 1, Depth: 1, Users: 1, PollContext: some(PollSoftIRQ), AdaptiveModeration: off, Owner: driver},
			{ID: 2, Depth: 255, Users: 1, PollContext: some(PollSoftIRQ), AdaptiveModeration: on, Owner: driver},
			{ID: 3, Depth: 255, Users: 2, PollContext: some(PollSoftIRQ), AdaptiveModeration: on, Owner: driver},
			{ID: 4, Depth: 15, Users: 4, AdaptiveModeration: off, Context: n(2), Owner: pid(147)},
		},
		"6.12-mlx5/mr": []MR{{Len: 4096, LKey: lkey(0x100400), RKey: rkey(0x100400), PD: n(5), Owner: pid(147)}},
		"6.12-mlx5/pd": []PD{
			{ID: 0, Users: 2, DMALKey: lkey(0x100101), Owner: core},
			{ID: 1, Users: 2, DMALKey: lkey(0x100202), Owner: driver},
			{ID: 2, Users: 1, DMALKey: lkey(0x100303), Owner: driver},
			{ID: 3, DMALKey: lkey(0), Context: n(0), Owner: pid(141)},
			{ID: 4, DMALKey: lkey(0), Context: n(1), Owner: pid(144)},
			{ID: 5, Users: 4, DMALKey: lkey(0), Context: n(2), Owner: pid(147)},
		},
		"6.12-mlx5/srq": []SRQ{
			{ID: 0, Type: SRQXRC, PD: n(1), CQ: n(1), Owner: driver},
			{ID: 1, PD: n(1), Owner: driver},
			{ID: 2, QPs: []QPRange{{First: 263, Last: 264}}, PD: n(5), Owner: pid(147)},
		},
		"6.12-mlx5/ctx":      []Context{{ID: 0, Owner: pid(141)}, {ID: 1, Owner: pid(144)}, {ID: 2, Owner: pid(147)}},
		"6.12-mlx5/cm_id":    []CMID{listener(0, 141, "192.0.2.1:7000", "0.0.0.0:0"), listener(1, 144, "[fd00:4791::1]:7001", "[::]:0")},
		"6.12-mlx5/counters": mlx5Counters,
		"6.12-mlx5/status":   []counterStatus{{"cc_rx_ce_pkts", 5, off}},
		"6.12-mlx5/sets":     []CounterSet{{ID: 1, Port: 1, Automatic: true, QPType: some(QPRC), QPs: []QPN{263, 264}, Counters: mlx5Counters}},
		"6.12-mlx5/event":    Event{Type: EventInterfaceAttach, Device: some[DeviceIndex](1), DeviceName: "rxe9", Port: some(1), Interface: some(Interface{Index: 3, Name: "spare"})},
	}
}

func TestCaptures(t *testing.T) {
	want := capturedValues()
	unknown := encode(t, func(attrs *netlink.AttributeEncoder) { attrs.String(1000, "from a later kernel") })
	for name, data := range captures(t) {
		t.Run(name, func(t *testing.T) {
			decode := decoders[filepath.Base(name)]
			for _, message := range [][]byte{data, slices.Concat(unknown, data, unknown)} {
				got, err := decode(message)
				if diff := cmp.Diff(want[name], got, cmpopts.EquateComparable(netip.AddrPort{}, counterStatus{})); diff != "" || err != nil {
					t.Errorf("error %v (-want +got):\n%s", err, diff)
				}
			}
			const cut = 5 // more than padding, less than an attribute
			if got, err := decode(data[:len(data)-cut]); err == nil {
				t.Errorf("a truncated message gave %+v", got)
			}
		})
	}
}

func FuzzDecode(f *testing.F) {
	for _, data := range captures(f) {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for name, decode := range decoders {
			got, err := decode(data)
			if err == nil {
				continue
			}
			if none, _ := decode([]byte{0}); !cmp.Equal(none, got, cmpopts.EquateComparable(netip.AddrPort{}, counterStatus{})) {
				t.Errorf("%s: %+v came with the error %v", name, got, err)
			}
		}
	})
}

func TestMalformed(t *testing.T) {
	for want, fill := range map[string]func(*netlink.AttributeEncoder){
		"is missing":     func(*netlink.AttributeEncoder) {},
		"4 bytes, not 1": func(attrs *netlink.AttributeEncoder) { attrs.Uint32(abi.RDMA_NLDEV_SYS_ATTR_NETNS_MODE, 1) },
	} {
		if _, err := parse(encode(t, fill), decodeSystem); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// The layout is that of fill_mon_netdev_rename, in core/nldev.c of Linux 6.13.
func TestRenamedInterface(t *testing.T) {
	for _, netdev := range []Optional[Interface]{some(Interface{Index: 4, Name: "myeth2"}), {}} {
		got, err := parse(encode(t, func(attrs *netlink.AttributeEncoder) {
			if netdev.Valid {
				attrs.Uint32(abi.RDMA_NLDEV_ATTR_NDEV_INDEX, uint32(netdev.Value.Index))
				attrs.String(abi.RDMA_NLDEV_ATTR_NDEV_NAME, netdev.Value.Name)
			}
			attrs.Uint8(abi.RDMA_NLDEV_ATTR_EVENT_TYPE, 5)
		}), decodeEvent)
		if want := (Event{Type: EventInterfaceRename, Interface: netdev}); got != want || err != nil || got.hidden() == netdev.Valid {
			t.Errorf("got %+v, hidden %t, error %v; want %+v, hidden only without an interface", got, got.hidden(), err, want)
		}
	}
}

func TestDriverNames(t *testing.T) {
	for id, want := range map[DriverID]string{abi.RDMA_DRIVER_MLX5: "mlx5", abi.RDMA_DRIVER_RXE: "rxe", 21: "ionic", 99: "driver 99"} {
		if got := id.String(); got != want {
			t.Errorf("driver %d is %q, want %q", uint32(id), got, want)
		}
	}
}

// The layout is that of rdma_nl_put_driver_u32 and its kin, in core/nldev.c.
func TestDetails(t *testing.T) {
	got, err := parse(encode(t, func(attrs *netlink.AttributeEncoder) {
		attrs.Nested(abi.RDMA_NLDEV_ATTR_DRIVER, func(attrs *netlink.AttributeEncoder) error {
			text := func(s string) { attrs.String(abi.RDMA_NLDEV_ATTR_DRIVER_STRING, s) }
			text("odp")
			text("implicit")
			text("flags")
			attrs.Uint8(abi.RDMA_NLDEV_ATTR_DRIVER_PRINT_TYPE, abi.RDMA_NLDEV_PRINT_TYPE_HEX)
			attrs.Bytes(abi.RDMA_NLDEV_ATTR_PAD, nil)
			attrs.Uint64(abi.RDMA_NLDEV_ATTR_DRIVER_U64, 255)
			text("novel")
			attrs.Uint16(1000, 1)
			text("depth")
			attrs.Uint32(abi.RDMA_NLDEV_ATTR_DRIVER_U32, 255)
			text("skew")
			attrs.Int32(abi.RDMA_NLDEV_ATTR_DRIVER_S32, -2)
			return nil
		})
	}), decodeDetails)
	want := []Detail{{Name: "odp", Value: "implicit"}, {Name: "flags", Value: "0xff"}, {Name: "depth", Value: "255"}, {Name: "skew", Value: "-2"}}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Errorf("error %v (-want +got):\n%s", err, diff)
	}
}

func TestTraffic(t *testing.T) {
	class := fstest.MapFS{
		"a/ports/1/counters/link_downed":    {Data: []byte("3\n")},
		"a/ports/1/counters/port_xmit_data": {Data: []byte("5000000000\n")},
		"a/ports/1/counters/symbol_error":   {Data: []byte("N/A (no PMA)\n")},
		"a/ports/2/counters/symbol_error":   {Data: []byte("N/A (no PMA)\n")},
	}
	got, err := readTraffic(class, "a", 1)
	if diff := cmp.Diff([]Counter{{Name: "link_downed", Value: 3}, {Name: "port_xmit_bytes", Value: 20_000_000_000}}, got); diff != "" || err != nil {
		t.Errorf("error %v (-want +got):\n%s", err, diff)
	}
	for device, want := range map[string]error{"a": errors.ErrUnsupported, "b": syscall.ENODEV, "../a": fs.ErrInvalid} {
		if _, err := readTraffic(class, device, 2); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", device, err, want)
		}
	}
}

// failingFS fails to read the files whose names end in suffix.
type failingFS struct {
	fstest.MapFS
	suffix string
	err    error
}

func (f failingFS) ReadFile(name string) ([]byte, error) {
	if strings.HasSuffix(name, f.suffix) {
		return nil, &fs.PathError{Op: "read", Path: name, Err: f.err}
	}
	return f.MapFS.ReadFile(name)
}

func TestTrafficFailures(t *testing.T) {
	class := fstest.MapFS{
		"a/ports/1/counters/link_downed":  {Data: []byte("3\n")},
		"a/ports/1/counters/symbol_error": {Data: []byte("4\n")},
		"a/ports/2/state":                 {},
	}
	for name, c := range map[string]struct {
		class fs.FS
		port  int
		want  error
	}{
		"one counter fails":      {failingFS{class, "symbol_error", syscall.EINVAL}, 1, nil},
		"every counter fails":    {failingFS{class, "", syscall.EINVAL}, 1, syscall.EINVAL},
		"no management agent":    {failingFS{class, "", syscall.ENOSYS}, 1, errors.ErrUnsupported},
		"removed while reading":  {failingFS{class, "symbol_error", fs.ErrNotExist}, 1, syscall.ENODEV},
		"port without counters":  {class, 2, errors.ErrUnsupported},
		"no such port":           {class, 3, syscall.EINVAL},
		"no device of that name": {fstest.MapFS{}, 1, syscall.ENODEV},
		"no sysfs":               {os.DirFS(filepath.Join(t.TempDir(), "absent")), 1, errors.ErrUnsupported},
	} {
		if _, err := readTraffic(c.class, "a", c.port); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
