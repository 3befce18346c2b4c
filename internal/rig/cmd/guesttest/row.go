//go:build linux

package main

import (
	"fmt"
	"strings"
)

// A row is one boot of a guest, and the tests to run in it.
type row struct {
	arch   string // amd64 by default; a row of another gets no helper programs
	kernel string
	device string   // profiles, joined by commas
	cpus   int      // one by default
	env    []string // KEY=value
	race   bool
	// suites may overlap. The last that has a package decides on its tests.
	suites []suite
}

// A suite chooses tests from the packages that match a pattern relative to the
// module. Tests are named by how their names begin, without "Test".
type suite struct {
	packages     string
	only, except []string
	none         bool
}

func all(packages string) suite                     { return suite{packages: packages} }
func none(packages string) suite                    { return suite{packages: packages, none: true} }
func only(packages string, tests ...string) suite   { return suite{packages: packages, only: tests} }
func except(packages string, tests ...string) suite { return suite{packages: packages, except: tests} }

// pattern returns tests in the form of go test's -run and -skip.
func pattern(tests []string) string {
	if len(tests) == 0 {
		return ""
	}
	return "^Test" + strings.Join(tests, "|^Test")
}

func (r row) name() string {
	parts := []string{r.kernel, r.device}
	if r.arch != "" {
		parts = append(parts, r.arch)
	}
	if r.cpus > 1 {
		parts = append(parts, fmt.Sprint(r.cpus, "cpus"))
	}
	if r.race {
		parts = append(parts, "race")
	}
	return strings.Join(append(parts, r.env...), "/")
}
