//go:build linux

package guest

import (
	"bytes"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"
	"unicode"
)

var kernelFault = regexp.MustCompile(
	`^\[ *[0-9.]+\] .*(\bBUG: |kernel BUG at |WARNING: CPU: |WARNING: .*, CPU#|\bOops: |general protection fault, |Kernel panic - )`)

// A console collects what the kernel and QEMU print, and watches it for faults.
// Its fields may be read once QEMU has gone.
type console struct {
	copy    io.Writer // may be nil
	fail    func(error)
	partial []byte
	lines   []string
	fault   error
}

func (c *console) Write(p []byte) (int, error) {
	c.partial = append(c.partial, p...)
	for {
		line, rest, ok := bytes.Cut(c.partial, []byte("\n"))
		if !ok {
			return len(p), nil
		}
		c.partial = rest
		c.add(printable(line))
	}
}

func (c *console) add(line string) {
	const keptLines, traceTime = 200, 2 * time.Second
	if c.copy != nil {
		fmt.Fprintln(c.copy, line)
	}
	c.lines = append(c.lines, line)
	if len(c.lines) > keptLines {
		c.lines = c.lines[1:]
	}
	if c.fault == nil && kernelFault.MatchString(line) {
		fault := fmt.Errorf("kernel fault: %s", line)
		c.fault = fault
		time.AfterFunc(traceTime, func() { c.fail(fault) })
	}
}

// tail returns the last lines.
func (c *console) tail() string {
	return strings.TrimRight(strings.Join(c.lines, "\n")+"\n"+printable(c.partial), "\n")
}

func printable(line []byte) string {
	return strings.Map(func(r rune) rune {
		if r != '\t' && !unicode.IsPrint(r) {
			return -1
		}
		return r
	}, string(line))
}
