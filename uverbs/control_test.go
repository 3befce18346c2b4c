package uverbs

import (
	"errors"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

func simulatedQP(t *testing.T) *QP {
	t.Helper()
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	t.Cleanup(fabric.Close)
	dev, err := Open(fabric.NewAdapter().Name())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = dev.Close() })
	pd, badPD := dev.NewPD()
	cq, badCQ := dev.NewCQ(CQConfig{})
	if err := errors.Join(badPD, badCQ); err != nil {
		t.Fatal(err)
	}
	qp, err := pd.NewQP(QPConfig{SendCQ: cq})
	if err != nil {
		t.Fatal(err)
	}
	return qp
}

// negotiator takes those of the options offered that it has.
type negotiator struct {
	driver.QP
	options uint32
}

func (n negotiator) Modify(change driver.Change, modify driver.Command) (driver.Moved, error) {
	_, err := n.QP.Modify(change, modify)
	return driver.Moved{Taken: change.Offer.Options & n.options}, err
}

// The next peer may have the options that the last one lacked.
func TestResetRestoresECEOffer(t *testing.T) {
	const ours, theirs = 0b11, 0b01
	qp := simulatedQP(t)
	qp.ece.Options, qp.offered.Options = ours, ours
	qp.provider = negotiator{qp.provider, ours}
	for range 2 {
		if err := qp.Modify(QPChange{ECE: &ECE{Vendor: qp.ECE().Vendor, Options: theirs}}); err != nil || qp.ECE().Options != theirs {
			t.Fatalf("negotiated %+v with error %v, want options %#b", qp.ECE(), err, theirs)
		}
		if err := qp.Reset(); err != nil || qp.ECE().Options != ours {
			t.Fatalf("after a reset the offer is %+v with error %v, want options %#b", qp.ECE(), err, ours)
		}
	}
}

func TestRefusedFailLeavesNoReason(t *testing.T) {
	qp, first, second := simulatedQP(t), errors.New("first"), errors.New("second")
	restore := sys.InjectFaults(func(sys.Call) error { return syscall.ENOMEM })
	err := qp.Fail(first)
	restore()
	if !errors.Is(err, syscall.ENOMEM) || qp.Err() != nil {
		t.Fatalf("Fail gave %v and Err %v, want ENOMEM and nil", err, qp.Err())
	}
	if err := qp.Fail(second); err != nil || !errors.Is(qp.Err(), second) {
		t.Errorf("Fail gave %v and Err %v, want nil and the second reason", err, qp.Err())
	}
}

type unwanted struct{ driver.Device }

func (u unwanted) Query(query driver.Command) (driver.Capabilities, error) {
	caps, err := u.Device.Query(query)
	caps.LastResort = true
	return caps, err
}

func TestOpenRanksALastResortLast(t *testing.T) {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	t.Cleanup(fabric.Close)
	var devices []found
	for range 2 {
		name := fabric.NewAdapter().Name()
		v, _ := driver.LookupVirtual(name)
		devices = append(devices, found{DeviceInfo: DeviceInfo{Name: name, Ports: v.Ports, Driver: netlink.DriverID(v.Driver)}, abi: v.ABI, open: v.Open})
	}
	provider := must(devices[0].provider())
	devices[0].ownProvider = func(config driver.Config, start driver.Command) (driver.Device, error) {
		d, err := provider(config, start)
		return unwanted{d}, err
	}
	for last := range devices {
		d := must(openBest(devices[:last+1], OpenOptions{}))
		if d.Name() != devices[last].Name {
			t.Errorf("of %d devices, Open chose %s", last+1, d.Name())
		}
		discard(d)
	}
}
