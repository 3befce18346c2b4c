//go:build linux

// Count does each job itself, has a C program do it too, and prints what the ConnectX
// model counted meanwhile. It runs in a guest.
//
//	count C-PROGRAM REGEXP RDMA-CORE
//
// Unless the last is empty, C also runs on the libraries under that prefix.
package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	_ "github.com/goverbs/goverbs/provider/mlx5"
	"github.com/goverbs/goverbs/uverbs"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// cost is transactions per operation.
type cost struct{ mmio, reads, writes float64 }

func (c cost) total() float64 { return c.mmio + c.reads + c.writes }

// measure can include a job's setting up, since the model leaves out the kernel's traffic.
func measure(model *remote.Model, j job, do func(job)) cost {
	before := must(model.Traffic())
	do(j)
	after := must(model.Traffic())
	return cost{
		float64(after.MMIOWrites-before.MMIOWrites) / operations,
		float64(after.DMAReads-before.DMAReads) / operations,
		float64(after.DMAWrites-before.DMAWrites) / operations,
	}
}

// startC returns a function that has the C program do a job. The program ends with this one.
func startC(program string, env ...string) func(job) {
	cmd := exec.Command(program)
	cmd.Stderr, cmd.Env = os.Stderr, append(cmd.Environ(), env...)
	to, from := must(cmd.StdinPipe()), bufio.NewScanner(must(cmd.StdoutPipe()))
	check(cmd.Start())
	return func(j job) {
		must(io.WriteString(to, j.line()))
		if !from.Scan() {
			log.Fatalf("%v: the C program ended: %v", j, cmd.Wait())
		}
	}
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 4 {
		log.Fatal("usage: count C-PROGRAM REGEXP RDMA-CORE")
	}
	rows, device := must(regexp.Compile(os.Args[2])), os.Getenv(testenv.DeviceVar)
	model, dev := must(remote.Open(device)), must(uverbs.Open(device))
	peers := []func(job){startC(os.Args[1])}
	if prefix := os.Args[3]; prefix != "" {
		lib := filepath.Join(prefix, "lib")
		must(os.Stat(filepath.Join(lib, "libibverbs.so.1"))) // or the loader would quietly take the system's
		peers = append(peers, startC(os.Args[1], "LD_LIBRARY_PATH="+lib))
	}

	var kinds, worse []string
	fmt.Println("case\tgoverbs\tlibmlx5")
	for _, j := range jobs() {
		if !rows.MatchString(j.String()) {
			continue
		}
		var costs []cost
		for _, peer := range peers {
			costs = append(costs, measure(model, j, peer))
		}
		theirs := slices.MinFunc(costs, func(a, b cost) int { return cmp.Compare(a.total(), b.total()) })
		ours := measure(model, j, func(j job) { work(dev, j) })
		fmt.Printf("%v\t%.2f\t%.2f\n", j, ours.total(), theirs.total())
		kinds = append(kinds, fmt.Sprintf("%v\t%.2f\t%.2f\t%.2f\t%.2f\t%.2f\t%.2f",
			j, ours.mmio, theirs.mmio, ours.reads, theirs.reads, ours.writes, theirs.writes))
		if ours.total() > theirs.total() {
			worse = append(worse, j.String())
		}
	}
	if len(kinds) == 0 {
		log.Fatalf("no case matches %q", rows)
	}
	fmt.Println("\ncase\tgoverbs MMIO writes\tlibmlx5 MMIO writes\tgoverbs DMA reads\tlibmlx5 DMA reads\tgoverbs DMA writes\tlibmlx5 DMA writes")
	fmt.Println(strings.Join(kinds, "\n"))
	if len(worse) > 0 {
		log.Fatalf("goverbs takes more transactions than libmlx5 for:\n%s", strings.Join(worse, "\n"))
	}
}
