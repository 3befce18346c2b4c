package conformance

import (
	"fmt"
	"reflect"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A step is a move with exactly its required attributes, and what Query then says.
type step struct {
	change uverbs.QPChange
	want   uverbs.QPAttr
}

// steps leads from reset to RTS, towards peer. Both ends start at psn.
func steps(t *testing.T, s, peer *rdmatest.Side, psn uverbs.PSN) []step {
	t.Helper()
	notOnIWARP(t, s)
	config, endpoint := s.QP.Config(), rdmatest.Must(peer.QP.Endpoint())(t)
	datagram := !slices.Contains(connected, config.Type)
	want := uverbs.QPAttr{State: uverbs.StateInit, Port: config.Port}
	change := uverbs.QPChange{State: want.State, Port: new(want.Port), PKeyIndex: new(0)}
	if datagram {
		want.QKey, change.QKey = 0x1234, new(uverbs.QKey(0x1234))
	} else {
		want.Access, change.Access = uverbs.RemoteWrite, new(uverbs.RemoteWrite)
	}
	list := []step{{change, want}}

	want.State, change = uverbs.StateRTR, uverbs.QPChange{State: uverbs.StateRTR}
	if !datagram {
		want.MTU, want.PeerQP, want.RecvPSN = 512, endpoint.QP, psn
		change.Path, change.MTU, change.PeerQP, change.RecvPSN = new(endpoint.Path()), new(want.MTU), new(want.PeerQP), new(psn)
	}
	if config.Type == uverbs.RC {
		want.ResponderDepth, want.RNRTimer = 4, 1280*time.Microsecond
		change.ResponderDepth, change.RNRTimer = new(4), new(time.Millisecond)
	}
	list = append(list, step{change, want})

	want.State, want.SendPSN, change = uverbs.StateRTS, psn, uverbs.QPChange{State: uverbs.StateRTS, SendPSN: new(psn)}
	if config.Type == uverbs.RC {
		want.ReadDepth, want.AckTimeout, want.Retries, want.RNRRetries = 2, 4096*time.Nanosecond<<18, 6, 5
		change.ReadDepth, change.AckTimeout, change.Retries, change.RNRRetries = new(2), new(time.Second), new(6), new(5)
	}
	if config.Type == uverbs.SRD {
		want.RNRRetries, change.RNRRetries = 5, new(5)
	}
	return append(list, step{change, want})
}

// walk resets a QP and takes the steps.
func walk(t *testing.T, qp *uverbs.QP, list []step) {
	t.Helper()
	rdmatest.Check(t, qp.Modify(uverbs.QPChange{State: uverbs.StateReset}))
	for _, s := range list {
		rdmatest.Check(t, qp.Modify(s.change))
	}
}

// expectAttr leaves out the path, which has tests of its own.
func expectAttr(t *testing.T, qp *uverbs.QP, want uverbs.QPAttr) {
	t.Helper()
	got := rdmatest.Must(qp.Query())(t)
	got.Path = uverbs.Path{}
	if got != want {
		t.Fatalf("attributes (-want +got):\n%s", cmp.Diff(want, got))
	}
}

func TestModifyAndQuery(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport})
		ours, theirs := steps(t, l.a, l.b, 0xabcdef), steps(t, l.b, l.a, 0xabcdef)
		walk(t, l.a.QP, nil)
		expectAttr(t, l.a.QP, uverbs.QPAttr{State: uverbs.StateReset})
		for _, s := range ours {
			rdmatest.Check(t, l.a.QP.Modify(s.change))
			expectAttr(t, l.a.QP, s.want)
		}

		want, change := ours[2].want, uverbs.QPChange{}
		switch transport {
		case uverbs.RC:
			want.Access, want.RNRTimer = uverbs.RemoteRead, 10*time.Microsecond
			change.Access, change.RNRTimer = &want.Access, &want.RNRTimer
		case uverbs.UC:
			want.Access, change.Access = uverbs.NoAccess, &want.Access
		default:
			want.QKey, change.QKey = 0x4321, &want.QKey
		}
		rdmatest.Check(t, l.a.QP.Modify(change))
		expectAttr(t, l.a.QP, want)

		walk(t, l.b.QP, theirs)
		l.to.QKey = theirs[0].want.QKey
		l.ping(t)
	})
}

