// Goverbs describes, tests and measures RDMA devices. It is one static binary that
// needs no libibverbs. Run "goverbs --help" for its commands.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cat"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/devices"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/doctor"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/link"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/monitor"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/perf"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/pingpong"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/res"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/selftest"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/stat"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/system"
	_ "github.com/goverbs/goverbs/provider/all"
)

var commands = []cli.Command{
	devices.Command,
	doctor.Command,
	res.Command,
	system.Command,
	stat.Command,
	link.Command,
	monitor.Command,
	pingpong.Command,
	perf.Command,
	cat.Command,
	selftest.Command,
	cli.Version,
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal kills the program, should cleaning up hang.
	context.AfterFunc(ctx, stop)
	console := cli.Console{In: os.Stdin, Out: os.Stdout, Err: os.Stderr, Terminal: cli.IsTerminal(os.Stderr)}
	os.Exit(cli.Run(ctx, console, commands, os.Args[1:]))
}
