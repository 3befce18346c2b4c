package cm

import (
	"cmp"
	"errors"
	"math"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/uverbs"
)

// The most private data that each message carries, in bytes. More is refused.
// What arrives is padded with zeros to this length, so encode your own.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
	// MaxLookupData is for [UDConn.Lookup], and MaxAnswerData for either answer to it.
	MaxLookupData = 180
	MaxAnswerData = 136
)

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return invalid.Errorf("%d bytes of private data are above the limit of %d", len(data), limit)
	}
	return nil
}

// Options adjust connections. Zero fields mean the defaults. A listener's apply
// to each connection that it accepts. [uverbs.QPAttr] describes the QP's further.
type Options struct {
	_ [0]func()
	// Source is the address to dial from; a zero port is chosen by the kernel. By
	// default the routing table decides. Listeners ignore it.
	Source netip.AddrPort
	// TOS is the IP type of service, or InfiniBand's QoS class, of a connection that
	// is dialled; write new(uint8(106)). Nil leaves the administrator's default.
	TOS *uint8
	// MTU limits a connection's packets, for a network that carries less than its two
	// ends do. By default the ends settle on what both carry.
	MTU uverbs.MTU
	// Backlog is how many requests can wait for [Listener.Next]. The senders of
	// others try again after some seconds. The default and limit is the kernel's,
	// net.rdma_ucm.max_backlog.
	Backlog int
	// QP describes the QP that Dial, Connect or Accept creates if NewQP has not been
	// called. Its PD is a new one, so any CQ or SRQ must be of the shared device.
	QP uverbs.QPConfig

	// ReadDepth and ResponderDepth are the most reads and atomics that this end
	// will have in flight, and will serve. The two ends settle on what both can do.
	// The default is 16, or the device's limit if that is less. Negative means none.
	ReadDepth, ResponderDepth int
	// Retries and RNRRetries are for this end's QP, and are proposed to the peer.
	// By default the QP follows the peer's proposal, and ours is 6 and 7, as in
	// [uverbs.ConnectOptions]. [uverbs.NoRetries] means none.
	Retries, RNRRetries int
	// AckTimeout is by default the kernel's for the route.
	AckTimeout time.Duration
	// RNRTimer is 640 µs by default.
	RNRTimer time.Duration
}

const (
	defaultReadDepth  = 16
	maxRetries        = 7
	defaultRetries    = maxRetries - 1
	defaultRNRRetries = maxRetries
	// defaultRNRTimer replaces the kernel's, which is the longest: 655 ms.
	defaultRNRTimer = 640 * time.Microsecond

	ackTimeoutUnit = 4096 * time.Nanosecond
	maxAckTimeout  = ackTimeoutUnit << 31
	maxRNRTimer    = 655360 * time.Microsecond
)

// check refuses what no device could do.
func (o Options) check() error {
	var badMTU error
	if o.MTU != 0 && !isMTU(o.MTU) {
		badMTU = invalid.Errorf("MTU is %d, not 256, 512, 1024, 2048 or 4096", o.MTU)
	}
	return errors.Join(badMTU,
		invalid.Range("Backlog", o.Backlog, math.MaxInt32),
		invalid.Range("ReadDepth", max(o.ReadDepth, 0), math.MaxUint8),
		invalid.Range("ResponderDepth", max(o.ResponderDepth, 0), math.MaxUint8),
		invalid.Range("Retries", zeroIf(o.Retries, uverbs.NoRetries), maxRetries),
		invalid.Range("RNRRetries", zeroIf(o.RNRRetries, uverbs.NoRetries), maxRetries),
		invalid.Range("AckTimeout", zeroIf(o.AckTimeout, uverbs.Forever), maxAckTimeout),
		invalid.Range("RNRTimer", o.RNRTimer, maxRNRTimer))
}

// zeroIf exempts an option's special value from the check of its range.
func zeroIf[T ~int | ~int64](value, special T) T {
	if value == special {
		return 0
	}
	return value
}

// detach copies what the caller could change later.
func (o Options) detach() Options {
	if o.TOS != nil {
		o.TOS = new(*o.TOS)
	}
	return o
}

// count returns an option for which negative means none, and zero the default.
func count(option, byDefault int) int {
	if option == 0 {
		return byDefault
	}
	return max(option, 0)
}

// depths returns ReadDepth and ResponderDepth on a device.
func (o Options) depths(dev *uverbs.Device) (reads, serves uint8, err error) {
	depth := func(field string, option, limit int) uint8 {
		n := count(option, min(defaultReadDepth, limit))
		err = cmp.Or(err, invalid.Range(field, n, limit))
		return uint8(n)
	}
	limits := dev.Attr()
	reads = depth("ReadDepth", o.ReadDepth, limits.MaxReadDepth)
	serves = depth("ResponderDepth", o.ResponderDepth, limits.MaxResponderDepth)
	return reads, serves, err
}