// reachable lists the moves that the InfiniBand specification allows.
var reachable = map[uverbs.QPState][]uverbs.QPState{
	uverbs.StateReset: {uverbs.StateReset, uverbs.StateInit},
	uverbs.StateInit:  {uverbs.StateReset, uverbs.StateError, uverbs.StateInit, uverbs.StateRTR},
	uverbs.StateRTR:   {uverbs.StateReset, uverbs.StateError, uverbs.StateRTS},
	uverbs.StateRTS:   {uverbs.StateReset, uverbs.StateError, uverbs.StateRTS, uverbs.StateSQD},
	uverbs.StateSQD:   {uverbs.StateReset, uverbs.StateError, uverbs.StateRTS, uverbs.StateSQD},
	uverbs.StateError: {uverbs.StateReset, uverbs.StateError},
}

// statesOf returns the states that Modify can reach on a device.
func statesOf(dev *uverbs.Device) []uverbs.QPState {
	states := []uverbs.QPState{uverbs.StateReset, uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS, uverbs.StateError}
	if dev.Supports(uverbs.FeatureStateSQD) {
		states = append(states, uverbs.StateSQD)
	}
	return states
}

func enter(t *testing.T, qp *uverbs.QP, list []step, state uverbs.QPState) {
	t.Helper()
	if state > uverbs.StateRTS {
		list = append(slices.Clip(list), step{change: uverbs.QPChange{State: state}})
	} else {
		list = list[:state-uverbs.StateReset]
	}
	walk(t, qp, list)
	if state == uverbs.StateSQD {
		awaitDrained(t, qp)
	}
}

func awaitDrained(t *testing.T, qp *uverbs.QP) {
	t.Helper()
	eventually(t, "the send queue to drain", func() bool { return !rdmatest.Must(qp.Query())(t).Draining })
}

func TestEveryMove(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		s := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: transport})
		list := steps(t, s, s, 1)
		for _, from := range statesOf(dev) {
			t.Run("from "+from.String(), func(t *testing.T) {
				for _, to := range append(statesOf(dev), uverbs.StateSQE) {
					if stateOf(t, s.QP) != from {
						enter(t, s.QP, list, from)
					}
					change := uverbs.QPChange{State: to}
					if to == from+1 && to <= uverbs.StateRTS {
						change = list[from-uverbs.StateReset].change
					}
					err, want := s.QP.Modify(change), to
					if slices.Contains(reachable[from], to) {
						rdmatest.Check(t, err)
					} else {
						expectError(t, err, uverbs.ErrState, fmt.Sprintf("from %v to %v", from, to))
						want = from
					}
					equal(t, "the state after a move to "+to.String(), stateOf(t, s.QP), want)
					awaitDrained(t, s.QP)
				}
			})
		}
	})
}

// Leaving out any required attribute, or adding one that no move of its kind
// takes, is refused by name.
func TestRefusedAttribute(t *testing.T) {
	outOfPlace := map[uverbs.QPType][3][]string{
		uverbs.RC: {{"QKey", "MTU"}, {"SendPSN", "Port", "Retries"}, {"PeerQP", "ResponderDepth"}},
		uverbs.UC: {{"QKey"}, {"RNRTimer", "ResponderDepth"}, {"AckTimeout", "Retries", "RNRRetries", "ReadDepth"}},
		uverbs.UD: {{"Access"}, {"Path", "MTU", "PeerQP", "RecvPSN"}, {"AckTimeout", "Access"}},
	}
	outOfPlace[uverbs.SRD] = outOfPlace[uverbs.UD]
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		s := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: transport})
		list := steps(t, s, s, 1)
		walk(t, s.QP, nil)
		before := uverbs.QPAttr{State: uverbs.StateReset}
		for i, next := range list {
			for field := range reflect.TypeFor[uverbs.QPChange]().Fields() {
				change := next.change
				switch value := reflect.ValueOf(&change).Elem().FieldByIndex(field.Index); {
				case transport == uverbs.SRD && field.Name == "RNRRetries": // It is optional.
				case value.Kind() == reflect.Pointer && !value.IsNil():
					value.SetZero()
					expectError(t, s.QP.Modify(change), syscall.EINVAL, "needs "+field.Name)
				case slices.Contains(outOfPlace[transport][i], field.Name):
					value.Set(reflect.New(field.Type.Elem()))
					expectError(t, s.QP.Modify(change), syscall.EINVAL, "does not take "+field.Name)
				}
			}
			expectAttr(t, s.QP, before)
			rdmatest.Check(t, s.QP.Modify(next.change))
			before = next.want
		}
	})
}

