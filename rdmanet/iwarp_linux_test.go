package rdmanet_test

import (
	"encoding/binary"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

func needsIWARP(t *testing.T) {
	t.Helper()
	if testenv.Guest(t) != "siw" {
		need.SoftIWARP.Skip(t)
	}
}

func TestIWARPPeerBreaksTheProtocol(t *testing.T) {
	needsIWARP(t)
	for want, message := range map[string][]byte{
		"a message of 3 bytes":                {1, 2, 3},
		"wrote 4097 bytes with room for 4096": encode(binary.NativeEndian, uint32(4097)),
		"unknown message 0xc0000000":          encode(binary.NativeEndian, uint32(opIOMap)),
	} {
		t.Run(want, func(t *testing.T) {
			l := listen(t, smallest)
			m, route := mockFor(t, l, 0)
			m.Recv(t, uverbs.RecvWR{Local: m.MR.Slice(0, 4)})
			conn := m.connect(t, route, l)
			m.Succeed(t)
			m.Send(t, uverbs.SendWR{Op: uverbs.OpSend, Inline: message})
			wantError(t, readError(conn), syscall.EPROTO, want)
		})
	}
}

// TCP goes on taking what is written, so its completions must count for nothing.
func TestIWARPNetworkFails(t *testing.T) {
	needsIWARP(t)
	config := rdmanet.Config{KeepAlive: time.Hour, Linger: 100 * time.Millisecond}
	probed, closed := pair(t, config)
	wantWorking(t, probed, closed)
	run(t, "ip link set lo down")
	t.Cleanup(func() { run(t, "ip link set lo up") })

	check(t, writeError(closed))
	wantTimeout(t, closed.Close(), syscall.ETIMEDOUT)
	// What was on its way may yet be polled, and start the count again.
	eventually(t, "the probes to give up", func() bool { probed.Probe(); return errorOf(probed.Write(nil)) != nil })
	wantTimeout(t, writeError(probed), syscall.ETIMEDOUT)
}

func TestIWARPWithoutReads(t *testing.T) {
	needsIWARP(t)
	a, b := pair(t, rdmanet.Config{CM: cm.Options{ReadDepth: -1, ResponderDepth: -1}})
	a.Probe()
	wantWorking(t, a, b)
	closed := background(t, a.Close)
	wantEOF(t, b)
	check(t, errors.Join(b.Close(), closed()))
}
