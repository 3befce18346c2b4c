package network

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// playRPing has rdma-core's rping dial across differing MTUs. It asks for its own
// and never for less, so from the larger side the listener can only say why not.
func playRPing(t *testing.T, e *end) {
	l := e.listenCM(t, e.at(e.here))
	if e.leads {
		rping := exec.CommandContext(t.Context(), testenv.Program(t, "rping"), "-c", "-C", "1", "-a", e.peer.String(), "-p", fmt.Sprint(e.port))
		rdmatest.Check(t, rping.Start())
		t.Cleanup(func() { _ = rping.Wait() }) // Nothing answers its ping, so it fails or is killed.
		return
	}
	conn, err := rdmatest.Must(l.Next(e.ctx))(t).Accept(e.ctx, nil)
	if e.network.MTU[*side] > e.network.MTU[1-*side] {
		rdmatest.Check(t, err)
		defer conn.Close()
		equal(t, "path MTU", rdmatest.Must(conn.QP().Query())(t).MTU, pathMTUs[e.network.Name])
		return
	}
	if !errors.Is(err, syscall.EMSGSIZE) || !strings.Contains(err.Error(), "4096") || !strings.Contains(err.Error(), "1024") {
		t.Errorf("got %v, want EMSGSIZE with both MTUs", err)
	}
}
