package cm_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	"github.com/goverbs/goverbs/uverbs"
)

// negotiation is what can be seen of one end's part in ECE.
type negotiation struct {
	// Sent is what the other end received.
	Sent uverbs.ECE
	// Firmware has the options in each command that carried any, with the state that it led to.
	Firmware []string
	Outcome  uverbs.ECE
}

// recording runs a scenario, and adds what reached the firmware for the QP that it names.
func (h *host) recording(t *testing.T, scenario func() (uverbs.QPN, negotiation)) negotiation {
	t.Helper()
	model := must(remote.Open(h.Name))(t)
	check(t, model.Start())
	qp, seen := scenario()
	for _, r := range must(model.Stop())(t) {
		if r.Kind == record.Command && r.Value("qpn") == uint64(qp) && r.Value("ece") != 0 {
			// Our QPs are in the init state from the start, so a server's move is from there.
			seen.Firmware = append(seen.Firmware, fmt.Sprintf("%s %#x", r.Name[strings.Index(r.Name, "2")+1:], r.Value("ece")))
		}
	}
	return seen
}

// offers are those of the end that stays the same, while librdmacm and this package
// take turns at the other.
func offers(t *testing.T) []string {
	if testenv.Guest(t) != "mlx5-ece" {
		need.Profile.Skip(t, "mlx5-ece")
	}
	return []string{"vendor=0x15b3 options=0x10000035", "", "vendor=0x15b3 options=0"}
}

// These follow from the model's rule, and show that the comparisons are not of nothing.
var (
	modelsOffer = uverbs.ECE{Vendor: 0x15b3, Options: 0x1000000f}
	intersected = uverbs.ECE{Vendor: 0x15b3, Options: 0x10000005}
	narrowing   = []string{"CREATE_QP 0x10000000", "INIT_QP 0x10000035"}
)

func TestECEAsClient(t *testing.T) {
	h := setUpKernel(t)
	for i, offer := range offers(t) {
		theirs := h.recording(t, func() (uverbs.QPN, negotiation) {
			server, address := h.startServer(t, "accept", offer)
			client := startPeer(t, "connect", address, "")
			client.expect(t, "ESTABLISHED")
			qp := client.expect(t, "QP")
			return qp.QP, negotiation{Sent: server.expect(t, "CONNECT_REQUEST").ECE, Outcome: qp.ECE}
		})
		ours := h.recording(t, func() (uverbs.QPN, negotiation) {
			server, address := h.startServer(t, "accept", offer)
			c := keep(cm.Dial(patient(t), address.String(), nil, cm.Options{}))(t)
			echo(t, c)
			return c.QP().Number(), negotiation{Sent: server.expect(t, "CONNECT_REQUEST").ECE, Outcome: c.QP().ECE()}
		})
		equal(t, fmt.Sprintf("against %q", offer), ours, theirs)
		if i == 0 {
			equal(t, "librdmacm's part", theirs, negotiation{modelsOffer, narrowing, intersected})
		}
	}
}

func TestECEAsServer(t *testing.T) {
	h := setUpKernel(t)
	for i, offer := range append(offers(t), "vendor=0x8086 options=0x10000003") {
		// A probe shows the answer as it came, and never confirms it.
		theirs := h.recording(t, func() (uverbs.QPN, negotiation) {
			_, address := h.startServer(t, "accept", "")
			reply := startPeer(t, "connect", address, "probe=1 "+offer).expect(t, "CONNECT_RESPONSE")
			return reply.QP, negotiation{Sent: reply.ECE}
		})
		ours := h.recording(t, func() (uverbs.QPN, negotiation) {
			l, ctx := h.listen(t, cm.Options{}), patient(t)
			accepted := start(func() (*cm.Conn, error) { return accept(ctx, l) })
			reply := startPeer(t, "connect", l.Addr(), "probe=1 "+offer).expect(t, "CONNECT_RESPONSE")
			wantError(t, errorOf(accepted()), "accept", syscall.ECONNABORTED)
			return reply.QP, negotiation{Sent: reply.ECE}
		})
		equal(t, fmt.Sprintf("against %q", offer), ours, theirs)
		if i == 0 {
			equal(t, "librdmacm's part", theirs, negotiation{Sent: intersected, Firmware: narrowing})
		}
	}
}

// Any device must answer with the peer's vendor, or librdmacm gives up.
func TestECEOfAnotherVendor(t *testing.T) {
	l, ctx := setUpKernel(t).with(t, uverbs.FeatureConnect).listen(t, cm.Options{}), patient(t)
	accepted := start(func() (*cm.Conn, error) { return accept(ctx, l) })
	reply := startPeer(t, "connect", l.Addr(), "probe=1 vendor=0x8086 options=3").expect(t, "CONNECT_RESPONSE")
	equal(t, "the answer", reply.ECE, uverbs.ECE{Vendor: 0x8086})
	wantError(t, errorOf(accepted()), "accept", syscall.ECONNABORTED)
}
