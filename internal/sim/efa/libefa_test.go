//go:build linux

package efa_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/outside"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/efa"
)

// adapters returns the names of the guest's two.
func adapters(t *testing.T) (first, second string) {
	t.Helper()
	if testenv.Guest(t) != efa.Profile+","+efa.Profile {
		need.Profile.Skip(t, "two of "+efa.Profile)
	}
	return testenv.Device(t), os.Getenv(testenv.DeviceVar + "2")
}

func runCases(t *testing.T, device string, writes bool) {
	for _, name := range outside.Cases(t, "model_efa") {
		if writes || !strings.HasPrefix(name, "write") {
			t.Run(name, func(t *testing.T) { outside.RunCase(t, "model_efa", device, "0", name) })
		}
	}
}

func TestLibefa(t *testing.T) {
	device, _ := adapters(t)
	runCases(t, device, false)
}

func TestNewLibefa(t *testing.T) {
	device, _ := adapters(t)
	prefix := os.Getenv(testenv.RDMACoreVar)
	if prefix == "" {
		need.NewRDMACore.Skip(t, "install micromamba")
	}
	t.Setenv("LD_LIBRARY_PATH", filepath.Join(prefix, "lib"))
	runCases(t, device, true)
}

func TestPingPong(t *testing.T) {
	first, second := adapters(t)
	for _, command := range []string{"ibv_ud_pingpong -g 0", "ibv_ud_pingpong -g 0 -e"} {
		t.Run(command, func(t *testing.T) { outside.PingPong(t, command, first, second) })
	}
}

func TestPerftest(t *testing.T) {
	device, _ := adapters(t)
	for _, command := range []string{"ib_send_bw -s 4096", "ib_read_bw -s 4096", "ib_send_lat -s 8"} {
		t.Run(command, func(t *testing.T) { outside.Perftest(t, command+" -c SRD -x 0", device) })
	}
}

func TestPyverbs(t *testing.T) {
	device, _ := adapters(t)
	outside.Pyverbs(t, device, "0", regexp.MustCompile(`\btest_efa`), nil)
}

func counter(t *testing.T, device, name string) int {
	t.Helper()
	dir := "/sys/class/infiniband/" + device + "/ports/1/hw_counters/"
	must(t, os.WriteFile(dir+"lifespan", []byte("0"), 0)) // or the kernel answers from its cache
	text, err := os.ReadFile(dir + name)
	must(t, err)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	must(t, err)
	return n
}

// TestRebind has the driver reset an adapter and start it again, which also clears its counters.
func TestRebind(t *testing.T) {
	first, second := adapters(t)
	function, err := os.Readlink("/sys/class/infiniband/" + second + "/device")
	must(t, err)
	for _, action := range []string{"unbind", "bind"} {
		must(t, os.WriteFile("/sys/bus/pci/drivers/efa/"+action, []byte(filepath.Base(function)), 0))
	}
	outside.RunCase(t, "model_efa", first, "0", "srd_send")
	outside.RunCase(t, "model_efa", first, "0", "rdma_read")
	const received, read = 8928 + 32, 3*4096 - 1
	for name, want := range map[string]int{
		"recv_wrs": 2, "recv_bytes": received, "rx_pkts": 3, "rx_bytes": received, "rdma_read_resp_bytes": read, "tx_bytes": read,
		"send_wrs": 0, "rx_drops": 0,
	} {
		if got := counter(t, second, name); got != want {
			t.Errorf("%s is %d, want %d", name, got, want)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
