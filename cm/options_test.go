package cm_test

import (
	"errors"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
)

// openings returns the errors of every call that takes an address and options.
func openings(t *testing.T, address string, options cm.Options) []error {
	_, dial := cm.Dial(t.Context(), address, nil, options)
	_, resolve := cm.Resolve(t.Context(), address, options)
	_, dialUD := cm.DialUD(t.Context(), address, options)
	_, listen := cm.Listen(address, options)
	_, listenUD := cm.ListenUD(address, options)
	return []error{dial, resolve, dialUD, listen, listenUD}
}

// These are refused before any device is needed.
func TestBadOptions(t *testing.T) {
	for want, options := range map[string]cm.Options{
		"Backlog is negative: -1":                           {Backlog: -1},
		"MTU is 1500, not 256":                              {MTU: 1500},
		"ReadDepth is 256, above the limit of 255":          {ReadDepth: 256},
		"ResponderDepth is 256, above the limit of 255":     {ResponderDepth: 256},
		"Retries is 8, above the limit of 7":                {Retries: 8},
		"Retries is negative: -2":                           {Retries: -2},
		"RNRRetries is 8, above the limit of 7":             {RNRRetries: 8},
		"AckTimeout is negative: -1s":                       {AckTimeout: -time.Second},
		"AckTimeout is 3h0m0s, above the limit of 2h26m36.": {AckTimeout: 3 * time.Hour},
		"RNRTimer is 1s, above the limit of 655.36ms":       {RNRTimer: time.Second},
		"RNRTimer is negative: -1ns":                        {RNRTimer: -1},
	} {
		for _, err := range openings(t, "127.0.0.1:7471", options) {
			if _, named := errors.AsType[*cm.Error](err); !named || !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %s", err, want)
			}
		}
	}
	_, err := cm.Dial(t.Context(), "127.0.0.1:7471", make([]byte, 57), cm.Options{})
	if !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), "limit of 56") {
		t.Errorf("57 bytes of private data: %v", err)
	}
}

func TestMalformedAddresses(t *testing.T) {
	for _, address := range []string{"", "127.0.0.1", "::1:7471", "[::1:7471", "127.0.0.1:65536", "127.0.0.1:-1", "\x1b[2J"} {
		for _, err := range openings(t, address, cm.Options{}) {
			if _, malformed := errors.AsType[*net.AddrError](err); !malformed || strings.Contains(err.Error(), "\x1b") {
				t.Errorf("%q: got %q", address, err)
			}
		}
	}
}

func TestErrorText(t *testing.T) {
	for want, err := range map[string]error{
		"cm: connect 192.0.2.1:7471: connection refused: stale connection": &cm.Error{Op: "connect", Addr: "192.0.2.1:7471", Err: &cm.RejectError{Reason: 10}},
		`cm: bind "a\nb": disconnected`:                                    &cm.Error{Op: "bind", Addr: "a\nb", Err: cm.ErrDisconnected},
		"connection refused: reason 3":                                     &cm.RejectError{Reason: 3, PrivateData: []byte("\x1b[2J")},
	} {
		if err.Error() != want {
			t.Errorf("got %q, want %q", err, want)
		}
	}
}
