//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/guest/cache"
	"github.com/goverbs/goverbs/internal/rig/guest/control"
)

// An apt runs apt's programs for one architecture, with package lists of its own
// in dir. Those are current, need no privilege and leave the host's alone.
type apt struct {
	dir, arch string
	// sources, if set, is a file that takes the place of the host's sources.
	sources string
	// updateErr may explain a missing package. It is no failure by itself: one
	// broken source fails the update, yet the package may be in another.
	updateErr error
}

func (a apt) run(ctx context.Context, program string, args ...string) ([]byte, error) {
	if a.sources != "" {
		args = append(args, "-oDir::Etc::SourceList="+a.sources, "-oDir::Etc::SourceParts="+os.DevNull)
	}
	return output(ctx, a.dir, program, append(args,
		"-oAPT::Architecture="+a.arch, "-oAPT::Architectures="+a.arch,
		"-oDir::State::Lists="+filepath.Join(a.dir, "lists"), "-oDir::State::status="+os.DevNull, "-oDir::Cache="+a.dir,
		"-oDebug::NoLocking=true", "-oAcquire::Languages=none", "-oAcquire::Retries=3")...)
}

// suite returns an apt that sees only one suite of Debian, such as bullseye, in the
// archive that the host uses for its own.
func (a apt) suite(ctx context.Context, name string) (apt, error) {
	out, err := a.run(ctx, "apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian")
	archive, _, _ := strings.Cut(string(out), "\n")
	if archive == "" {
		return a, errors.Join(errors.New("none of apt's sources is Debian's main archive"), err)
	}
	a.sources = filepath.Join(a.dir, "suite.list")
	line := fmt.Sprintf("deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages] %s %s main\n", archive, name)
	if err := os.WriteFile(a.sources, []byte(line), 0o600); err != nil {
		return a, err
	}
	_, err = a.run(ctx, "apt-get", "update", "--error-on=any")
	return a, err
}

// fetch returns the directory entry of a part of the cache. If it is missing,
// fill makes it, from what it downloads.
func (p *platform) fetch(ctx context.Context, part, entry, what string, fill func(a apt, dir string) error) (string, error) {
	base, unlock, err := cache.Lock(cacheName(part, p.goarch))
	if err != nil {
		return "", err
	}
	defer unlock()
	dir := filepath.Join(base, entry)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return dir, err
	}

	fmt.Fprintf(os.Stderr, "guest: downloading Debian's %s for %s into %s\n", what, p.goarch, base)
	a := apt{dir: filepath.Join(base, "partial"), arch: p.debian}
	if err := os.RemoveAll(a.dir); err != nil {
		return "", err
	}
	defer os.RemoveAll(a.dir)
	for _, sub := range []string{"lists/partial", "archives/partial", entry} {
		if err := os.MkdirAll(filepath.Join(a.dir, sub), 0o755); err != nil {
			return "", err
		}
	}
	_, a.updateErr = a.run(ctx, "apt-get", "update")
	fresh := filepath.Join(a.dir, entry)
	if err := fill(a, fresh); err != nil {
		return "", fmt.Errorf("cannot get %s for %s: %w", what, p.goarch, errors.Join(err, a.updateErr))
	}
	return dir, os.Rename(fresh, dir)
}

// userland is the packages that take the place of the host's programs in a
// foreign guest.
var userland = []string{
	"coreutils", "dash", "ibverbs-providers", "ibverbs-utils", "iproute2", "kmod", "rdmacm-utils", "strace", "util-linux",
}

// fetchUserland returns a directory with the files of those packages and of all
// that they depend on.
func (p *platform) fetchUserland(ctx context.Context) (string, error) {
	entry := fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(strings.Join(userland, " "))))
	return p.fetch(ctx, "userland", entry, "programs", func(a apt, dir string) error {
		args := append([]string{"install", "--download-only", "--no-install-recommends", "--yes"}, userland...)
		if _, err := a.run(ctx, "apt-get", args...); err != nil {
			return err
		}
		// Debian 12's packages leave it to the system to merge /bin into /usr/bin.
		for _, name := range control.UserlandDirs {
			merged := filepath.Join("usr", name)
			if err := errors.Join(os.MkdirAll(filepath.Join(dir, merged), 0o755), os.Symlink(merged, filepath.Join(dir, name))); err != nil {
				return err
			}
		}
		const unpackAll = `for deb in archives/*.deb; do
			dpkg-deb --fsys-tarfile "$deb" >files.tar
			tar -xf files.tar -C "$0" --keep-directory-symlink --no-same-owner --no-same-permissions --exclude=./usr/share
		done`
		_, err := output(ctx, a.dir, "sh", "-ec", unpackAll, dir)
		return err
	})
}
