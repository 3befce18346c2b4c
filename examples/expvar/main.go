// Expvar publishes a QP's counts and its port's counters, while the QP writes to itself.
//
//	go run ./examples/expvar &
//	curl http://localhost:9880/debug/vars
package main

import (
	"context"
	"errors"
	"expvar"
	"flag"
	"log"
	"net/http"
	"time"

	"github.com/goverbs/goverbs/netlink"
	_ "github.com/goverbs/goverbs/provider/all"
	"github.com/goverbs/goverbs/uverbs"
)

func main() {
	addr := flag.String("listen", "localhost:9880", "`address` to serve on")
	device := flag.String("device", "", "the device's `name`; by default, the best one")
	flag.Parse()
	dev := must(uverbs.Open(*device))
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{}))
	mr, qp := must(pd.Alloc(64, uverbs.RemoteWrite)), must(pd.NewQP(uverbs.QPConfig{SendCQ: cq}))
	must(0, qp.Connect(must(qp.Endpoint())))

	publish(must(netlink.Dial()), qp)
	server := http.Server{Addr: *addr, ReadHeaderTimeout: 10 * time.Second}
	go func() { log.Fatal(server.ListenAndServe()) }()
	for range time.Tick(time.Second) {
		must(0, qp.WriteInline(0, []byte("tick"), mr.Remote()))
		must(cq.Next(context.Background()))
	}
}

// publish costs nothing until somebody asks.
func publish(conn *netlink.Conn, qp *uverbs.QP) {
	expvar.Publish("rdma_qp", expvar.Func(func() any { return qp.Stats() }))
	expvar.Publish("rdma_port", expvar.Func(func() any {
		counters, err := portCounters(conn, qp.PD().Device().Info(), qp.Config().Port)
		if err != nil {
			return err.Error()
		}
		return counters
	}))
}

// portCounters joins the standard counters and the driver's own. A port may lack either kind.
func portCounters(conn *netlink.Conn, device uverbs.DeviceInfo, port int) (map[string]uint64, error) {
	traffic, trafficErr := netlink.TrafficCounters(device.Name, port)
	driver, driverErr := conn.Counters(context.Background(), device.Index, port)
	for _, err := range []error{trafficErr, driverErr} {
		if err != nil && !errors.Is(err, errors.ErrUnsupported) {
			return nil, err
		}
	}
	values := map[string]uint64{}
	for _, counter := range append(traffic, driver...) {
		values[counter.Name] = counter.Value
	}
	return values, nil
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
