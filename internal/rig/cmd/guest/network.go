//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/goverbs/goverbs/internal/rig/guest"
)

func networkNames() []string {
	var names []string
	for _, n := range guest.Networks {
		names = append(names, n.Name)
	}
	return names
}

// runOnNetwork runs cmd in one guest, and meanwhile the shell's command peer in another.
func runOnNetwork(ctx context.Context, cfg guest.Config, network string, cmd guest.Command, peer string) (int, error) {
	i := slices.Index(networkNames(), network)
	if i < 0 {
		return 0, fmt.Errorf("unknown network %q: want one of %s", network, strings.Join(networkNames(), ", "))
	}
	hosts, err := guest.BootNetworks(ctx, cfg, cfg, guest.Networks[i])
	if err != nil {
		return 0, err
	}
	errOver := errors.New("the first guest's command is over")
	peerCtx, stopPeer := context.WithCancelCause(ctx)
	var second sync.WaitGroup
	second.Go(func() {
		// A failure of this guest is also Close's.
		_, _ = hosts.Run(peerCtx, network, 1, guest.Command{Args: []string{"sh", "-c", peer}, Env: cmd.Env, Stdout: cmd.Stderr, Stderr: cmd.Stderr})
	})
	status, err := hosts.Run(ctx, network, 0, cmd)
	stopPeer(errOver)
	second.Wait()
	if closeErr := hosts.Close(); err == nil && !errors.Is(closeErr, errOver) {
		err = closeErr
	}
	return status, err
}
