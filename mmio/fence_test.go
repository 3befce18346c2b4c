//go:build linux

package mmio_test

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

// The two kinds of store differ in width: a record has 32 bits.
const record, register = "store to record", "store to register"

// An architecture has the barriers of rdma-core's util/udma_barrier.h, and
// patterns for its instructions, all as GNU objdump spells them.
type architecture struct {
	toDevice, flush, fromDevice string
	// publish orders earlier reads as well as writes, and is empty if that is free.
	publish string
	// blockStores is how many instructions store a block.
	blockStores int

	fence, record, register, branch, jump, exit string
}

var architectures = map[string]architecture{
	"amd64": {
		flush: "sfence", fromDevice: "lfence", blockStores: 4,
		fence: `.fence`, record: `mov %e\w+,\w*\(.*`, register: `(mov %r\w+|movdqu %xmm\d+),\w*\(.*`,
		branch: `j\w+ .*`, jump: `jmp .*`, exit: `ret`,
	},
	"arm64": {
		toDevice: "dmb oshst", flush: "dsb st", fromDevice: "dmb oshld", publish: "dmb osh", blockStores: 1,
		fence: `d[ms]b .*`, record: `str w.*`, register: `st[rp] x.*|st1 \{v0\.2d-v3\.2d\}.*`,
		branch: `(b\.\w+|[ct]bn?z) .*`, jump: `b .*`, exit: `ret`,
	},
	"ppc64le": {
		toDevice: "hwsync", flush: "hwsync", fromDevice: "lwsync", publish: "hwsync", blockStores: 8,
		fence: `\w*sync|eieio`, record: `stw .*`, register: `std .*`,
		branch: `b\w+ .*`, jump: `b .*`, exit: `blr`,
	},
	"riscv64": {
		toDevice: "fence ow,ow", flush: "fence ow,ow", fromDevice: "fence ir,ir", publish: "fence orw,ow", blockStores: 8,
		fence: `fence.*`, record: `sw .*`, register: `sd .*`,
		branch: `b\w+ .*`, jump: `j .*`, exit: `ret`,
	},
}

// An emulator runs code without its fences just as well, so this test reads what
// a program was compiled to, on every path through each function.
func TestFences(t *testing.T) {
	if os.Getenv(testenv.BootVar) == "" {
		need.Boot.Skip(t, "it cross-compiles, and runs binutils-multiarch", "set "+testenv.BootVar+"=1, or run make test")
	}
	for _, goarch := range slices.Sorted(maps.Keys(architectures)) {
		t.Run(goarch, func(t *testing.T) {
			a, program := architectures[goarch], filepath.Join(t.TempDir(), "hello")
			output(t, "env", "CGO_ENABLED=0", "GOARCH="+goarch, "go", "build", "-ldflags=-w", "-o", program, programs.Module+"/examples/hello")

			doorbell := []string{a.toDevice, record, a.flush, register, a.flush}
			functions := map[string][]string{"ring": doorbell, "burst": doorbell, "burstOne": doorbell, "LoadFence": {a.fromDevice}}
			if a.publish != "" {
				functions["Publish"] = []string{a.publish, record}
				// Acquire is inlined, so it shows where it is used.
				poll := disassemble(t, program, "provider/mlx5.(*cq).Poll")
				if !slices.ContainsFunc(poll, func(i instruction) bool { return strings.Contains(i.text, "mmio.LoadFence") }) {
					t.Error("polling a CQ makes no call to LoadFence")
				}
			}
			for name, steps := range functions {
				want := slices.DeleteFunc(slices.Clone(steps), func(step string) bool { return step == "" })
				paths := a.paths(t, disassemble(t, program, "mmio."+name+".abi0"), nil, 0)
				if len(paths) == 0 {
					t.Errorf("%s never returns", name)
				}
				for _, got := range paths {
					if !slices.Equal(got, want) {
						t.Errorf("%s:\n got %q\nwant %q", name, got, want)
					}
				}
			}
			for _, name := range []string{"burst", "burstOne"} {
				if got := a.storeRuns(disassemble(t, program, "mmio."+name+".abi0")); !slices.Equal(slices.Compact(slices.Clone(got)), []int{a.blockStores}) {
					t.Errorf("%s stores to the register in runs of %v instructions, want only whole blocks of %d", name, got, a.blockStores)
				}
			}
		})
	}
}

type instruction struct{ address, text string }

func (i instruction) is(pattern string) bool {
	return regexp.MustCompile(`^(` + pattern + `)$`).MatchString(i.text)
}

// storeRuns returns the length of each unbroken run of stores to the register.
func (a architecture) storeRuns(code []instruction) (runs []int) {
	for at, i := range code {
		if !i.is(a.register) {
			continue
		}
		if at == 0 || !code[at-1].is(a.register) {
			runs = append(runs, 0)
		}
		runs[len(runs)-1]++
	}
	return runs
}

var (
	instructionLine = regexp.MustCompile(`(?m)^ *([0-9a-f]+):\t(.*)$`)
	branchTarget    = regexp.MustCompile(`([0-9a-f]+) <`)
)

func disassemble(t *testing.T, program, function string) (code []instruction) {
	t.Helper()
	text := output(t, "objdump", "--no-show-raw-insn", "--disassemble="+programs.Module+"/"+function, program)
	for _, line := range instructionLine.FindAllStringSubmatch(text, -1) {
		code = append(code, instruction{line[1], strings.Join(strings.Fields(line[2]), " ")})
	}
	if len(code) == 0 {
		t.Fatalf("no code for %s:\n%s", function, text)
	}
	return code
}

// paths returns the fences and stores on each way from code[at] to a return. It
// goes round a loop up to twice, and counts a run of stores to the register as one.
func (a architecture) paths(t *testing.T, code []instruction, visited []int, at int) [][]string {
	if at < 0 || at >= len(code) {
		t.Fatalf("control leaves the function after %v", code[visited[len(visited)-1]])
	}
	if first := slices.Index(visited, at); first >= 0 && slices.Contains(visited[first+1:], at) {
		return nil
	}
	text, is := code[at].text, code[at].is
	follow := func(next int) [][]string { return a.paths(t, code, append(slices.Clip(visited), at), next) }
	target := func() int {
		match := branchTarget.FindStringSubmatch(text)
		return slices.IndexFunc(code, func(i instruction) bool { return match != nil && i.address == match[1] })
	}
	var step string
	switch {
	case is(a.exit):
		return [][]string{nil}
	case is(a.jump):
		return follow(target())
	case is(a.branch):
		return append(follow(target()), follow(at+1)...)
	case is(a.fence):
		step = text
	case is(a.record):
		step = record
	case is(a.register):
		step = register
	default:
		return follow(at + 1)
	}
	paths := follow(at + 1)
	for i, rest := range paths {
		if step != register || len(rest) == 0 || rest[0] != register {
			paths[i] = append([]string{step}, rest...)
		}
	}
	return paths
}

func output(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}
