package pingpong

import (
	"encoding/hex"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// The handshake of rdma-core's libibverbs/examples: the client sends its address,
// the server connects and answers with its own, and the client confirms. All
// three are C strings.
const (
	addressLen   = len("llll:qqqqqq:pppppp:") + 2*len(uverbs.GID{}) + 1
	confirmation = "done\x00"
)

var addressPattern = regexp.MustCompile(`^([[:xdigit:]]{4}):([[:xdigit:]]{6}):([[:xdigit:]]{6}):([[:xdigit:]]{32})\x00$`)

func writeAddress(w io.Writer, e uverbs.Endpoint) error {
	if _, err := fmt.Fprintf(w, "%04x:%06x:%06x:%x\x00", uint16(e.LID), uint32(e.QP), uint32(e.PSN), e.GID[:]); err != nil {
		return fmt.Errorf("send our address: %w", err)
	}
	return nil
}

func readAddress(r io.Reader) (uverbs.Endpoint, error) {
	message := make([]byte, addressLen)
	// An address has no zero until its end, and perftest's version has no more to come.
	n, err := io.ReadAtLeast(r, message, peer.VersionLen)
	if err == nil && !slices.Contains(message[:n], 0) {
		_, err = io.ReadFull(r, message[n:])
		n = len(message)
	}
	if err != nil {
		return uverbs.Endpoint{}, fmt.Errorf("read the peer's address: %w; see what the peer printed", err)
	}
	fields := addressPattern.FindSubmatch(message)
	if fields == nil {
		return uverbs.Endpoint{}, peer.Stranger("is not a pingpong program", message[:n])
	}
	// The pattern leaves the conversions no way to fail.
	number := func(field []byte) uint64 {
		n, _ := strconv.ParseUint(string(field), 16, 32)
		return n
	}
	e := uverbs.Endpoint{LID: uverbs.LID(number(fields[1])), QP: uverbs.QPN(number(fields[2])), PSN: uverbs.PSN(number(fields[3]))}
	_, _ = hex.Decode(e.GID[:], fields[4])
	return e, nil
}

func readConfirmation(r io.Reader) error {
	message := make([]byte, len(confirmation))
	if _, err := io.ReadFull(r, message); err != nil {
		return fmt.Errorf("read the client's confirmation: %w; see what the client printed", err)
	}
	if string(message) != confirmation {
		return fmt.Errorf("the client sent %q, not a confirmation", message)
	}
	return nil
}

func describe(e uverbs.Endpoint) string {
	return fmt.Sprintf("LID 0x%04x, QPN 0x%06x, PSN 0x%06x, GID %v", uint16(e.LID), uint32(e.QP), uint32(e.PSN), e.GID)
}
