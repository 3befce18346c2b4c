//go:build linux

package connectx_test

import (
	"bufio"
	"bytes"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/rig/outside"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (a adapter) remote(t *testing.T) *remote.Model {
	t.Helper()
	m, err := remote.Open(a.device)
	must(t, err)
	return m
}

func (a adapter) record(t *testing.T, program, scenario string) []record.Record {
	t.Helper()
	m := a.remote(t)
	must(t, m.Start())
	a.runCase(t, program, a.gid(t), scenario)
	records, err := m.Stop()
	must(t, err)
	return records
}

// last returns the last record of a kind and name.
func last(t *testing.T, records []record.Record, kind record.Kind, name string) record.Record {
	t.Helper()
	for _, r := range slices.Backward(records) {
		if r.Kind == kind && r.Name == name {
			return r
		}
	}
	t.Fatalf("no %s %s in %v", kind, name, records)
	return record.Record{}
}

func TestRecorder(t *testing.T) {
	records := model(t).record(t, "model_remote", "one_of_each")
	for _, want := range []struct {
		kind        record.Kind
		name, field string
		value       uint64
	}{
		{record.Command, "CREATE_CQ", "log_cq_size", 6},
		{record.Command, "CREATE_QP", "log_rq_size", 4},
		{record.Command, "INIT2RTR_QP", "next_rcv_psn", 0xfffffe},
		{record.Command, "RTR2RTS_QP", "primary_address_path.ack_timeout", 14},
		{record.Arm, "", "solicited", 1},
		{record.Doorbell, "SEND", "record", 1},
	} {
		if r := last(t, records, want.kind, want.name); r.Value(want.field) != want.value {
			t.Errorf("want %s=%#x in %v", want.field, want.value, r)
		}
	}
	if !slices.ContainsFunc(records, func(r record.Record) bool { return r.Value("len") == 3*4096 && r.Value("rw") == 1 }) {
		t.Errorf("no registration in %v", records)
	}
	inline := []byte{0x80, 0, 0, 5, 1, 2, 3, 4, 5, 0, 0, 0, 0, 0, 0, 0}
	if send := last(t, records, record.Send, "SEND").Comparable(); !bytes.HasSuffix(send.Bytes, inline) {
		t.Errorf("want %x at the end of %v", inline, send)
	}
}

// Whatever differs between two runs of one program must be marked as such.
func TestRecordsAreComparable(t *testing.T) {
	a := model(t)
	// Guests boot without this, and then no virtual address would differ.
	const randomize = "/proc/sys/kernel/randomize_va_space"
	must(t, os.WriteFile(randomize, []byte("2"), 0))
	t.Cleanup(func() { must(t, os.WriteFile(randomize, []byte("0"), 0)) })
	for _, command := range []string{"model_transport rc", "model_transport ud", "model_transport srq", "model_memory local_invalidate"} {
		t.Run(command, func(t *testing.T) {
			program, scenario, _ := strings.Cut(command, " ")
			var runs [3][]record.Record // in the first, the kernel may make objects of its own
			for i := range runs {
				for _, r := range a.record(t, program, scenario) {
					runs[i] = append(runs[i], r.Comparable())
				}
			}
			if diff := cmp.Diff(runs[1], runs[2]); diff != "" || len(runs[1]) == 0 {
				t.Errorf("%d records, differing by:\n%s", len(runs[1]), diff)
			}
		})
	}
}

func TestLongRecording(t *testing.T) {
	var indices, want []uint64
	for _, r := range model(t).record(t, "model_remote", "many_writes") {
		if r.Kind == record.Send {
			indices = append(indices, r.Value("index"))
		}
	}
	for i := range uint64(2000) {
		want = append(want, i)
	}
	if !slices.Equal(indices, want) {
		t.Errorf("got the indices %v", indices)
	}
}

func TestMischief(t *testing.T) {
	a := model(t)
	m := a.remote(t)
	// For each write: its ibv_wc_status (12 is retries exceeded, 5 flushed), and its wrong bytes.
	for want, mischief := range map[string]remote.Mischief{
		"0/0 0/1 0/0":      {Spare: 1, Corrupt: 1},
		"0/0 0/0 0/0":      {Drop: 2},
		"0/0 12/100 5/100": {Spare: 1, Drop: 3},
	} {
		must(t, m.SetMischief(mischief))
		if got := strings.TrimSpace(a.runCase(t, "model_remote", a.gid(t), "three_writes")); got != want {
			t.Errorf("%+v: got %s, want %s", mischief, got, want)
		}
	}
}

func TestLink(t *testing.T) {
	a := model(t)
	m := a.remote(t)
	if err := m.SetLink(3, false); err == nil {
		t.Error("port 3 has a link")
	}
	t.Cleanup(func() { must(t, m.SetLink(1, true)) })
	cmd := exec.CommandContext(t.Context(), testenv.Built(t, "model_remote"), a.device, a.gid(t), "link_flap")
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if line := lines.Text(); line == "up" || line == "down" {
			must(t, m.SetLink(1, line == "up"))
		} else {
			t.Error(line)
		}
	}
	must(t, cmd.Wait())
}

// TestProfile checks that what sets a profile apart shows through libmlx5.
func TestProfile(t *testing.T) {
	a := model(t)
	info := strings.Join(strings.Fields(outside.Run(t, testenv.Program(t, "ibv_devinfo"), "-v", "-d", a.device)), " ")
	doorbell := last(t, a.record(t, "model_remote", "one_of_each"), record.Doorbell, "SEND")
	wallClock := a.record(t, "model_remote", "wall_clock")
	for _, feature := range []struct {
		name      string
		got, want bool
	}{
		{"InfiniBand", strings.Contains(info, "link_layer: InfiniBand"), a.InfiniBand},
		{"a second port", strings.Contains(info, "phys_port_cnt: 2"), a.SecondPort},
		{"atomics", strings.Contains(info, "atomic_cap: ATOMIC_HCA"), !a.NoAtomics},
		{"PCIe atomics", a.runCase(t, "model_remote", a.gid(t), "bus_atomics") == "1", a.BusAtomics},
		{"BlueFlame", doorbell.Value("blueflame_bytes") == 64, !a.NoBlueFlame},
		{"a real-time clock", slices.ContainsFunc(wallClock, func(r record.Record) bool { return r.Value("ts_format") == 2 }), a.RealTime},
		{"a required GRH", a.runCase(t, "model_remote", a.gid(t), "needs_grh") == "1", a.NeedsGRH || !a.InfiniBand},
	} {
		if feature.got != feature.want {
			t.Errorf("%s: got %t, want %t", feature.name, feature.got, feature.want)
		}
	}
	want := "32"
	switch {
	case a.UARs != 0:
		want = "3"
	case a.NoBlueFlame:
		want = "0" // the kernel refuses write-combining UARs
	}
	if got := a.runCase(t, "model_remote", a.gid(t), "count_uars"); got != want {
		t.Errorf("%s more UARs, want %s", got, want)
	}
}
