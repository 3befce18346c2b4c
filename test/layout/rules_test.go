package layout

import (
	"maps"
	"slices"
	"strings"
)

// A part is one of the kinds of package.
type part string

const (
	public   part = "a public package"
	layer    part = "a package on the public API"
	private  part = "a private package of the product"
	door     part = "the public door to the simulator"
	tool     part = "the tool"
	example  part = "an example"
	sim      part = "the simulator"
	rig      part = "a rig"
	suite    part = "a suite"
	unlisted part = "in no part"
)

// parts classifies packages. A name that ends in /... covers a whole tree.
var parts = map[part][]string{
	public: {"cm", "mmio", "netlink", "provider/all", "provider/efa", "provider/mlx5", "provider/rxe", "provider/siw", "rdmanet", "uverbs"},
	private: {
		"internal/abi/...",
		"internal/addresses",
		"internal/cmid",
		"internal/driver",
		"internal/invalid",
		"internal/ioctl",
		"internal/kernel",
		"internal/lock",
		"internal/netif",
		"internal/race",
		"internal/sys",
		"internal/throttle",
		"internal/ucma",
	},
	layer:   {"dispatch", "pool"},
	door:    {"uverbs/uverbstest"},
	tool:    {"cmd/goverbs/..."},
	example: {"examples/..."},
	sim:     {"internal/sim/..."},
	rig:     {"internal/rig/...", "bench/...", "tools/..."},
	suite:   {"test/..."},
}

// mayImport has the parts that each part's code may import. Its tests may import
// any but a suite.
var mayImport = map[part][]part{
	public:  {private},
	private: {private},
	door:    {private, public, sim},
	layer:   {public},
	tool:    {public, layer, tool},
	example: {public, layer, door},
	sim:     {private, public, sim},
	rig:     {private, public, layer, door, sim, rig},
}

// amongPublic has the public packages that each may import besides.
var amongPublic = map[string][]string{
	"rdmanet":       {"cm", "uverbs", "netlink"},
	"cm":            {"uverbs", "netlink", "provider/all"},
	"uverbs":        {"netlink"},
	"provider/all":  {"provider/efa", "provider/mlx5", "provider/rxe", "provider/siw"},
	"provider/efa":  {"mmio"},
	"provider/mlx5": {"mmio"},
}

func partOf(name string) part {
	covers := func(pattern string) bool {
		tree, isTree := strings.CutSuffix(pattern, "...")
		return name == pattern || isTree && strings.HasPrefix(name+"/", tree)
	}
	for p, patterns := range parts {
		if slices.ContainsFunc(patterns, covers) {
			return p
		}
	}
	return unlisted
}

// A pkg is what one directory's Go files say, whatever their build constraints.
// Imports are of this repository's packages, by their directories.
type pkg struct {
	imports, testImports []string
	declares             bool // outside its tests
}

type repository map[string]pkg

// faults returns all that breaks the rules.
func (r repository) faults() []string {
	var faults []string
	for _, name := range slices.Sorted(maps.Keys(r)) {
		p, from := r[name], partOf(name)
		fault := func(text string) { faults = append(faults, name+" is "+string(from)+text) }
		if from == unlisted {
			fault(": add it to parts in test/layout/rules_test.go")
			continue
		}
		if from == suite && p.declares {
			fault(", so it declares nothing outside its tests: move what suites share to internal/rig")
		}
		for _, imported := range p.imports {
			to := partOf(imported)
			if to != unlisted && !slices.Contains(mayImport[from], to) && !slices.Contains(amongPublic[name], imported) {
				fault(", and may not import " + imported + ", which is " + string(to))
			}
		}
		for _, imported := range p.testImports {
			if partOf(imported) == suite {
				fault(", and its tests may not import the suite " + imported)
			}
		}
		if from == public || from == layer || from == tool {
			for _, linked := range r.linked(name) {
				if to := partOf(linked); to == sim || to == rig {
					fault(", and may not link " + linked)
				}
			}
		}
	}
	return faults
}

// linked returns a package and all that it imports, directly or not.
func (r repository) linked(name string) []string {
	found := []string{name}
	for i := 0; i < len(found); i++ {
		for _, imported := range r[found[i]].imports {
			if !slices.Contains(found, imported) {
				found = append(found, imported)
			}
		}
	}
	return found
}
