package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

func TestFormat(t *testing.T) {
	m := metrics{}
	m.add("rdma_", "a", 1, []netlink.Counter{{Name: "rx-bytes", Value: 1 << 63}, {Name: "VL15_dropped"}})
	m.add("rdma_", "b\"\\\n\xff", 2, []netlink.Counter{{Name: "VL15_dropped", Value: 3}})
	want := `# TYPE rdma_rx_bytes_total counter
rdma_rx_bytes_total{device="a",port="1"} 9223372036854775808
# TYPE rdma_vl15_dropped_total counter
rdma_vl15_dropped_total{device="a",port="1"} 0
rdma_vl15_dropped_total{device="b\"\\\n?",port="2"} 3
`
	if diff := cmp.Diff(want, m.String()); diff != "" {
		t.Error(diff)
	}
}

func TestScrapeAgreesWithSysfs(t *testing.T) {
	testenv.Guest(t) // where nothing else makes traffic
	dev := rdmatest.Open(t)
	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.RC})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, 4096), Remote: b.MR.Remote()})
	a.Succeed(t)

	metric, file, unit := "rdma_port_xmit_bytes_total", "counters/port_xmit_data", uint64(4)
	port := "/sys/class/infiniband/" + dev.Name() + "/ports/1/"
	if _, err := os.Stat(port + file); err != nil {
		metric, file, unit = "rdma_driver_rcvd_pkts_total", "hw_counters/rcvd_pkts", 1
	}

	conn := rdmatest.Must(netlink.Dial())(t)
	defer conn.Close()
	response := httptest.NewRecorder()
	handler(conn).ServeHTTP(response, httptest.NewRequestWithContext(rdmatest.Context(t), http.MethodGet, "/metrics", nil))
	sample := regexp.MustCompile(fmt.Sprintf(`(?m)^%s\{device="%s",port="1"\} (\d+)$`, metric, dev.Name())).FindStringSubmatch(response.Body.String())
	if response.Code != http.StatusOK || sample == nil {
		t.Fatalf("status %d, and no %s in:\n%s", response.Code, metric, response.Body)
	}
	var want uint64
	rdmatest.Must(fmt.Sscan(string(rdmatest.Must(os.ReadFile(port+file))(t)), &want))(t)
	if sample[1] != strconv.FormatUint(want*unit, 10) {
		t.Errorf("%s is %s, but %s is %d", metric, sample[1], file, want)
	}
}

func TestVanishedDeviceIsLeftOut(t *testing.T) {
	testenv.Device(t)
	conn := rdmatest.Must(netlink.Dial())(t)
	defer conn.Close()
	m := metrics{}
	if err := m.addPort(rdmatest.Context(t), conn, netlink.Device{Index: 1 << 30, Name: "absent"}, 1); err != nil || len(m) > 0 {
		t.Errorf("got %q and %v", m, err)
	}
}
