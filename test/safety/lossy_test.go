//go:build linux

package safety_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// A chunk is several packets, and a part of one.
	chunkSize, chunks = 20_000, 5000
	// The sender refills one half of its buffers while the other is in flight.
	halfWindow = 4
	receives   = 64

	impairment = "delay 1ms reorder 0.5% loss 0.5% duplicate 0.1%"
)

func payload() io.Reader { return rand.NewChaCha8([32]byte{}) }

// The sender overwrites each buffer as soon as the library's rules allow, so a
// completion that came too early would have a retransmission carry other bytes.
func TestLossyLink(t *testing.T) {
	if *role != "" {
		playOnLossyLink(t)
		return
	}
	testenv.Host(t)
	ctx, cancel := context.WithTimeout(t.Context(), 15*time.Minute)
	defer cancel()
	sender, receiver, err := guest.BootPair(ctx, guest.Config{}, guest.Config{})
	check(t, err)
	var outputs [2]strings.Builder
	var running sync.WaitGroup
	for i, g := range []*guest.Guest{sender, receiver} {
		args := again(t, []string{"sender", "receiver"}[i])
		running.Go(func() {
			if status, err := g.Run(ctx, guest.Command{Args: args, Stdout: &outputs[i]}); status != 0 || err != nil {
				t.Errorf("%s: status %d, %v", args[len(args)-1], status, err)
				cancel()
			} else if err := g.Close(); err != nil {
				t.Error(err)
			}
			_ = g.Close() // Its failure has been reported.
		})
	}
	running.Wait()

	sum := sha256.New()
	must(io.CopyN(sum, payload(), chunkSize*chunks))(t)
	for i, wanted := range [][]string{
		{`\(dropped [1-9]`},
		{`\(dropped [1-9]`, `out_of_seq_request [1-9]`, `duplicate_request [1-9]`, fmt.Sprintf("SHA-256 %x", sum.Sum(nil))},
	} {
		t.Log(strings.ReplaceAll(outputs[i].String(), "\n", "\n| "))
		for _, want := range wanted {
			if !regexp.MustCompile(want).MatchString(outputs[i].String()) {
				t.Errorf("guest %d did not report %s", i, want)
			}
		}
	}
}

func playOnLossyLink(t *testing.T) {
	testenv.Guest(t)
	name := testenv.Device(t)
	link := strings.TrimSpace(string(must(os.ReadFile("/sys/class/infiniband/" + name + "/parent"))(t)))
	run(t, "ip", "link", "set", link, "mtu", "9000")
	s := newSide(t, rdmatest.Open(t), uverbs.QPConfig{})
	conn := connectGuests(t)
	defer conn.Close()
	meet(t, s, conn, conn, uverbs.ConnectOptions{AckTimeout: 250 * time.Millisecond})
	run(t, "modprobe", "sch_netem")
	run(t, "tc", strings.Fields("qdisc add dev "+link+" root netem "+impairment)...)

	if *role == "sender" {
		sendChunks(t, s)
	} else {
		t.Logf("SHA-256 %x", receiveChunks(t, s))
		// The last acknowledgement may be lost, so the QP must outlive the sender.
		must(io.Copy(io.Discard, conn))(t)
	}
	t.Log(run(t, "tc", "-s", "qdisc", "show", "dev", link), run(t, "rdma", "statistic", "show", "link", name+"/1"))
	run(t, "tc", "qdisc", "delete", "dev", link, "root")
}

func connectGuests(t *testing.T) (conn net.Conn) {
	const port = "4791"
	if *role == "receiver" {
		listener := must(net.Listen("tcp", net.JoinHostPort(testenv.Addr(t).String(), port)))(t)
		defer listener.Close()
		return must(listener.Accept())(t)
	}
	eventually(t, "the receiver to listen", func() bool {
		var err error
		conn, err = net.Dial("tcp", net.JoinHostPort(os.Getenv(testenv.PeerVar), port))
		return err == nil
	})
	return conn
}

func sendChunks(t *testing.T, s *rdmatest.Side) {
	source, buffers := payload(), must(s.PD.Alloc(2*halfWindow*chunkSize, 0))(t)
	for i := range chunks {
		slot := i % (2 * halfWindow)
		if i >= 2*halfWindow && i%halfWindow == 0 {
			s.Succeed(t)
		}
		wr := uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Unsignaled, Local: buffers.Slice(slot*chunkSize, (slot+1)*chunkSize)}
		if (i+1)%halfWindow == 0 && i < chunks-halfWindow {
			wr.Flags = 0
		}
		must(io.ReadFull(source, wr.Local.Bytes()))(t)
		s.Send(t, wr)
	}
	check(t, s.QP.Drain(rdmatest.Context(t)))
	clear(buffers.Bytes())
	check(t, buffers.Close())
	check(t, s.QP.Err())
}

func receiveChunks(t *testing.T, s *rdmatest.Side) []byte {
	sum, buffers := sha256.New(), must(s.PD.Alloc(receives*chunkSize, uverbs.LocalWrite))(t)
	buffer := func(id uint64) uverbs.Slice { return buffers.Slice(int(id)*chunkSize, int(id+1)*chunkSize) }
	for id := range uint64(receives) {
		s.Recv(t, uverbs.RecvWR{ID: id, Local: buffer(id)})
	}
	for range chunks {
		wc := s.Succeed(t)
		sum.Write(buffer(wc.ID).Bytes()[:wc.Len])
		s.Recv(t, uverbs.RecvWR{ID: wc.ID, Local: buffer(wc.ID)})
	}
	return sum.Sum(nil)
}
