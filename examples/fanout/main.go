// Fanout has one DC initiator write a different block to each of 1,000 DC targets, and verifies
// every byte. RC would take a QP at each end for each target.
//
//	go run ./examples/fanout    # on simulated adapters
//	fanout -d mlx5_0            # on one that has DC
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"log"
	"time"

	_ "github.com/goverbs/goverbs/provider/all"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

const blockSize, depth = 1024, 64

func main() {
	name := flag.String("d", "", "the RDMA `device` for both ends (default: two simulated ones)")
	count := flag.Int("n", 1000, "the `number` of targets")
	flag.Parse()
	if flag.NArg() != 0 || *count < 1 {
		log.Fatal("usage: fanout [-d DEVICE] [-n TARGETS], with at least one target")
	}
	here, there := *name, *name
	if *name == "" {
		fabric := uverbstest.NewFabric(uverbstest.Config{})
		defer fabric.Close()
		here, there = fabric.NewAdapter().Name(), fabric.NewAdapter().Name()
		fmt.Println("Using simulated adapters.")
	}
	ours, theirs := must(uverbs.Open(here)), must(uverbs.Open(there))
	defer ours.Close()
	defer theirs.Close()

	targets, inboxes := listen(theirs, *count)
	sent := scatter(ours, targets)
	for i, inbox := range inboxes {
		if !bytes.Equal(inbox, sent[i*blockSize:][:blockSize]) {
			log.Panicf("target %d has the wrong bytes", i)
		}
	}
	fmt.Printf("One QP wrote to %d targets: %d bytes verified.\n", len(targets), len(sent))
}

// target is what a process would publish, so that others can write to it.
type target struct {
	endpoint uverbs.Endpoint
	inbox    uverbs.Remote
}

// listen stands for many processes. Writes take no receive, so the queues stay empty.
func listen(dev *uverbs.Device, count int) (targets []target, inboxes [][]byte) {
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{}))
	srq, mr := must(pd.NewSRQ(uverbs.SRQConfig{})), must(pd.Alloc(count*blockSize, uverbs.RemoteWrite))
	for i := range count {
		qp := must(pd.NewQP(uverbs.QPConfig{Type: uverbs.DCTarget, SRQ: srq, RecvCQ: cq, DCKey: uverbs.DCKey(1 + i)}))
		must(0, qp.Activate())
		inbox := mr.Slice(i*blockSize, (i+1)*blockSize)
		targets, inboxes = append(targets, target{must(qp.Endpoint()), inbox.Remote()}), append(inboxes, inbox.Bytes())
	}
	return targets, inboxes
}

// scatter writes a random block to each target, and returns them all.
func scatter(dev *uverbs.Device, targets []target) []byte {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{Depth: depth}))
	qp := must(pd.NewQP(uverbs.QPConfig{Type: uverbs.DCInitiator, SendCQ: cq, SendDepth: depth}))
	must(0, qp.Activate())
	mr := must(pd.Alloc(len(targets)*blockSize, 0))
	rand.Read(mr.Bytes())

	hosts := map[uverbs.Path]*uverbs.AH{}
	for i, t := range targets {
		path := t.endpoint.Path()
		if hosts[path] == nil {
			hosts[path] = must(pd.NewAH(path))
		}
		if i >= depth {
			must(cq.Next(ctx)) // makes room
		}
		must(qp.PostSend(uverbs.SendWR{
			ID: uint64(i), Op: uverbs.OpWrite, Local: mr.Slice(i*blockSize, (i+1)*blockSize), Remote: t.inbox,
			To: uverbs.Destination{AH: hosts[path], QP: t.endpoint.QP, DCKey: t.endpoint.DCKey},
		}))
	}
	for range min(depth, len(targets)) {
		must(cq.Next(ctx))
	}
	return mr.Bytes()
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
