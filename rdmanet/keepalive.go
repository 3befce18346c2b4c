package rdmanet

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// A probe is a request that the peer's adapter acknowledges without its
// program. A peer that stays silent after one is dead, with one exception. A C program
// posts receives only inside its calls to rsockets, and may have run out. Its adapter
// then answers our messages with "not ready", ours retries for ever, and the probe
// waits behind them. No completion shows that, so the device has to be asked.

// A silence is the time since the peer was last heard.
type silence struct {
	// ticks counts the times that KeepAlive has elapsed. The first sends a probe.
	ticks int
	// doubtful says that the probe may wait behind a message that finds no receive.
	doubtful bool
	// notReady is the port's count of such answers at the last tick.
	notReady uint64
}

const (
	// maxTicks is more than one, so that a process that was suspended has time to find the answer.
	maxTicks = 3
	// notReadyInterval is above the longest wait between two tries of a message that
	// finds no receive. That is 655 ms, and librdmacm asks for it.
	notReadyInterval = time.Second
)

var errSilent = timeoutError{fmt.Errorf("%w: the peer has not answered a keepalive; "+
	"its host or the network is down, or the path drops packets of the connection's MTU", syscall.ETIMEDOUT)}

// ackTimeoutFor returns an AckTimeout with which an adapter gives a dead peer up within
// maxTicks. It makes eight tries, QPs round the timeout up to at most twice as much,
// and as much again is allowed for an adapter's coarse timer.
func ackTimeoutFor(keepAlive time.Duration) time.Duration {
	const least, most = 8 * time.Millisecond, time.Second
	return min(max(keepAlive/(8*2*2)*maxTicks, least), most)
}

// tick runs whenever KeepAlive has elapsed.
func (c *Conn) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, limit := &c.silence, maxTicks
	if s.ticks > 0 && s.doubtful {
		limit = c.resolveDoubt()
	}
	if s.ticks >= limit {
		c.end(errSilent)
	}
	if c.err != nil {
		return
	}
	if s.ticks == 0 {
		s.doubtful, c.owesProbe = c.out.message.awaited && !c.peer.Flags.native(), true
		c.sendControl()
	}
	s.ticks++
	c.keepAlive.Reset(c.config.KeepAlive)
}

// resolveDoubt sets the silence back if the peer may be alive, and returns how many
// ticks it may last. It releases c.mu for a while.
func (c *Conn) resolveDoubt() (limit int) {
	s, device := &c.silence, c.qp.PD().Device()
	if device.Info().Driver != abi.RDMA_DRIVER_RXE {
		// An adapter fails the QP itself if its tries get no answer at all.
		if c.config.CM.AckTimeout != uverbs.Forever {
			s.ticks = 1
		}
		return maxTicks
	}
	// Soft-RoCE cannot be left to do so. It takes 7 retries to mean for ever, and spends
	// fewer even on a peer that does answer "not ready". But it counts those answers.
	c.mu.Unlock()
	count := countNotReady(c.lifetime, device)
	c.mu.Lock()
	if s.ticks > 1 && count != s.notReady {
		s.ticks = 1
	}
	s.notReady = count
	return max(maxTicks, 2+int((notReadyInterval-1)/c.config.KeepAlive))
}

// countNotReady returns how many "not ready" answers a Soft-RoCE device has had, on all
// its QPs. If neither netlink nor sysfs will say, it returns zero.
func countNotReady(ctx context.Context, device *uverbs.Device) uint64 {
	const name, port = "rcvd_rnr_err", 1
	if conn, err := netlink.Dial(); err == nil {
		defer conn.Close()
		counters, _ := conn.Counters(ctx, device.Info().Index, port)
		for _, counter := range counters {
			if counter.Name == name {
				return counter.Value
			}
		}
	}
	text, _ := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/%s/ports/%d/hw_counters/%s", device.Name(), port, name))
	count, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	return count
}
