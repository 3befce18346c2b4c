package pingpong

import (
	"encoding/hex"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

// The handshake of rdma-core's libibverbs/examples: the client sends its address,
// the server connects and answers with its own, and the client confirms. With XRC
// nobody confirms, but the client and then the server say when they have finished.
// All are C strings.
const (
	confirmation = "done\x00"
	farewell     = "END\x00"
)

// An address is the LID, the QP, the PSN and the GID. With XRC, the QP that sends follows
// the one that receives, and the SRQ follows the PSN.
var (
	plainAddress = regexp.MustCompile(`(?i)^([\da-f]{4}):([\da-f]{6})():([\da-f]{6})():([\da-f]{32})\x00$`)
	xrcAddress   = regexp.MustCompile(`(?i)^([\da-f]{4}):([\da-f]{6}):([\da-f]{6}):([\da-f]{6}):([\da-f]{6}):([\da-f]{32})\x00$`)
)

func formatAddress(a adapter.Address, xrc bool) string {
	e := a.Requester
	numbers := fmt.Sprintf("%06x:%06x", uint32(e.QP), uint32(e.PSN))
	if xrc {
		numbers = fmt.Sprintf("%06x:%s:%06x", uint32(a.Responder.QP), numbers, uint32(a.Responder.SRQ))
	}
	return fmt.Sprintf("%04x:%s:%x\x00", uint16(e.LID), numbers, e.GID[:])
}

func writeAddress(w io.Writer, a adapter.Address, xrc bool) error {
	if _, err := io.WriteString(w, formatAddress(a, xrc)); err != nil {
		return fmt.Errorf("send our address: %w", err)
	}
	return nil
}

func readAddress(r io.Reader, xrc bool) (a adapter.Address, err error) {
	message := make([]byte, len(formatAddress(a, xrc)))
	// An address has no zero until its end, and perftest's version has no more to come.
	n, err := io.ReadAtLeast(r, message, peer.VersionLen)
	if err == nil && !slices.Contains(message[:n], 0) {
		_, err = io.ReadFull(r, message[n:])
		n = len(message)
	}
	if err != nil {
		return a, fmt.Errorf("read the peer's address: %w; see what the peer printed", err)
	}
	pattern := plainAddress
	if xrc {
		pattern = xrcAddress
	}
	fields := pattern.FindSubmatch(message)
	if fields == nil {
		return a, peer.Stranger("is not a pingpong program of this --type", message[:n])
	}
	// The pattern leaves the conversions no way to fail, but for an empty field, which is zero.
	number := func(field int) uint64 {
		n, _ := strconv.ParseUint(string(fields[field]), 16, 32)
		return n
	}
	e := uverbs.Endpoint{LID: uverbs.LID(number(1)), QP: uverbs.QPN(number(2)), PSN: uverbs.PSN(number(4))}
	_, _ = hex.Decode(e.GID[:], fields[6])
	a.Requester, a.Responder = e, e
	if xrc {
		a.Requester.QP, a.Responder.SRQ = uverbs.QPN(number(3)), uverbs.SRQN(number(5))
	}
	return a, nil
}

func readWord(r io.Reader, word string) error {
	message := make([]byte, len(word))
	if _, err := io.ReadFull(r, message); err != nil {
		return fmt.Errorf("wait for the peer's %q: %w; see what the peer printed", word[:len(word)-1], err)
	}
	if string(message) != word {
		return fmt.Errorf("the peer sent %q, not %q", message, word)
	}
	return nil
}

// describe has the form of the C programs.
func describe(a adapter.Address, xrc bool) string {
	e := a.Requester
	if xrc {
		return fmt.Sprintf("LID %04x, QPN RECV %06x SEND %06x, PSN %06x, SRQN %06x, GID %v",
			uint16(e.LID), uint32(a.Responder.QP), uint32(e.QP), uint32(e.PSN), uint32(a.Responder.SRQ), e.GID)
	}
	return fmt.Sprintf("LID 0x%04x, QPN 0x%06x, PSN 0x%06x, GID %v", uint16(e.LID), uint32(e.QP), uint32(e.PSN), e.GID)
}
