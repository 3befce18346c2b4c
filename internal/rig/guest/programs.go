//go:build linux

package guest

import (
	"context"
	"errors"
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
		path, err := p.Build(ctx, cached)
		if err == nil {
			err = copyProgram(filepath.Join(dir, p.Name), path)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func copyProgram(dst, src string) error {
	data, err := os.ReadFile(src)
	if err != nil {
		return err
	}
	return os.WriteFile(dst, data, 0o755)
}
