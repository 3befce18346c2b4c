package cm_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// peer is internal/rig/peers/cm_peer.c, a program on librdmacm.
type peer struct {
	*exec.Cmd
	reports *json.Decoder
}

// report is an event as the peer saw it, or the attributes of its QP.
type report struct {
	Event                     string
	Status                    int
	Data                      []byte
	Port                      uint16
	QP                        uverbs.QPN
	QKey                      uverbs.QKey
	ReadDepth, ResponderDepth int
	Retries, RNRRetries       int
	SRQ                       int
	TOS                       uint8
	MTU                       uverbs.MTU
	AckTimeout                time.Duration
	ECE                       uverbs.ECE
}

func startPeer(t *testing.T, mode string, address netip.AddrPort, settings string) peer {
	t.Helper()
	args := append([]string{mode, address.Addr().String(), fmt.Sprint(address.Port())}, strings.Fields(settings)...)
	cmd := exec.CommandContext(patient(t), testenv.Built(t, "cm_peer"), args...)
	cmd.Stderr = os.Stderr
	p := peer{cmd, json.NewDecoder(must(cmd.StdoutPipe())(t))}
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The context has ended, which kills a peer that has not.
	return p
}

func (h *host) startServer(t *testing.T, mode, settings string) (p peer, address netip.AddrPort) {
	t.Helper()
	p = startPeer(t, mode, netip.AddrPortFrom(h.addr, 0), settings)
	return p, netip.AddrPortFrom(h.addr, p.expect(t, "LISTENING").Port)
}

func (p peer) expect(t *testing.T, event string) (r report) {
	t.Helper()
	if check(t, p.reports.Decode(&r)); r.Event != event {
		t.Fatalf("the peer reports %+v, want %s", r, event)
	}
	return r
}

func (p peer) finish(t *testing.T) {
	t.Helper()
	p.expect(t, "DISCONNECTED")
	check(t, p.Wait())
}

// echo has the peer return a message.
func echo(t *testing.T, c *cm.Conn) {
	t.Helper()
	s := sideOf(t, c.QP())
	s.Recv(t, uverbs.RecvWR{Local: s.MR.All()})
	s.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Inline: []byte("echo")})
	equal(t, "the echo", string(s.MR.Bytes()[:s.Succeed(t).Len]), "echo")
}

// wantAlike checks what the route gives both QPs, and that their depths match.
func wantAlike(t *testing.T, ours uverbs.QPAttr, theirs report) {
	t.Helper()
	equal(t, "the peer's QP", ours.PeerQP, theirs.QP)
	equal(t, "the MTU", ours.MTU, theirs.MTU)
	equal(t, "the TOS", ours.Path.TrafficClass, theirs.TOS)
	equal(t, "the timeout", ours.AckTimeout, theirs.AckTimeout)
	equal(t, "the peer's depths", depths{theirs.ResponderDepth, theirs.ReadDepth}, depths{ours.ReadDepth, ours.ResponderDepth})
}

func TestDialC(t *testing.T) {
	h := setUpKernel(t).with(t, uverbs.FeatureConnect)
	p, address := h.startServer(t, "accept", "reads=2 serves=4 rnr=5 data="+string(pattern(replyRoom)))
	route := keep(cm.Resolve(patient(t), address.String(), cm.Options{ReadDepth: 8, Retries: 3, TOS: new(uint8(106))}))(t)
	qp := must(route.NewQP(nil, uverbs.QPConfig{}))(t)
	c := keep(route.Connect(patient(t), pattern(requestRoom)))(t)
	request := p.expect(t, "CONNECT_REQUEST")
	equal(t, "the request", request, report{
		Event: request.Event, Data: pattern(requestRoom), QP: qp.Number(),
		ReadDepth: 16, ResponderDepth: 8, Retries: 3, RNRRetries: 7, ECE: request.ECE,
	})
	equal(t, "the reply", c.PrivateData(), pattern(replyRoom))
	ours, theirs := must(qp.Query())(t), p.expect(t, "QP")
	wantAlike(t, ours, theirs)
	equal(t, "our settings", []int{ours.ReadDepth, ours.ResponderDepth, ours.Retries, ours.RNRRetries}, []int{4, 2, 3, 5})
	equal(t, "the peer's settings", []int{theirs.Retries, theirs.RNRRetries, int(theirs.TOS)}, []int{3, 7, int(h.carried(t, 106))})
	echo(t, c)
	check(t, c.Disconnect(patient(t)))
	p.finish(t)
}

