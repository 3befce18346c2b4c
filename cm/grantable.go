package cm

import (
	"cmp"
	"errors"
	"reflect"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// checkGrantable refuses options with which a listener would fail every request.
// A device that it cannot try now has no say.
func checkGrantable(bound cmid.Binding, options Options) error {
	if options.ReadDepth <= 0 && options.ResponderDepth <= 0 && reflect.ValueOf(options.QP).IsZero() {
		return nil
	}
	here := place{local: fromKernel(bound.Local), device: bound.Device, required: uverbs.QPConfig{Type: uverbs.RC, Port: bound.Port}}
	places := []place{here}
	if bound.Port == 0 {
		here.required.Port, places = options.QP.Port, nil
		devices, _ := uverbs.Devices()
		for _, d := range devices {
			here.device = cmid.Device{Index: uint32(d.Index), GUID: d.NodeGUID, Name: d.Name}
			places = append(places, here)
		}
	}
	var refusal error
	for _, p := range places {
		dev, err := p.openDevice()
		if err != nil {
			continue
		}
		err = rehearse(dev, p, options)
		_ = dev.Close()
		if !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
			return nil
		}
		refusal = cmp.Or(refusal, err)
	}
	return refusal
}

// rehearse makes what accepting a request would. Closing dev releases it.
func rehearse(dev *uverbs.Device, p place, options Options) error {
	_, _, err := options.depths(dev)
	if err != nil {
		return err
	}
	pd, err := dev.NewPD()
	if err != nil {
		return err
	}
	// The caller's own queues are on another Device, and may be in use, so others stand in.
	c := options.QP
	if c.SRQ != nil {
		c.SRQ, c.RecvDepth, c.RecvSGEs = nil, 1, 0
	}
	if c.SendCQ != nil || c.RecvCQ != nil {
		if c.SendCQ, err = dev.NewCQ(uverbs.CQConfig{SingleOwner: c.SingleOwner}); err != nil {
			return err
		}
		c.RecvCQ = nil
	}
	return newBinding(p).createQP(pd, c)
}
