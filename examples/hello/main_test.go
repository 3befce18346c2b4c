package main

import (
	"errors"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// hello runs the program, and returns what it says before its three transfers.
func hello(t *testing.T, name string) string {
	t.Helper()
	const transfers = "write  65536 bytes verified\nread   65536 bytes verified\nsend   65536 bytes verified\n"
	var out strings.Builder
	if err := run(&out, name); err != nil {
		t.Fatal(err)
	}
	heading, ok := strings.CutSuffix(out.String(), transfers)
	if !ok {
		t.Fatalf("the output is:\n%s", &out)
	}
	return heading
}

func TestRealDevice(t *testing.T) {
	name := testenv.Device(t)
	if got, want := hello(t, name), "Using device "+strconv.Quote(name); !strings.HasPrefix(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := hello(t, ""); !strings.HasPrefix(got, "Using device") {
		t.Errorf("left to choose, it passed over %s: %s", name, got)
	}
}

func TestSimulatedDevice(t *testing.T) {
	if devices, _ := uverbs.Devices(); len(devices) != 0 {
		need.NoDevice.Skip(t)
	}
	if got, want := hello(t, ""), "This machine has no RDMA device.\nUsing simulated device"; !strings.HasPrefix(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestMissingDeviceIsNotSimulated(t *testing.T) {
	var out strings.Builder
	if err := run(&out, "absent0"); !errors.Is(err, uverbs.ErrNoDevice) || out.Len() != 0 {
		t.Errorf("got error %v and output %q, want ErrNoDevice alone", err, &out)
	}
}

// A device's name without -d must not end in success on another device.
func TestStrayArgument(t *testing.T) {
	const childVar = "GOVERBS_TEST_HELLO"
	if os.Getenv(childVar) != "" {
		os.Args = []string{"hello", "mlx5_0"}
		main()
		return
	}
	if os.Getenv(testenv.GuestVar) != "" {
		need.Host.Skip(t)
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(cmd.Environ(), childVar+"=1")
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), `unexpected argument "mlx5_0"`) {
		t.Errorf("got error %v and output:\n%s", err, out)
	}
}
