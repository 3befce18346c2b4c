package main

import (
	"encoding/json"
	"expvar"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

func TestPublishedCountsFollowTheTraffic(t *testing.T) {
	const size = 4096
	a, b := rdmatest.NewPair(t, rdmatest.Open(t), uverbs.QPConfig{})
	conn := rdmatest.Must(netlink.Dial())(t)
	defer conn.Close()
	publish(conn, a.QP)
	a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, size), Remote: b.MR.Remote()})
	a.Succeed(t)

	response := httptest.NewRecorder()
	expvar.Handler().ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/debug/vars", nil))
	var vars struct {
		QP   struct{ Send struct{ Requests, Bytes int } } `json:"rdma_qp"`
		Port map[string]uint64                            `json:"rdma_port"`
	}
	rdmatest.Check(t, json.Unmarshal(response.Body.Bytes(), &vars))
	// The model of an adapter has the standard counters, but counts nothing. Soft-RoCE has its own.
	_, standard := vars.Port["port_xmit_bytes"]
	if send := vars.QP.Send; send.Requests != 1 || send.Bytes != size || !standard && vars.Port["rcvd_pkts"] == 0 {
		t.Errorf("got %+v", vars)
	}
}
