package engine

import "time"

// Moderation holds an armed CQ's event back until Count completions have come, or
// Period has passed since it was due. Zero for either turns it off.
type Moderation struct {
	Count  int
	Period time.Duration
}

// ModerateCQ changes a queue's moderation. An event that is being held back keeps its time.
func (d *Device) ModerateCQ(number uint32, m Moderation) error {
	d.lock()
	defer d.unlock()
	c, err := d.cqs.get(number)
	if err == nil {
		c.Moderation = m
	}
	return err
}

// QueryCQ describes a queue.
func (d *Device) QueryCQ(number uint32) (CQConfig, error) {
	d.lock()
	defer d.unlock()
	c, err := d.cqs.get(number)
	if err != nil {
		return CQConfig{}, err
	}
	return c.CQConfig, nil
}

// notify raises the event that is due, now or later. The kernel's come at once: it asks
// for microseconds, which a timer would stretch.
func (c *cq) notify() {
	switch {
	case c.Kernel, c.Moderation.Period == 0, c.unreported >= c.Moderation.Count:
		c.fire()
	case c.timer == nil:
		var timer *time.Timer
		timer = time.AfterFunc(c.Moderation.Period, func() {
			c.dev.lock()
			defer c.dev.unlock()
			if c.timer == timer {
				c.fire()
			}
		})
		c.timer = timer
	}
}

func (c *cq) stopTimer() {
	if c.timer != nil {
		c.timer.Stop()
		c.timer = nil
	}
}
