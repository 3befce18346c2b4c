package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Console is where a command prints: results to Out, and all else to Err.
type Console struct {
	Out, Err io.Writer
	// In is for a command that takes data.
	In io.Reader
	// Terminal says that Err is one.
	Terminal bool
}

// IsTerminal reports whether file is a terminal, or another character device.
func IsTerminal(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

// Text makes a string from a kernel or a peer safe to print, by spelling out
// whatever is not a printable character.
func Text(s string) string {
	var b strings.Builder
	for _, r := range s {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// JSON prints a result. JSON lets some control characters through, so foreign
// strings in it must have passed through [Text].
func (c Console) JSON(value any) error {
	encoder := json.NewEncoder(c.Out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// NoteMissing says what the output lacks if the directory is not there, as in a container.
func (c Console) NoteMissing(dir, lacking string) {
	if _, err := os.Stat(dir); err != nil {
		fmt.Fprintf(c.Err, "Without %s, there are no %s.\n", dir, lacking)
	}
}

// Progress keeps a line of status up to date on a terminal, until stop erases it.
func (c Console) Progress(status func() string) (stop func()) {
	if !c.Terminal {
		return func() {}
	}
	const interval, eraseLine = 250 * time.Millisecond, "\r\x1b[K"
	var drawing sync.WaitGroup
	stopped := make(chan struct{})
	drawing.Go(func() {
		for tick := time.Tick(interval); ; {
			fmt.Fprint(c.Err, eraseLine, status())
			select {
			case <-tick:
			case <-stopped:
				fmt.Fprint(c.Err, eraseLine)
				return
			}
		}
	})
	return func() {
		close(stopped)
		drawing.Wait()
	}
}
