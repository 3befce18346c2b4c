//go:build linux

// Bus counts PCIe transactions per operation, with goverbs and with libmlx5, on the
// ConnectX model in a guest. docs/connectx-model.md says what the model counts.
//
// It builds count and testdata/work.c, and runs the first in the guest. The output
// is two tab-separated tables: the totals, and then each kind of transaction. The
// counts are the same in every run, so it fails if goverbs takes more in any case.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

type options struct {
	kernel, rows, rdmaCore string
}

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.kernel, "kernel", guest.DefaultKernel, "kernel `series`: "+strings.Join(guest.Kernels(), ", "))
	flag.StringVar(&o.rows, "rows", "", "run only the cases that match this `regexp`, such as 'READ.*alone'")
	flag.StringVar(&o.rdmaCore, "rdma-core", "", "absolute `prefix` of an rdma-core to run beside the system's; the lower count of the two is shown")
	flag.Parse()
	if err := run(o); err != nil {
		log.Fatal(err)
	}
}

func run(o options) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "goverbs-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	inGo, inC, err := build(ctx, dir)
	if err != nil {
		return err
	}
	g, err := guest.Boot(ctx, guest.Config{Kernel: o.kernel, Devices: []string{"mlx5"}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	status, err := g.Run(ctx, guest.Command{Args: []string{inGo, inC, o.rows, o.rdmaCore}, Dir: dir, Stdout: os.Stdout, Stderr: os.Stderr})
	if err == nil && status != 0 {
		err = fmt.Errorf("count: exit status %d", status)
	}
	return err
}

// build puts both programs in dir, and returns their paths.
func build(ctx context.Context, dir string) (inGo, inC string, err error) {
	root, err := programs.Root(ctx)
	if err != nil {
		return "", "", err
	}
	source := filepath.Join(root, "bench", "bus")
	inC = filepath.Join(dir, "work")
	gcc := exec.CommandContext(ctx, "gcc", "-O2", "-Wall", "-o", inC, filepath.Join(source, "testdata", "work.c"), "-libverbs")
	gcc.Stderr = os.Stderr
	if err := gcc.Run(); err != nil {
		return "", "", fmt.Errorf("build work.c: %w", err)
	}
	inGo, err = programs.Program{Name: "count", Source: filepath.Join(source, "count")}.Build(ctx, dir)
	return inGo, inC, err
}
