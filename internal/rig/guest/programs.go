//go:build linux

package guest

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/goverbs/goverbs/internal/rig/guest/cache"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

// BuildPrograms puts the module's helper programs in dir, for [Config.Programs]:
// those in Go, for a [Config.Arch], and those in C if its machine is the host's.
// One that fails to build does not keep the others from it.
func BuildPrograms(ctx context.Context, arch, dir string) error {
	machine, err := platformOf(arch)
	if err != nil {
		return err
	}
	all, err := programs.List(ctx)
	if err != nil {
		return err
	}
	// Building in the cache spares the linking of what has not changed. Guests
	// get copies, which a later build cannot replace under them.
	cached, unlock, err := cache.Lock(cacheName("programs", arch))
	if err != nil {
		return err
	}
	defer unlock()
	errs := []error{os.Chmod(dir, 0o755)} // tests may drop privileges
	for _, p := range all {
		if p.IsC() && machine.foreign() {
			continue
		}
		p.GOARCH = arch
		path, err := buildCached(ctx, p, cached)
		if err == nil {
			err = copyProgram(filepath.Join(dir, p.Name), path)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// buildCached does for a C program what go build does by itself: nothing, if it
// was last built from the same text.
func buildCached(ctx context.Context, p programs.Program, dir string) (string, error) {
	if !p.IsC() {
		return p.Build(ctx, dir)
	}
	headers, _ := fs.Glob(os.DirFS(filepath.Dir(p.Source)), "*.h")
	sum := sha256.New()
	for _, name := range append(headers, filepath.Base(p.Source)) {
		text, err := os.ReadFile(filepath.Join(filepath.Dir(p.Source), name))
		if err != nil {
			return "", err
		}
		sum.Write(text)
	}
	path := filepath.Join(dir, fmt.Sprintf("%s-%.8x", p.Name, sum.Sum(nil)))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	built, err := p.Build(ctx, dir)
	if err != nil {
		return "", err
	}
	return path, os.Rename(built, path)
}

func copyProgram(dst, src string) error {
	data, err := os.ReadFile(src)
	if err != nil {
		return err
	}
	return os.WriteFile(dst, data, 0o755)
}
