package adapter

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/uverbs"
)

// Link is one end of a path in both directions, whatever the transport. XRC and DC
// take a QP for each direction, and an SRQ.
type Link struct {
	// QP makes the requests.
	QP *uverbs.QP
	// Offered is our memory for the peer, and Remote the peer's for us.
	Offered, Remote uverbs.Remote

	pd        *uverbs.PD
	responder *uverbs.QP
	srq       *uverbs.SRQ
	to        uverbs.Destination
	peerSRQ   uverbs.SRQN
}

// Address is what the peer needs of a Link. With one QP, its endpoints are the same.
type Address struct {
	Requester, Responder uverbs.Endpoint
	Memory               uverbs.Remote
}

// LinkOf returns the link of an RC QP.
func LinkOf(qp *uverbs.QP) *Link { return &Link{QP: qp, responder: qp} }

// Require names a feature that the adapter lacks as its user knows it.
func (a *Adapter) Require(feature uverbs.Features, name string) error {
	if !a.Supports(feature) {
		return fmt.Errorf("%s has no %s: %w", a.Name(), name, errors.ErrUnsupported)
	}
	return nil
}

// NewLink makes a link whose requests go on a QP of config's type. All completions go to SendCQ.
func (a *Adapter) NewLink(config uverbs.QPConfig) (l *Link, err error) {
	responder := uverbs.QPConfig{Port: config.Port, Source: config.Source, SingleOwner: config.SingleOwner}
	shared := uverbs.SRQConfig{Depth: config.RecvDepth, SGEs: config.RecvSGEs, SingleOwner: config.SingleOwner}
	switch config.Type {
	case uverbs.XRCSend:
		if err = a.Require(uverbs.FeatureXRC, "XRC"); err == nil {
			shared.XRCDomain, err = a.NewXRCDomain(nil)
		}
		responder.Type, responder.XRCDomain, shared.CQ = uverbs.XRCRecv, shared.XRCDomain, config.SendCQ
	case uverbs.DCInitiator:
		const key = 0x0102030405060708 // A wrong byte order would show.
		err = a.Require(uverbs.FeatureDC, "DC")
		responder.Type, responder.RecvCQ, responder.DCKey = uverbs.DCTarget, config.SendCQ, key
	default:
		qp, err := a.PD.NewQP(config)
		return &Link{QP: qp, pd: a.PD, responder: qp}, err
	}
	if err != nil {
		return nil, err
	}
	l = &Link{pd: a.PD}
	if l.srq, err = a.PD.NewSRQ(shared); err != nil {
		return nil, err
	}
	if responder.Type == uverbs.DCTarget {
		responder.SRQ = l.srq
	}
	if l.responder, err = a.PD.NewQP(responder); err != nil {
		return nil, err
	}
	config.RecvDepth, config.RecvSGEs, config.ScatterToCQE = 0, 0, false
	l.QP, err = a.PD.NewQP(config)
	return l, err
}

// Address is called once, with the options that Connect will get.
func (l *Link) Address(options uverbs.ConnectOptions) (a Address, err error) {
	if l.responder.Config().Type == uverbs.DCTarget {
		if err := l.responder.ActivateWithOptions(options); err != nil {
			return a, err
		}
	}
	a.Requester, err = l.QP.Endpoint()
	a.Responder, a.Memory = a.Requester, l.Offered
	if err == nil && l.srq != nil {
		a.Responder, err = l.responder.Endpoint()
		a.Responder.SRQ = l.srq.Number()
	}
	return a, err
}

// Connect readies the link for traffic with the peer's.
func (l *Link) Connect(peer Address, o uverbs.ConnectOptions) (err error) {
	l.Remote, l.peerSRQ = peer.Memory, peer.Responder.SRQ
	config := l.QP.Config()
	if config.Type != uverbs.UD && config.Type != uverbs.SRD && config.Type != uverbs.DCInitiator {
		if l.responder != l.QP {
			if err := l.responder.ConnectWithOptions(peer.Requester, o); err != nil {
				return err
			}
		}
		return l.QP.ConnectWithOptions(peer.Responder, o)
	}
	target, path := peer.Responder, peer.Responder.Path()
	path.Port, path.Source = config.Port, cmp.Or(o.Source, config.Source, path.Source)
	path.Global, path.ServiceLevel, path.TrafficClass = path.Global || o.Global, o.ServiceLevel, o.TrafficClass
	l.to = uverbs.Destination{QP: target.QP, QKey: config.QKey, DCKey: target.DCKey}
	if l.to.AH, err = l.pd.NewAH(path); err != nil {
		return err
	}
	// No connection negotiates the MTU.
	ours, err := l.QP.Endpoint()
	if err != nil {
		return err
	}
	o.MTU = cmp.Or(o.MTU, min(ours.MTU, target.MTU))
	return l.QP.ActivateWithOptions(o)
}

// Direct addresses a request to the peer.
func (l *Link) Direct(wr *uverbs.SendWR) { wr.To, wr.SRQ = l.to, l.peerSRQ }

// PostRecv posts a receive for the peer's messages.
func (l *Link) PostRecv(wr uverbs.RecvWR) (err error) {
	if l.srq != nil {
		_, err = l.srq.PostRecv(wr)
	} else {
		_, err = l.QP.PostRecv(wr)
	}
	return err
}
