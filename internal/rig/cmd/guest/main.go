//go:build linux

// Guest runs a command on a Debian kernel with RDMA devices, under QEMU.
//
//	go run ./internal/rig/cmd/guest -kernel 6.1 ibv_devinfo
//	go build -o /tmp/guest ./internal/rig/cmd/guest && go test -exec /tmp/guest ./uverbs
//	go run ./internal/rig/cmd/guest -network vlan -peer 'ip address' ip address
//
// It exits with the command's status, or with 125 if the guest itself failed.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
)

const statusGuestFailed = 125

func main() {
	log.SetFlags(0)
	log.SetPrefix("guest: ")
	status, err := run()
	if err != nil {
		log.Print(err)
		status = statusGuestFailed
	}
	os.Exit(status)
}

func run() (int, error) {
	var cfg guest.Config
	cmd := guest.Command{Stdout: os.Stdout, Stderr: os.Stderr}
	flag.StringVar(&cfg.Arch, "arch", cmp.Or(os.Getenv("GOARCH"), guest.DefaultArch),
		"`GOARCH` of the command: "+strings.Join(guest.Archs(), ", "))
	flag.StringVar(&cfg.Kernel, "kernel", "", "kernel `series`: "+strings.Join(guest.Kernels(), ", ")+" (default Debian 12's newest)")
	devices := flag.String("device", guest.DefaultDevice, "comma-separated `profiles`: "+strings.Join(guest.Profiles(), ", "))
	flag.IntVar(&cfg.CPUs, "cpus", guest.DefaultCPUs, "`number` of CPUs")
	flag.IntVar(&cfg.MemoryMiB, "memory", guest.DefaultMemoryMiB, "memory in `MiB`")
	flag.StringVar(&cfg.Share, "share", "", "host `directory` that the guest may write to")
	flag.BoolVar(&cfg.KVM, "kvm", false, "use KVM in place of emulation")
	flag.BoolVar(&cfg.ICount, "icount", false, "make each instruction take one nanosecond of the guest's time")
	timeout := flag.Duration("timeout", 10*time.Minute, "limit on the boot and the command together")
	console := flag.Bool("console", false, "copy the console to standard error")
	build := flag.Bool("build", false, "put the programs of cmd, examples and internal/rig/peers on the PATH, as is done for a Go test")
	network := flag.String("network", "", "join the guest to a second by this `network`: "+strings.Join(networkNames(), ", "))
	peer := flag.String("peer", "", "shell `command` for the second guest, which ends with the first")
	flag.Func("env", "set `KEY=value` for the command; may be repeated", func(kv string) error {
		if strings.Index(kv, "=") < 1 {
			return errors.New("want KEY=value")
		}
		cmd.Env = append(cmd.Env, kv)
		return nil
	})
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: guest [flags] command [argument...]")
		flag.PrintDefaults()
	}
	flag.Parse()
	cmd.Args = flag.Args()
	if len(cmd.Args) == 0 {
		flag.Usage()
		return 0, errors.New("no command")
	}
	if *peer != "" && *network == "" {
		return 0, errors.New("-peer needs -network")
	}
	cfg.Devices = strings.Split(*devices, ",")
	if *console {
		cfg.Console = os.Stderr
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGQUIT)
	defer stop()
	if *build || strings.HasSuffix(cmd.Args[0], ".test") {
		dir, err := os.MkdirTemp("", "goverbs-bin-")
		if err != nil {
			return 0, err
		}
		defer os.RemoveAll(dir)
		cfg.Programs = dir
		// A program that is missing fails only the tests that need it.
		if err := guest.BuildPrograms(ctx, cfg.Arch, dir); err != nil {
			log.Print(err)
		}
	}
	ctx, cancel := context.WithTimeoutCause(ctx, *timeout, fmt.Errorf("timed out after %v", *timeout))
	defer cancel()
	if *network != "" {
		return runOnNetwork(ctx, cfg, *network, cmd, *peer)
	}
	return guest.Run(ctx, cfg, cmd)
}
