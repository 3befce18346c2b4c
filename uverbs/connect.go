package uverbs

import (
	"cmp"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// NoRetries asks for none in an option for retries, where zero means the default.
const NoRetries = -1

// ConnectOptions adjust a connection. Zero fields mean the defaults. [Path] and
// [QPAttr] describe them further.
type ConnectOptions struct {
	_ [0]func()
	// Source selects the local address, which must be the one that the peer was
	// given. The default is the one in [QP.Endpoint], or else the best for the peer.
	Source GIDEntry
	// Global, TrafficClass, FlowLabel, HopLimit and ServiceLevel are as in a Path.
	Global       bool
	TrafficClass uint8
	FlowLabel    uint32
	HopLimit     uint8
	ServiceLevel uint8
	// MTU is by default the most that both ends carry. More is refused.
	MTU MTU
	// Access is what the peer may do. The default leaves the decision to each
	// region; [NoAccess] allows only sends.
	Access Access

	// The rest is for the reliable transports.

	// ReadDepth is by default what the peer serves, 16 for this package, if the
	// device can do that. More is refused.
	ReadDepth int
	// AckTimeout is 67 ms by default and Retries 6, so that a dead peer is
	// noticed in half a second, or some seconds if the firmware enforces a longer timeout.
	AckTimeout time.Duration
	Retries    int
	// RNRTimer is 640 µs by default and RNRRetries 7, which means that a send
	// waits for ever for the peer to post a receive.
	RNRTimer   time.Duration
	RNRRetries int
}

const (
	defaultAckTimeout     = ackTimeoutUnit << 14
	defaultRNRTimer       = 640 * time.Microsecond
	defaultResponderDepth = 16
	// defaultRetries is one short of the most, which rxe takes to mean for ever.
	defaultRetries = maxRetries - 1
)

func (d *Device) responderDepth() int { return min(d.attr.MaxResponderDepth, defaultResponderDepth) }

// Endpoint returns what the peer needs to reach this QP.
func (qp *QP) Endpoint() (endpoint Endpoint, err error) {
	err = qp.control("describe "+qp.res.name, func() error {
		if qp.transport.Unstoppable && qp.state < StateRTR {
			return fmt.Errorf("%w: a %v has no number yet; call Activate", ErrState, qp.config.Type)
		}
		endpoint, err = qp.endpoint()
		return err
	})
	return endpoint, err
}

func (qp *QP) endpoint() (Endpoint, error) {
	d, c := qp.res.dev, &qp.config
	port, err := d.queryPort(int(qp.port.Load()))
	if err != nil {
		return Endpoint{}, err
	}
	if qp.presented, err = d.findGID(port.Number, qp.source(), GID{}); err != nil {
		return Endpoint{}, err
	}
	endpoint := Endpoint{
		QP: qp.Number(), PSN: qp.psn, Type: c.Type, MTU: cmp.Or(qp.mtu, d.mtuFrom(port, qp.presented)), LID: port.LID,
		GID: qp.presented.GID, GIDType: qp.presented.Type, GRHRequired: port.GRHRequired, DCKey: c.DCKey,
	}
	if qp.transport.Takes(kernel.AttrResponderDepth) {
		endpoint.ReadDepth = d.responderDepth()
	}
	if qp.transport.Takes(kernel.AttrQKey) {
		reported, err := qp.query()
		if err != nil {
			return Endpoint{}, err
		}
		endpoint.QKey = QKey(reported.Qkey)
	}
	return endpoint, nil
}

// source selects the address that a peer may already know, or else the configured one.
func (qp *QP) source() GIDEntry { return cmp.Or(qp.presented, qp.config.Source) }

// Connect connects an RC, UC or XRC QP to the peer's, and leaves it in [StateRTS]. The
// peer must do the same; Connect sends nothing, and an RC send that arrives
// before the peer is ready is retried only until the retries run out. On RoCE,
// Connect may block for a second while the kernel looks for the peer's MAC address.
// It needs [FeatureConnect].
func (qp *QP) Connect(peer Endpoint) error { return qp.ConnectWithOptions(peer, ConnectOptions{}) }

// ConnectWithOptions is [QP.Connect] with options.
func (qp *QP) ConnectWithOptions(peer Endpoint, options ConnectOptions) error {
	return qp.control("connect "+qp.res.name, func() error {
		if !qp.transport.Addressing.HasPeer() {
			return invalid.Errorf("a %v QP has no connection; call Activate", qp.config.Type)
		}
		if qp.transport.Managed {
			return errOnlyCM
		}
		rtr, rts, err := qp.planConnection(peer, options)
		if err != nil {
			return err
		}
		return qp.bringUp(rtr, rts)
	})
}

// Activate makes a QP that has no connection send and receive, in [StateRTS], or for a DC
// target in [StateRTR].
func (qp *QP) Activate() error { return qp.ActivateWithOptions(ConnectOptions{}) }

// ActivateWithOptions is [QP.Activate] with options for DC. SRD takes RNRRetries, and other
// types nothing. An initiator's MTU must not be above that in its targets' [Endpoint].
func (qp *QP) ActivateWithOptions(options ConnectOptions) error {
	return qp.control("activate "+qp.res.name, func() error {
		if qp.transport.Addressing.HasPeer() {
			return invalid.Errorf("this %v QP needs a peer; call Connect", qp.config.Type)
		}
		if !qp.transport.Takes(kernel.AttrPath) {
			rts := QPChange{State: StateRTS, SendPSN: &qp.psn}
			if options.RNRRetries != 0 {
				rts.RNRRetries = new(retries(options.RNRRetries, maxRetries))
			}
			return qp.bringUp(QPChange{State: StateRTR}, rts)
		}
		if options.Access != 0 {
			return invalid.Errorf("a %v takes no Access here; its regions decide", qp.config.Type)
		}
		// Of the path, only its source and its quality of service count.
		own, err := qp.endpoint()
		if err != nil {
			return err
		}
		own.Type, own.ReadDepth = 0, qp.res.dev.responderDepth()
		rtr, rts, err := qp.planConnection(own, options)
		if err != nil {
			return err
		}
		return qp.bringUp(rtr, rts)
	})
}

func (qp *QP) bringUp(rtr, rts QPChange) error {
	if qp.state > StateInit {
		return fmt.Errorf("%w: the QP is in state %v; call Reset first", ErrState, qp.state)
	}
	rtr, rts = rtr.within(qp.transport, StateInit), rts.within(qp.transport, StateRTR)
	// A bad value for the second move must not leave the QP half way.
	if _, err := rts.encodeNumbers(qp.res.dev); err != nil {
		return err
	}
	if qp.state == StateReset {
		if err := qp.initialize(); err != nil {
			return err
		}
	}
	if err := qp.modify(rtr); err != nil || qp.transport.Unstoppable {
		return err
	}
	return qp.modify(rts)
}

func (qp *QP) planConnection(peer Endpoint, o ConnectOptions) (rtr, rts QPChange, err error) {
	d := qp.res.dev
	if err := peer.check(); err != nil {
		return rtr, rts, fmt.Errorf("the peer's endpoint: %w", err)
	}
	if peer.Type != 0 && peer.Type != QPType(qp.transport.Peer) {
		return rtr, rts, invalid.Errorf("this QP is %v, and the peer's is %v", qp.config.Type, peer.Type)
	}
	path, err := qp.planPath(peer, o)
	if err != nil {
		return rtr, rts, err
	}
	port, err := d.queryPort(int(qp.port.Load()))
	if err != nil {
		return rtr, rts, err
	}
	ours := port.MTU
	// If there is no source, the move will say why.
	if source, err := d.findGIDCheaply(port.Number, path.Source, path.GID); err == nil {
		ours = d.mtuFrom(port, source)
	}
	mtu := min(ours, cmp.Or(peer.MTU, ours))
	if o.MTU > mtu {
		return rtr, rts, invalid.Errorf("MTU is %d, but the path carries only %d; this end's port and interface carry %d", o.MTU, mtu, ours)
	}
	rtr = QPChange{State: StateRTR, Path: &path, MTU: new(cmp.Or(o.MTU, mtu)), PeerQP: &peer.QP, RecvPSN: &peer.PSN}
	rts = QPChange{State: StateRTS, SendPSN: &qp.psn}
	if o.Access != 0 {
		rtr.Access = &o.Access
	}
	readDepth := min(d.attr.MaxReadDepth, max(peer.ReadDepth, 1))
	if peer.ReadDepth != 0 && o.ReadDepth > readDepth && qp.transport.Takes(kernel.AttrReadDepth) {
		return rtr, rts, invalid.Errorf("ReadDepth is %d, but the two ends have only %d in common", o.ReadDepth, readDepth)
	}
	rtr.ResponderDepth, rtr.RNRTimer = new(d.responderDepth()), new(cmp.Or(o.RNRTimer, defaultRNRTimer))
	rts.ReadDepth, rts.AckTimeout = new(cmp.Or(o.ReadDepth, readDepth)), new(cmp.Or(o.AckTimeout, defaultAckTimeout))
	rts.Retries, rts.RNRRetries = new(retries(o.Retries, defaultRetries)), new(retries(o.RNRRetries, maxRetries))
	return rtr, rts, nil
}

func (qp *QP) planPath(peer Endpoint, o ConnectOptions) (Path, error) {
	path := peer.Path()
	path.Source = o.Source
	if o.Source.selectsAny() {
		path.Source = qp.source()
	}
	if ours := path.Source.Type; ours != 0 && peer.GIDType != 0 && ours != peer.GIDType {
		return path, fmt.Errorf("%w: this end uses %v, and the peer %v; set QPConfig.Source", ErrNoGID, ours, peer.GIDType)
	}
	path.Source.Type = cmp.Or(path.Source.Type, peer.GIDType)
	path.Global = path.Global || o.Global
	path.TrafficClass, path.FlowLabel, path.HopLimit, path.ServiceLevel = o.TrafficClass, o.FlowLabel, o.HopLimit, o.ServiceLevel
	return path, nil
}

func retries(option, byDefault int) int {
	if option == NoRetries {
		return 0
	}
	return cmp.Or(option, byDefault)
}
