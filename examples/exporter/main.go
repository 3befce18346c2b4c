// Exporter serves the counters of every RDMA port in Prometheus' text format. It
// opens no device and needs no privilege.
//
//	go run ./examples/exporter &
//	curl http://localhost:9879/metrics
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/netlink"
)

func main() {
	addr := flag.String("listen", "localhost:9879", "`address` to serve on")
	flag.Parse()
	conn, err := netlink.Dial()
	if err != nil {
		log.Fatal(err)
	}
	server := http.Server{Addr: *addr, Handler: handler(conn), ReadHeaderTimeout: 10 * time.Second}
	log.Fatal(server.ListenAndServe())
}

func handler(conn *netlink.Conn) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		metrics, err := collect(r.Context(), conn)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		fmt.Fprint(w, metrics)
	})
	return mux
}

func collect(ctx context.Context, conn *netlink.Conn) (metrics, error) {
	devices, err := conn.Devices(ctx)
	if err != nil {
		return nil, err
	}
	m := metrics{}
	for _, device := range devices {
		for port := 1; port <= device.Ports; port++ {
			if err := m.addPort(ctx, conn, device, port); err != nil {
				return nil, err
			}
		}
	}
	return m, nil
}

// addPort fails only for a fault. A port may lack either kind of counter, and its
// device may have been removed or renamed since it was listed.
func (m metrics) addPort(ctx context.Context, conn *netlink.Conn, device netlink.Device, port int) error {
	traffic, sysfsErr := netlink.TrafficCounters(device.Name, port)
	driver, driverErr := conn.Counters(ctx, device.Index, port)
	if errors.Is(driverErr, syscall.ENODEV) {
		return nil
	}
	for _, err := range []error{sysfsErr, driverErr} {
		if err != nil && !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, syscall.ENODEV) {
			return err
		}
	}
	m.add("rdma_", device.Name, port, traffic)
	m.add("rdma_driver_", device.Name, port, driver)
	return nil
}

// metrics has the samples of each name, since the format wants them together.
type metrics map[string][]string

var (
	notInName   = regexp.MustCompile(`[^a-z0-9_]`)
	labelEscape = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
)

func (m metrics) add(prefix, device string, port int, counters []netlink.Counter) {
	label := labelEscape.Replace(strings.ToValidUTF8(device, "?"))
	for _, counter := range counters {
		name := prefix + notInName.ReplaceAllString(strings.ToLower(counter.Name), "_") + "_total"
		m[name] = append(m[name], fmt.Sprintf("%s{device=\"%s\",port=\"%d\"} %d\n", name, label, port, counter.Value))
	}
}

func (m metrics) String() string {
	var b strings.Builder
	for _, name := range slices.Sorted(maps.Keys(m)) {
		fmt.Fprintf(&b, "# TYPE %s counter\n%s", name, strings.Join(m[name], ""))
	}
	return b.String()
}