func TestRefusedValue(t *testing.T) {
	dev := rdmatest.Open(t)
	s := rdmatest.NewSide(t, dev, uverbs.QPConfig{})
	list, port := steps(t, s, s, 1), portOf(t, s)
	walk(t, s.QP, nil)
	for i, spoilers := range []map[string]func(*uverbs.QPChange){{
		"port":      func(c *uverbs.QPChange) { c.Port = new(dev.Info().Ports + 1) },
		"PKeyIndex": func(c *uverbs.QPChange) { c.PKeyIndex = new(port.PKeyTableLen) },
		"access":    func(c *uverbs.QPChange) { c.Access = new(uverbs.WindowBind) },
	}, {
		"MTU is 1000":    func(c *uverbs.QPChange) { c.MTU = new(uverbs.MTU(1000)) },
		"MTU":            func(c *uverbs.QPChange) { c.MTU = new(2 * port.MTU) },
		"PeerQP":         func(c *uverbs.QPChange) { c.PeerQP = new(uverbs.QPN(1 << 24)) },
		"RecvPSN":        func(c *uverbs.QPChange) { c.RecvPSN = new(uverbs.PSN(1 << 24)) },
		"ResponderDepth": func(c *uverbs.QPChange) { c.ResponderDepth = new(dev.Attr().MaxResponderDepth + 1) },
		"RNRTimer":       func(c *uverbs.QPChange) { c.RNRTimer = new(time.Second) },
		"destination":    func(c *uverbs.QPChange) { c.Path = &uverbs.Path{} },
	}, {
		"SendPSN":    func(c *uverbs.QPChange) { c.SendPSN = new(uverbs.PSN(1 << 24)) },
		"ReadDepth":  func(c *uverbs.QPChange) { c.ReadDepth = new(dev.Attr().MaxReadDepth + 1) },
		"AckTimeout": func(c *uverbs.QPChange) { c.AckTimeout = new(24 * time.Hour) },
		"Retries":    func(c *uverbs.QPChange) { c.Retries = new(8) },
		"RNRRetries": func(c *uverbs.QPChange) { c.RNRRetries = new(-1) },
	}} {
		for name, spoil := range spoilers {
			change := list[i].change
			spoil(&change)
			expectError(t, s.QP.Modify(change), syscall.EINVAL, name)
		}
		rdmatest.Check(t, s.QP.Modify(list[i].change))
	}
	expectAttr(t, s.QP, list[2].want)
}

func TestPostInEveryState(t *testing.T) {
	dev := rdmatest.Open(t)
	each(t, transports, func(t *testing.T, transport uverbs.QPType) {
		l := newLink(t, dev, uverbs.QPConfig{Type: transport})
		ours, theirs := steps(t, l.a, l.b, 7), steps(t, l.b, l.a, 7)
		l.to.QKey = theirs[0].want.QKey
		for _, state := range statesOf(dev) {
			t.Run(state.String(), func(t *testing.T) {
				walk(t, l.b.QP, theirs)
				l.b.Recv(t, uverbs.RecvWR{ID: 3, Local: l.b.MR.Slice(0, l.header)})
				enter(t, l.a.QP, ours, state)
				received, recvErr := l.a.QP.PostRecv(uverbs.RecvWR{ID: 1, Local: l.a.MR.Slice(0, 64)})
				if state == uverbs.StateReset {
					equal(t, "receives posted", received, 0)
					expectError(t, recvErr, uverbs.ErrState)
				} else {
					rdmatest.Check(t, recvErr)
				}
				if state == uverbs.StateError {
					expect(t, l.a, flushed(1, uverbs.OpRecv))
				}

				wr := uverbs.SendWR{ID: 2, Op: uverbs.OpSendImm, Imm: 2, To: l.to}
				sent, err := l.a.QP.PostSend(wr)
				switch {
				case state < uverbs.StateRTS:
					// The refused request must not lie in wait in the ring.
					equal(t, "sends posted", sent, 0)
					expectError(t, err, uverbs.ErrState)
					for _, s := range ours[state-uverbs.StateReset:] {
						rdmatest.Check(t, l.a.QP.Modify(s.change))
					}
					wr.Imm++
					l.a.Send(t, wr)
				case err != nil:
					t.Fatal(err)
				case state == uverbs.StateError:
					expect(t, l.a, flushed(2, wr.Op))
					expectNothing(t, l.b.CQ)
					return
				case state == uverbs.StateSQD:
					equal(t, "the state", stateOf(t, l.a.QP), state)
					expectNothing(t, l.b.CQ)
					rdmatest.Check(t, l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateRTS}))
				}
				expect(t, l.a, done(2, wr.Op, 0))
				expect(t, l.b, done(3, uverbs.OpRecv, l.header).withImm(wr.Imm))
			})
		}
	})
}

