//go:build linux && cgo

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// report is the results against one release of rdma-core.
type report struct {
	// Library is the path of the libmlx5 that was loaded, and Release is rdma-core's number.
	Library, Release string
	Results          []result
}

// The file's name ends with the library's own two numbers, then rdma-core's.
var libraryPath = regexp.MustCompile(`(?m)/.*/libmlx5\.so\.\d+\.\d+\.(\d+\.\d+)$`)

// measureHere compares with the libmlx5 in this process.
func measureHere(o options) (report, error) {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return report{}, err
	}
	found := libraryPath.FindStringSubmatch(string(maps))
	if found == nil {
		return report{}, errors.New("no file named libmlx5.so and a version is loaded")
	}
	results, err := measure(o)
	return report{found[0], found[1], results}, err
}

// measureElsewhere compares with the libmlx5 under o.rdmaCore. That takes another
// process, since two libraries of one name cannot be loaded together.
func measureElsewhere(o options) (r report, err error) {
	dir := filepath.Join(o.rdmaCore, "lib")
	library, err := filepath.EvalSymlinks(filepath.Join(dir, "libmlx5.so.1"))
	if err != nil {
		return r, fmt.Errorf("-rdma-core must be a prefix that has lib/libmlx5.so.1: %w", err)
	}
	self, err := os.Executable()
	if err != nil {
		return r, err
	}
	cmd := exec.Command(self, "-json", "-rows", o.rows.String(), "-time", o.duration.String())
	cmd.Env, cmd.Stderr = append(os.Environ(), "LD_LIBRARY_PATH="+dir), os.Stderr
	output, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(output, &r)
	}
	if err != nil {
		return r, fmt.Errorf("the run against %s: %w", library, err)
	}
	// The loader passes over a library that it cannot use, such as another architecture's.
	if !sameFile(r.Library, library) {
		return r, fmt.Errorf("%s was loaded in place of %s", r.Library, library)
	}
	return r, nil
}

func sameFile(a, b string) bool {
	first, err1 := os.Stat(a)
	second, err2 := os.Stat(b)
	return err1 == nil && err2 == nil && os.SameFile(first, second)
}

// againstFastest takes each row from the report where its ratio is highest. Go is
// the same in all and took turns with each, so ratios compare where times would not.
func againstFastest(reports []report) []result {
	results := slices.Clone(reports[0].Results)
	for _, other := range reports[1:] {
		for i, r := range other.Results {
			if r.ratio() > results[i].ratio() {
				results[i] = r
			}
		}
	}
	return results
}

// describe names what was compared, and on what.
func describe(reports []report) string {
	var releases []string
	for _, r := range reports {
		releases = append(releases, r.Release)
	}
	against := "rdma-core " + strings.Join(releases, " and ")
	if len(reports) > 1 {
		against = "the faster of " + against + " in each row"
	}
	cpu := "a CPU that gives no name"
	info, _ := os.ReadFile("/proc/cpuinfo")
	if found := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); found != nil {
		cpu = string(found[1])
	}
	return fmt.Sprintf("Against %s, on %s.", against, cpu)
}

func printReleases(w io.Writer, reports []report) {
	header := "\ncase"
	for _, r := range reports {
		header += "\tratio to rdma-core " + r.Release
	}
	header += "\n"
	for i, first := range reports[0].Results {
		fmt.Fprint(w, header, first.Name)
		header = ""
		for _, r := range reports {
			fmt.Fprintf(w, "\t%.2f", r.Results[i].ratio())
		}
		fmt.Fprintln(w)
	}
}
