package cm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// The order of messages and states is that of librdmacm's rdma_accept and
// ucma_process_conn_resp.
func TestInfiniBandHandshake(t *testing.T) {
	var (
		req, rtu  = fmt.Sprint("REQ in ", uverbs.StateInit), fmt.Sprint("RTU in ", uverbs.StateRTS)
		rep, drep = fmt.Sprint("REP in ", uverbs.StateRTS), fmt.Sprint("DREP in ", uverbs.StateError)

		reply        = cmid.Event{Type: cmid.ConnectResponse, Params: cmid.Params{PrivateData: []byte("peer")}}
		foreignReply = cmid.Event{Type: cmid.ConnectResponse, Params: cmid.Params{ECEVendor: 1}}
		confirmed    = cmid.Event{Type: cmid.Established}
		refused      = cmid.Event{Type: cmid.Rejected, Status: int32(RejectByPeer)}
		silence      = cmid.Event{Type: cmid.Unreachable, Status: -int32(syscall.ETIMEDOUT)}
		failover     = cmid.Event{Type: cmid.AddrChange}
		ended        = cmid.Event{Type: cmid.Disconnected}
		removed      = cmid.Event{Type: cmid.DeviceRemoval}
		unknown      = cmid.Event{Type: 99}
	)
	type events = []cmid.Event
	for name, test := range map[string]struct {
		listening bool
		events    events
		refuse    string
		sent      []string
		// fails is the handshake's error, and ends the connection's.
		fails, ends error
	}{
		"dial":                           {events: events{unknown, reply}, sent: []string{req, rtu}},
		"dial, then an end":              {events: events{reply, ended}, sent: []string{req, rtu, drep}, ends: ErrDisconnected},
		"dial, then the network changes": {events: events{reply, silence, failover, ended}, sent: []string{req, rtu, drep}, ends: ErrDisconnected},
		"dial refused":                   {events: events{refused}, sent: []string{req}, fails: syscall.ECONNREFUSED},
		"dial unanswered":                {events: events{silence}, sent: []string{req}, fails: syscall.ETIMEDOUT},
		"dial ended early":               {events: events{ended}, sent: []string{req}, fails: syscall.ECONNABORTED},
		"dial loses its device":          {events: events{removed}, sent: []string{req}, fails: uverbs.ErrDeviceRemoved},
		"reply of another vendor":        {events: events{foreignReply}, sent: []string{req}, fails: syscall.EPROTO},
		"reply withdrawn":                {events: events{reply}, refuse: "RTU", sent: []string{req}, fails: syscall.ECONNABORTED},
		"accept":                         {listening: true, events: events{unknown, confirmed}, sent: []string{rep}},
		"confirmation lost":              {listening: true, events: events{ended}, sent: []string{rep, drep}, ends: ErrDisconnected},
		"request withdrawn":              {listening: true, refuse: "REP", fails: syscall.ECONNABORTED},
		"request withdrawn late":         {listening: true, events: events{refused}, sent: []string{rep}, fails: syscall.ECONNABORTED},
		"confirmation never comes":       {listening: true, events: events{silence}, sent: []string{rep}, fails: syscall.ETIMEDOUT},
	} {
		t.Run(name, func(t *testing.T) {
			id := newScriptedID(t, test.events...)
			id.refuse = test.refuse
			conn, err := id.shake(t, test.listening)
			if !errors.Is(err, test.fails) {
				t.Fatalf("got %v, want %v", err, test.fails)
			}
			if err == nil {
				wantConnection(t, conn, test.ends)
				rdmatest.Check(t, conn.Close())
			}
			if _, err := id.qp.Query(); !errors.Is(err, os.ErrClosed) || id.closed.cause() == nil {
				t.Error("the QP or the ID is still open")
			}
			close(id.sent)
			var sent []string
			for message := range id.sent {
				sent = append(sent, message)
			}
			if !slices.Equal(sent, test.sent) {
				t.Errorf("sent %q, want %q", sent, test.sent)
			}
		})
	}
}

func wantConnection(t *testing.T, conn *Conn, ends error) {
	t.Helper()
	if ends != nil {
		<-conn.quiet
	}
	if !errors.Is(conn.Err(), ends) || string(conn.PrivateData()) != "peer" {
		t.Errorf("the connection has %q and %v, want the peer's data and %v", conn.PrivateData(), conn.Err(), ends)
	}
	if ends != nil {
		return
	}
	got := rdmatest.Must(conn.QP().Query())(t)
	if got.PeerQP != scriptedPeerQP || got.Path.LID != 9 || got.MTU != 1024 || got.ReadDepth != 4 || got.ResponderDepth != 2 ||
		got.Retries != 3 || got.AckTimeout != 4096*time.Nanosecond<<scriptedTimeout {
		t.Errorf("the QP has %+v, not the ID's attributes", got)
	}
}

func TestAFailureNamesAnEarlierChange(t *testing.T) {
	id := newScriptedID(t, cmid.Event{Type: cmid.Established}, cmid.Event{Type: cmid.AddrChange})
	conn := rdmatest.Must(id.shake(t, true))(t)
	defer conn.Close()
	// No adapter has the peer's address.
	rdmatest.Must(conn.QP().PostSend(uverbs.SendWR{Op: uverbs.OpSend}))(t)
	rdmatest.Await(t, conn.QP().SendCQ(), 1)
	id.events <- cmid.Event{Type: cmid.Disconnected}
	<-conn.quiet
	if err := conn.Err(); !errors.Is(err, uverbs.StatusRetryExceeded) || !strings.Contains(err.Error(), "failed over") {
		t.Errorf("got %v", err)
	}
}