func TestConnect(t *testing.T) {
	dev := rdmatest.Open(t, uverbs.FeatureConnect)
	l := newLink(t, dev, uverbs.QPConfig{})
	peer := rdmatest.Must(l.b.QP.Endpoint())(t)

	t.Run("defaults", func(t *testing.T) {
		got := rdmatest.Must(l.a.QP.Query())(t)
		expectAttr(t, l.a.QP, uverbs.QPAttr{
			State: uverbs.StateRTS, Port: l.a.QP.Config().Port, Access: got.Access | uverbs.RemoteWrite | uverbs.RemoteRead,
			MTU: portOf(t, l.a).MTU, PeerQP: l.b.QP.Number(), RecvPSN: peer.PSN, SendPSN: rdmatest.Must(l.a.QP.Endpoint())(t).PSN,
			ReadDepth: min(peer.ReadDepth, dev.Attr().MaxReadDepth), ResponderDepth: peer.ReadDepth,
			AckTimeout: 4096 * time.Nanosecond << 14, Retries: 6, RNRTimer: 640 * time.Microsecond, RNRRetries: 7,
		})
		expectError(t, l.a.QP.Connect(peer), uverbs.ErrState, "Reset")
		l.ping(t)
	})

	t.Run("refused", func(t *testing.T) {
		rdmatest.Check(t, l.a.QP.Reset())
		modest, other := peer, peer
		modest.MTU, modest.ReadDepth, other.Type = 256, 1, uverbs.UC
		expectError(t, l.a.QP.Connect(other), syscall.EINVAL, "UC")
		expectError(t, l.a.QP.Activate(), syscall.EINVAL, "Connect")
		for name, options := range map[string]uverbs.ConnectOptions{
			"MTU": {MTU: 512}, "ReadDepth": {ReadDepth: 2}, "Retries": {Retries: 8},
			"FlowLabel": {FlowLabel: 1 << 20}, "ServiceLevel": {ServiceLevel: 16},
		} {
			expectError(t, l.a.QP.ConnectWithOptions(modest, options), syscall.EINVAL, name)
		}
		rdmatest.Check(t, l.a.QP.ConnectWithOptions(modest, uverbs.ConnectOptions{AckTimeout: uverbs.Forever}))
		got := rdmatest.Must(l.a.QP.Query())(t)
		equal(t, "MTU", got.MTU, 256)
		equal(t, "ReadDepth", got.ReadDepth, 1)
		equal(t, "AckTimeout", got.AckTimeout, uverbs.Forever)
	})

	t.Run("from plain numbers", func(t *testing.T) {
		var endpoints []uverbs.Endpoint
		for _, s := range []*rdmatest.Side{l.a, l.b} {
			rdmatest.Check(t, s.QP.Reset())
			e := rdmatest.Must(s.QP.Endpoint())(t)
			endpoints = append(endpoints, uverbs.Endpoint{QP: e.QP, PSN: e.PSN, GID: e.GID, LID: e.LID})
		}
		rdmatest.Check(t, l.a.QP.Connect(endpoints[1]))
		rdmatest.Check(t, l.b.QP.Connect(endpoints[0]))
		l.transfer(t, uverbs.OpRead, layout{local: []span{{0, 5000}}})
	})

	t.Run("no read depth", func(t *testing.T) {
		list := steps(t, l.a, l.b, 1)
		list[2].change.ReadDepth = new(0)
		walk(t, l.a.QP, list)
		expectError(t, errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpRead})), syscall.EINVAL, "ReadDepth")
	})
}
