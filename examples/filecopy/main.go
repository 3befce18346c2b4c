// Filecopy copies files by a pipeline of RDMA WRITEs between two pools of
// registered buffers, and checks them with SHA-256. A file appears under its name
// whole or not at all, and never replaces another.
//
//	filecopy receive :7471 /srv/incoming
//	filecopy send 192.0.2.1:7471 report.pdf
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/cm"
)

var errUsage = errors.New("usage: filecopy receive ADDRESS DIRECTORY | send ADDRESS FILE")

func main() {
	log.SetFlags(0)
	if err := run(context.Background(), os.Args[1:], os.Stdout); err != nil {
		log.Fatal("filecopy: ", err)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	switch {
	case len(args) == 3 && args[0] == "send":
		file, err := os.Open(args[2])
		if err != nil {
			return err
		}
		defer file.Close()
		return send(ctx, args[1], filepath.Base(args[2]), file)

	case len(args) == 3 && args[0] == "receive":
		return receiveAll(ctx, args[1], args[2], out)
	}
	return errUsage
}

// receiveAll takes files from any number of senders, until it is interrupted.
func receiveAll(ctx context.Context, address, directory string, out io.Writer) error {
	dir, err := os.OpenRoot(directory)
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := cm.Listen(address, options)
	if err != nil {
		return err
	}
	defer listener.Close()

	// Transfers that are cut short get the time to remove their partial files.
	var transfers sync.WaitGroup
	defer transfers.Wait()
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()

	fmt.Fprintln(out, "listening at", listener.Addr())
	for {
		request, err := listener.Next(ctx)
		if ctx.Err() != nil && err != nil {
			return nil
		} else if err != nil {
			return err
		}
		transfers.Go(func() {
			if name, err := receive(ctx, request, dir); err != nil {
				fmt.Fprintf(out, "%v: failed: %v\n", request.RemoteAddr(), err)
			} else {
				fmt.Fprintf(out, "%v: received %s\n", request.RemoteAddr(), name)
			}
		})
	}
}
