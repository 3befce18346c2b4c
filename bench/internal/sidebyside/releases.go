//go:build linux && cgo

package sidebyside

import (
	"encoding/json"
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
	// Library is the path of the provider that was loaded, and Release is rdma-core's number.
	Library, Release string
	Results          []Result
}

// measureHere compares with the provider in this process.
func (b *Benchmark) measureHere(o Options) (report, error) {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return report{}, err
	}
	// The file's name ends with the library's own two numbers, then rdma-core's.
	found := regexp.MustCompile(`(?m)/.*/lib` + b.Provider + `\.so\.\d+\.\d+\.(\d+\.\d+)$`).FindStringSubmatch(string(maps))
	if found == nil {
		return report{}, fmt.Errorf("no file named lib%s.so and a version is loaded", b.Provider)
	}
	results, err := b.Measure(o)
	return report{found[0], found[1], results}, err
}

// measureElsewhere compares with the provider under o.RDMACore. That takes another
// process, since two libraries of one name cannot be loaded together.
func (b *Benchmark) measureElsewhere(o Options) (r report, err error) {
	dir, name := filepath.Join(o.RDMACore, "lib"), "lib"+b.Provider+".so.1"
	library, err := filepath.EvalSymlinks(filepath.Join(dir, name))
	if err != nil {
		return r, fmt.Errorf("-rdma-core must be a prefix that has lib/%s: %w", name, err)
	}
	self, err := os.Executable()
	if err != nil {
		return r, err
	}
	cmd := exec.Command(self, "-json", "-rows", o.Rows.String(), "-time", o.Duration.String())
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
func againstFastest(reports []report) []Result {
	var results []Result
	for _, report := range reports {
		// A row that earlier releases lack goes after the one before it.
		next := 0
		for _, r := range report.Results {
			switch i := find(results, r.Name); {
			case i < 0:
				results = slices.Insert(results, next, r)
			case r.ratio() > results[i].ratio():
				results[i] = r
			}
			next = find(results, r.Name) + 1
		}
	}
	return results
}

func find(results []Result, name string) int {
	return slices.IndexFunc(results, func(r Result) bool { return r.Name == name })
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

func printReleases(w io.Writer, results []Result, reports []report) {
	header := "\ncase"
	for _, r := range reports {
		header += "\tratio to rdma-core " + r.Release
	}
	printTable(w, header+"\n", results, func(row Result) string {
		cells := slices.Repeat([]string{"-"}, len(reports))
		for column, r := range reports {
			if i := find(r.Results, row.Name); i >= 0 {
				cells[column] = fmt.Sprintf("%.2f", r.Results[i].ratio())
			}
		}
		return strings.Join(cells, "\t")
	})
}
