package peer

import (
	"fmt"
	"regexp"
)

// VersionLen is the length of perftest's first message: its version, padded with
// zeros. Its client then waits for the server's.
const VersionLen = 16

var (
	perftest = regexp.MustCompile(`^(\d{1,4}\.\d{1,4})\x00`)
	pingpong = regexp.MustCompile(`^[[:xdigit:]]{4}:(?:[[:xdigit:]]{6}:){2}[[:xdigit:]]{32}\x00`)
	textLine = regexp.MustCompile(`^([[:print:]]+)(?:[\r\n]|$)`)
)

// Stranger returns the error for a peer that began with the wrong bytes. It names
// the programs that use our default port, and says of any other that it is amiss.
func Stranger(amiss string, sent []byte) error {
	if version := perftest.FindSubmatch(sent); version != nil {
		return fmt.Errorf("the peer is perftest %s (ib_write_bw or its kin), which talks only to itself: run goverbs at both ends, or perftest at both", version[1])
	}
	if pingpong.Match(sent) {
		return fmt.Errorf("the peer %s: it is a pingpong program, which needs goverbs pingpong", amiss)
	}
	if line := textLine.FindSubmatch(sent); line != nil {
		return fmt.Errorf("the peer %s: it sent %.60q", amiss, line[1])
	}
	return fmt.Errorf("the peer %s: it sent binary data", amiss)
}
