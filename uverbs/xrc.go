package uverbs

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// XRCDomain joins [XRCRecv] QPs to SRQs, which may be those of several processes. A request
// that arrives on any of the QPs can name any of the SRQs. It is safe for concurrent use.
type XRCDomain struct{ res resource }

// NewXRCDomain creates a domain. All who pass the same file, on the same device, share one
// until the last of them closes it; whoever can open the file can join. A nil file gives
// a domain of the caller's own. The file may be closed afterwards.
func (d *Device) NewXRCDomain(file *os.File) (*XRCDomain, error) {
	x := &XRCDomain{}
	x.res.init(d, x, "XRC domain")
	err := x.res.create("create XRC domain", func() (err error) {
		if err := d.require(FeatureXRC); err != nil {
			return err
		}
		open := func(fd uintptr) {
			x.res.handle, err = d.kernel.OpenDomain(fd)
			x.res.inKernel = err == nil
		}
		if file == nil {
			open(kernel.NoFile)
			return err
		}
		closed := d.kernel.Lend(file, open)
		return firstError(closed, err)
	})
	if err != nil {
		return nil, err
	}
	return x, nil
}

// Close closes the domain. It returns [ErrInUse] while a QP or an SRQ of this Device is in it.
func (x *XRCDomain) Close() error { return x.res.close() }

func (x *XRCDomain) shut()          {}
func (x *XRCDomain) destroy() error { return x.res.dev.kernel.CloseDomain(x.res.handle) }
func (x *XRCDomain) free()          {}

// OpenQP opens an [XRCRecv] QP that another process has created in the domain. The QP lasts
// until all have closed it, and each gets its events. Its creator is the one to connect it.
func (pd *PD) OpenQP(domain *XRCDomain, number QPN) (*QP, error) {
	return pd.newQP(fmt.Sprint("open QP ", number), QPConfig{Type: XRCRecv, XRCDomain: domain}, func(qp *QP) (err error) {
		d := pd.res.dev
		if err := firstError(qp.check(), check24("the number", number)); err != nil {
			return err
		}
		if qp.res.handle, err = d.kernel.OpenQP(qp.res.token, domain.res.handle, uint32(number)); errors.Is(err, syscall.EINVAL) {
			return fmt.Errorf("%w: the domain has no such QP", err)
		} else if err != nil {
			return err
		}
		qp.res.inKernel = true
		reported, err := d.kernel.QueryQP(qp.res.handle, qp.transport.Attrs())
		if err != nil {
			return err
		}
		if qp.index, err = d.qps.reserve(); err != nil {
			return err
		}
		qp.provider, qp.state, qp.config.Port = openedQP{}, decodeState(reported.QPState), max(int(reported.PortNum), 1)
		qp.number.Store(uint32(number))
		qp.port.Store(int32(qp.config.Port))
		qp.startQueues(driver.QPConfig{}, driver.QPInfo{})
		return nil
	})
}

// openedQP stands for the provider's QP, which is in another process.
type openedQP struct{ driver.QP }

func (openedQP) Close() {}

func (openedQP) Modify(_ driver.Change, modify driver.Command) (driver.Moved, error) {
	return driver.Moved{}, modify.Bare()
}

// newIdleCQ returns a CQ that the device knows nothing of, so that a QP with no
// queues is no special case.
func (d *Device) newIdleCQ(singleOwner bool) *CQ {
	cq := d.newCQ(CQConfig{SingleOwner: singleOwner})
	cq.provider = idleCQ{}
	return cq
}

type idleCQ struct{ driver.CQ }

func (idleCQ) Poll([]driver.Completion) int { return 0 }
func (idleCQ) Arm(uint32, bool) error       { return nil }
