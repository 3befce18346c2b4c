package rdmanet

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"net/netip"
	"reflect"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// Config adjusts connections. Zero fields mean the defaults, and the two ends need
// not agree. Its methods are safe for concurrent use, and keep a copy of it.
type Config struct {
	_ [0]func()
	// ReadBuffer is how many bytes the peer can write ahead of Read, and WriteBuffer
	// how many can be on their way to it. Each is from 4 KiB to 256 MiB, and 128 KiB
	// by default. Each is locked in memory only while it is busy, and while such
	// buffers have less than half of the locked-memory limit. Otherwise the stream
	// passes, more slowly, through 24 KiB that a connection always locks, and the
	// peer gets more than 16 KiB ahead only while this process runs.
	ReadBuffer, WriteBuffer int
	// QueueDepth is the size of the send queue and of the receive queue, where each
	// small Write takes an entry. It is from 16 to 32768, within the device's
	// limits, and 128 by default.
	QueueDepth int

	// KeepAlive is the time between probes, which the peer's adapter answers without
	// its program. If one goes unanswered for three times as long, the connection fails
	// with [syscall.ETIMEDOUT], so within four times KeepAlive of the peer's death. A
	// peer that has only run out of receives is alive; Soft-RoCE cannot tell which
	// peer that is, so there one such C peer hides the death of others. The default is
	// 5 s. Negative means no probes.
	KeepAlive time.Duration
	// Linger is how long Close may wait for the peer's adapter to acknowledge what
	// was written. The default is 10 s. A peer that has closed already gets at most
	// a second. If Linger is negative, Close resets the connection at once, which
	// is unlike [net.TCPConn.SetLinger].
	Linger time.Duration

	// HandshakeTimeout is how long a listener gives a dialer to complete the
	// handshake. The default is 30 s. Dial is limited by its context instead.
	HandshakeTimeout time.Duration
	// MaxPending is how many connections a listener holds that are in their
	// handshake or wait for Accept. Further requests wait, up to CM.Backlog of them, and
	// take the places of handshakes that have stalled for 2 s. The default is 64.
	MaxPending int

	// CM is passed to the connection manager. Its QP must be zero. By default Retries
	// and RNRRetries are 7, as with rsockets, and AckTimeout is short enough for an
	// adapter's retries to end within three times KeepAlive.
	CM cm.Options
}

const (
	minBuffer, defaultBuffer, maxBuffer = 4 << 10, 128 << 10, 256 << 20
	minDepth, defaultDepth, maxDepth    = 16, 128, 1 << 15

	defaultKeepAlive        = 5 * time.Second
	defaultLinger           = 10 * time.Second
	defaultHandshakeTimeout = 30 * time.Second
	defaultMaxPending       = 64
	defaultRetries          = 7
)

// complete fills in the defaults and checks the rest.
func (c *Config) complete() error {
	c.ReadBuffer = cmp.Or(c.ReadBuffer, defaultBuffer)
	c.WriteBuffer = cmp.Or(c.WriteBuffer, defaultBuffer)
	c.QueueDepth = cmp.Or(c.QueueDepth, defaultDepth)
	c.KeepAlive = cmp.Or(c.KeepAlive, defaultKeepAlive)
	c.Linger = cmp.Or(c.Linger, defaultLinger)
	c.HandshakeTimeout = cmp.Or(c.HandshakeTimeout, defaultHandshakeTimeout)
	c.MaxPending = cmp.Or(c.MaxPending, defaultMaxPending)
	c.CM.Retries = cmp.Or(c.CM.Retries, defaultRetries)
	c.CM.RNRRetries = cmp.Or(c.CM.RNRRetries, defaultRetries)
	if c.KeepAlive > 0 {
		c.CM.AckTimeout = cmp.Or(c.CM.AckTimeout, ackTimeoutFor(c.KeepAlive))
	}
	return c.check()
}

// sendDepth leaves a connection's completions one short of twice QueueDepth, which
// halves the CQ on mlx5: its ring is a power of two, with one entry to spare.
func (c *Config) sendDepth() int { return c.QueueDepth - 1 }

func (c *Config) qp() uverbs.QPConfig {
	return uverbs.QPConfig{SendDepth: c.sendDepth(), RecvDepth: c.QueueDepth, SendSGEs: 1, RecvSGEs: 1, MaxInline: maxInline}
}

func (c *Config) check() error {
	if !reflect.ValueOf(c.CM.QP).IsZero() {
		return invalid.Errorf("CM.QP is set, but the protocol decides the QP")
	}
	for _, size := range []struct {
		field              string
		value, least, most int
	}{
		{"ReadBuffer", c.ReadBuffer, minBuffer, maxBuffer},
		{"WriteBuffer", c.WriteBuffer, minBuffer, maxBuffer},
		{"QueueDepth", c.QueueDepth, minDepth, maxDepth},
		{"MaxPending", c.MaxPending, 1, math.MaxInt32},
	} {
		if size.value < size.least {
			return invalid.Errorf("%s is %d, below the minimum of %d", size.field, size.value, size.least)
		}
		if err := invalid.Range(size.field, size.value, size.most); err != nil {
			return err
		}
	}
	if c.HandshakeTimeout < 0 {
		return invalid.Errorf("HandshakeTimeout is %v, below the minimum of 0s", c.HandshakeTimeout)
	}
	return nil
}

// checkLockable refuses buffers that could never be locked for an address.
func (c *Config) checkLockable(address string) error {
	host, _, _ := net.SplitHostPort(address)
	if addr, _ := netip.ParseAddr(host); isSimulated(addr) {
		return nil
	}
	// The default sizes are nobody's demand, so under a lower limit they just stay unlocked.
	if size := max(c.ReadBuffer, c.WriteBuffer); size > defaultBuffer && uint64(size) > sys.Pinnable() {
		return fmt.Errorf("%w: a buffer of %d bytes exceeds the locked-memory limit of %d; lower ReadBuffer and WriteBuffer, "+
			"or raise RLIMIT_MEMLOCK (ulimit -l, or LimitMEMLOCK in systemd)", syscall.ENOMEM, size, sys.Pinnable())
	}
	return nil
}
