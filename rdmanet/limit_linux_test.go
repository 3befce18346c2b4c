package rdmanet_test

import (
	"errors"
	"syscall"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

func TestSimulatedStreamsIgnoreTheLimit(t *testing.T) {
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Max: limit.Max}))
	defer func() { check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) }()
	if sys.Pinnable() != 0 { // Root has CAP_IPC_LOCK.
		const nobody = 65534
		check(t, syscall.Seteuid(nobody))
		defer func() { check(t, syscall.Seteuid(0)) }()
	}

	synctest.Test(t, func(t *testing.T) {
		const size = 256 << 10
		fabric := uverbstest.NewFabric(uverbstest.Config{})
		defer fabric.Close()
		config := rdmanet.Config{ReadBuffer: size, WriteBuffer: size}
		l := must(config.Listen(fabric.NewAdapter().Addr().String() + ":0"))(t)
		a, b := must(config.Dial(t.Context(), l.Addr().String()))(t), must(l.Accept())(t)
		defer func() { check(t, errors.Join(a.Close(), b.Close(), l.Close())) }()

		check(t, errors.Join(send(a, size/2), receive(b, size/2)))
		synctest.Wait()
		if _, write := a.(*rdmanet.Conn).Locked(); !write {
			t.Error("the busy write buffer is not registered")
		}
	})
}
