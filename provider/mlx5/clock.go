package mlx5

import (
	"math/bits"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/mmio"
)

// clock is the page in which the kernel relates the adapter's cycles to time.
type clock struct {
	page []byte
	info *abi.Mlx5ClockInfo
}

// open leaves info nil if the page cannot be mapped, which costs only the timestamps.
func (c *clock) open(context *kernel.Context) {
	const commandShift = 8
	size := os.Getpagesize()
	page, err := context.Map(abi.MLX5_IB_MMAP_CLOCK_INFO<<commandShift*uint64(size), size, sys.Read)
	if err == nil {
		c.page, c.info = page, abi.View[abi.Mlx5ClockInfo](page)
	}
}

// read returns a copy that the kernel was not in the middle of changing.
func (c *clock) read() abi.Mlx5ClockInfo {
	for ; ; runtime.Gosched() {
		before := atomic.LoadUint32(&c.info.Sign)
		info := *c.info
		mmio.LoadFence()
		if before&abi.MLX5_IB_CLOCK_INFO_KERNEL_UPDATING == 0 && before == atomic.LoadUint32(&c.info.Sign) {
			return info
		}
	}
}

func (d *device) Time(source driver.Clock, timestamp uint64) time.Time {
	if source == driver.RealTimeClock {
		return time.Unix(int64(timestamp>>32), int64(uint32(timestamp)))
	}
	return cyclesToTime(d.clock.read(), timestamp)
}

// cyclesToTime takes a count that is more than half a wrap ahead of the kernel's
// last reading to lie before it.
func cyclesToTime(info abi.Mlx5ClockInfo, cycles uint64) time.Time {
	scale := func(cycles uint64) time.Duration {
		high, low := bits.Mul64(cycles&info.Mask, uint64(info.Mult))
		return time.Duration(high<<(64-info.Shift) | low>>info.Shift)
	}
	reading := time.Unix(0, int64(info.Nsec))
	if ahead := cycles - info.Cycles; ahead&info.Mask <= info.Mask/2 {
		return reading.Add(scale(ahead))
	}
	return reading.Add(-scale(info.Cycles - cycles))
}