func TestAcceptC(t *testing.T) {
	l := setUpKernel(t).with(t, uverbs.FeatureConnect).listen(t, cm.Options{ResponderDepth: 2})
	p := startPeer(t, "connect", l.Addr(), "reads=8 serves=4 retries=2 rnr=4 hangup=1 data=hello")
	request := must(l.Next(patient(t)))(t)
	equal(t, "the request", request.PrivateData(), padded([]byte("hello"), requestRoom))
	c := keep(request.Accept(patient(t), []byte("welcome")))(t)
	equal(t, "the reply", p.expect(t, "ESTABLISHED").Data, padded([]byte("welcome"), replyRoom))
	ours, theirs := must(c.QP().Query())(t), p.expect(t, "QP")
	wantAlike(t, ours, theirs)
	equal(t, "our settings", []int{ours.ReadDepth, ours.ResponderDepth, ours.Retries, ours.RNRRetries}, []int{4, 2, 2, 4})
	equal(t, "the peer's RNR retries", theirs.RNRRetries, 7)
	echo(t, c)
	// The peer hears of the end only if we answer, and nothing here does so by hand.
	p.finish(t)
	wantError(t, c.Err(), "connection to", cm.ErrDisconnected)
}

func TestPeerIsKilled(t *testing.T) {
	p, address := setUpKernel(t).startServer(t, "accept", "")
	c := keep(cm.Dial(patient(t), address.String(), nil, cm.Options{}))(t)
	p.expect(t, "CONNECT_REQUEST")
	theirs := p.expect(t, "QP")
	equal(t, "the depths that librdmacm takes from our defaults", depths{theirs.ReadDepth, theirs.ResponderDepth}, depths{16, 16})
	must(c.QP().PostRecv(uverbs.RecvWR{}))(t)
	check(t, p.Process.Kill())
	wantFlushed(t, c)
}

func TestRefusalsWithC(t *testing.T) {
	h := setUpKernel(t)
	p, address := h.startServer(t, "reject", "data="+string(pattern(refusalRoom)))
	route := keep(cm.Resolve(patient(t), address.String(), cm.Options{}))(t)
	pd := keep(must(route.Device())(t).NewPD())(t)
	must(route.NewQP(pd, uverbs.QPConfig{SRQ: keep(pd.NewSRQ(uverbs.SRQConfig{}))(t)}))(t)
	_, err := route.Connect(patient(t), nil)
	wantError(t, err, "connect", syscall.ECONNREFUSED)
	wantRefusal(t, err, cm.RejectError{Reason: cm.RejectByPeer, PrivateData: pattern(refusalRoom)})
	equal(t, "the request's flag for an SRQ", p.expect(t, "CONNECT_REQUEST").SRQ == 1, !h.isIWARP(t))

	l := h.listen(t, cm.Options{})
	p = startPeer(t, "connect", l.Addr(), "")
	check(t, must(l.Next(patient(t)))(t).Reject([]byte("busy")))
	refusal := p.expect(t, "REJECTED")
	if !h.isIWARP(t) {
		equal(t, "the reason", cm.RejectReason(refusal.Status), cm.RejectByPeer)
	}
	equal(t, "the refusal", padded(refusal.Data, refusalRoom), padded([]byte("busy"), refusalRoom))
}

func TestLookupsWithC(t *testing.T) {
	h := setUpKernel(t).with(t, uverbs.FeatureUD)
	s := h.station(t, cm.Options{})
	p, address := h.startServer(t, "answer", "data="+string(pattern(answerRoom)))
	got := must(s.ask(patient(t), address.String(), pattern(lookupRoom))())(t)
	keep(got.to.AH, nil)(t)
	equal(t, "our lookup", p.expect(t, "CONNECT_REQUEST").Data, pattern(lookupRoom))
	equal(t, "its answer", got.privateData, pattern(answerRoom))
	equal(t, "its QP", got.to.QP, p.expect(t, "QP").QP)
	s.say(t, got.to, "echo")
	s.hear(t, "echo")

	p = startPeer(t, "lookup", s.LocalAddr(), "data=who")
	lookup := must(s.Next(patient(t)))(t)
	equal(t, "its lookup", lookup.PrivateData(), padded([]byte("who"), lookupRoom))
	check(t, lookup.Accept([]byte("us")))
	equal(t, "our answer", p.expect(t, "ESTABLISHED"), report{
		Event: "ESTABLISHED", Data: padded([]byte("us"), answerRoom), QP: s.QP.Number(), QKey: got.to.QKey,
	})
	s.hear(t, "from C")
}

func TestMulticastFromC(t *testing.T) {
	h := setUpKernel(t).with(t, uverbs.FeatureUD)
	s := h.station(t, cm.Options{})
	group := must(s.Join(patient(t), groupAddr, cm.JoinOptions{}))(t).Destination()
	joined := startPeer(t, "join", netip.AddrPortFrom(h.addr, 0), "group="+groupAddr.String()).expect(t, "MULTICAST_JOIN")
	equal(t, "the group's QP and Q_Key", []uint32{uint32(group.QP), uint32(group.QKey)}, []uint32{uint32(joined.QP), uint32(joined.QKey)})
	s.hear(t, "from C")
}
