//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

// fromSource lists the modules that Debian's kernels leave out.
var fromSource = []string{"efa", "siw"}

// buildScript builds them from the packages in the working directory, and leaves
// them in $0. $1 is the kernel's release, $2 its series and $3 the jobs to run.
const buildScript = `
for deb in *.deb; do dpkg-deb -x "$deb" root; done
mkdir source
tar -xf root/usr/src/linux-source-$2.tar.xz -C source --strip-components=4 \
	linux-source-$2/drivers/infiniband/hw/efa linux-source-$2/drivers/infiniband/sw/siw
echo 'obj-m := efa/ siw/' >source/Kbuild
headers=$PWD/root/usr/src/linux-headers-$1
sed -i "s|/usr/src/|$PWD/root/usr/src/|" "$headers/Makefile"
# Without this file there is no BTF to make, which would need pahole.
rm -f "$headers/vmlinux"
# The flags of a make that started us are not for this one.
MAKEFLAGS= make -s -j"$3" -C "$headers" M="$PWD/source" CONFIG_INFINIBAND_EFA=m CONFIG_RDMA_SIW=m KCFLAGS=-g0 modules
mv source/*/*.ko "$0"
`

// buildModules returns the directory of the cache that holds the modules of
// [fromSource] for a kernel. The first call builds them all, since most of the
// work is to get at the source.
func (p *platform) buildModules(ctx context.Context, k kernel, series string) (string, error) {
	what := "source of " + strings.Join(fromSource, " and ")
	if p.foreign() || otherSuites[series] != "" {
		return "", fmt.Errorf("the %s is built only for Linux 6.1 and 6.12 on amd64", what)
	}
	release, err := k.release()
	if err != nil {
		return "", err
	}
	return p.fetch(ctx, "drivers-"+series, release, what, func(a apt, dir string) error {
		packages, err := buildPackages(ctx, a, release, series)
		if err != nil {
			return fmt.Errorf("if Linux %s has left Debian's archive, remove %s: %w", release, k, err)
		}
		if _, err := a.run(ctx, "apt-get", append([]string{"download"}, packages...)...); err != nil {
			return err
		}
		_, err = output(ctx, a.dir, "sh", "-ec", buildScript, dir, release, series, fmt.Sprint(runtime.NumCPU()))
		if err != nil {
			return fmt.Errorf("build with the tools of scripts/require compiler: %w", err)
		}
		return nil
	})
}

var (
	versionField = regexp.MustCompile(`(?m)^Version: (\S+)`)
	dependsField = regexp.MustCompile(`(?m)^Depends: .*`)
	buildPackage = regexp.MustCompile(`linux-(headers|kbuild)-[^\s,]+`)
)

// buildPackages returns the packages that a module is built from, at the kernel's version.
func buildPackages(ctx context.Context, a apt, release, series string) ([]string, error) {
	headers := "linux-headers-" + release
	record, err := a.run(ctx, "apt-cache", "show", "--no-all-versions", headers)
	version := versionField.FindSubmatch(record)
	if version == nil {
		return nil, errors.Join(errors.New("no package "+headers), err)
	}
	packages := append(buildPackage.FindAllString(string(dependsField.Find(record)), -1), headers, "linux-source-"+series)
	for i := range packages {
		packages[i] += "=" + string(version[1])
	}
	return packages, nil
}

// moduleFiles returns the files of the named modules and of all they depend on,
// in an order in which they load. Those built from source come last.
func (p *platform) moduleFiles(ctx context.Context, k kernel, series string, names []string) ([]string, error) {
	var packaged, built []string
	for _, name := range names {
		if !slices.Contains(fromSource, name) {
			packaged = append(packaged, name)
			continue
		}
		dir, err := p.buildModules(ctx, k, series)
		if err != nil {
			return nil, err
		}
		file := filepath.Join(dir, name+".ko")
		if slices.Contains(built, file) {
			continue
		}
		depends, err := output(ctx, "", "/sbin/modinfo", "--field=depends", file)
		if err != nil {
			return nil, err
		}
		packaged, built = append(packaged, strings.Split(strings.TrimSpace(string(depends)), ",")...), append(built, file)
	}
	files, err := k.loadOrder(ctx, packaged)
	return append(files, built...), err
}
