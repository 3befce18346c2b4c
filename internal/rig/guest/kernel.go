//go:build linux

package guest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/guest/cache"
)

// Backports stands for the newest kernel in Debian's backports, of whatever series.
const Backports = "backports"

// Kernels returns the kernel series that a guest can run, oldest first.
func Kernels() []string { return []string{"5.10", "6.1", "6.12", Backports} }

// otherSuites has the suite of each series that the host's own release lacks.
var otherSuites = map[string]string{"5.10": "bullseye", Backports: "trixie-backports"}

// A kernel is the directory that holds one kernel's image and modules.
type kernel string

func (k kernel) image() string   { return filepath.Join(string(k), "vmlinux") }
func (k kernel) modules() string { return filepath.Join(string(k), "lib", "modules") }

// release returns what uname -r would print.
func (k kernel) release() (string, error) {
	releases, err := os.ReadDir(k.modules())
	if err != nil {
		return "", err
	}
	if len(releases) != 1 {
		return "", fmt.Errorf("%s is damaged: remove it", k)
	}
	return releases[0].Name(), nil
}

// fetchKernel returns a kernel of the series from the cache, which it fills
// with Debian's newest if need be.
func (p *platform) fetchKernel(ctx context.Context, series string) (kernel, error) {
	dir, err := p.fetch(ctx, "linux-"+series, "kernel", "Linux "+series, func(a apt, dir string) (err error) {
		if suite := otherSuites[series]; suite != "" {
			a, err = a.suite(ctx, suite)
			if err != nil {
				return fmt.Errorf("read the suite %s: %w", suite, err)
			}
		}
		release, err := p.findRelease(ctx, a, series)
		if err != nil {
			return err
		}
		// From Linux 7.0, the image and its modules are in packages of their own.
		parts := "^linux-(base|binary|image|modules)-" + regexp.QuoteMeta(release) + "$"
		if _, err := a.run(ctx, "apt-get", "download", parts); err != nil {
			return err
		}
		return p.unpack(ctx, a.dir, release, kernel(dir))
	})
	return kernel(dir), err
}

func (p *platform) findRelease(ctx context.Context, a apt, series string) (string, error) {
	// Which of the metapackages leads to a series differs between releases.
	depends, err := a.run(ctx, "apt-cache", "depends", `^linux-image-([0-9]+\.[0-9]+-)?`+p.flavor+`$`)
	version := regexp.QuoteMeta(series)
	if series == Backports {
		version = `[0-9]+\.[0-9]+`
	}
	var release string
	for _, match := range regexp.MustCompile(`Depends: linux-image-(`+version+`[.+-]\S+)`).FindAllSubmatch(depends, -1) {
		// A flavor with a suffix, such as large pages, is wanted where it exists.
		release = max(release, string(match[1]))
	}
	if release == "" {
		return "", errors.Join(errors.New(
			"apt's sources have no such kernel (Debian 12 has 6.1 and, except for s390x, 6.12; Debian 13 has only 6.12)"), err)
	}
	return release, nil
}

// unpack fills a kernel directory from the packages in dir.
func (p *platform) unpack(ctx context.Context, dir, release string, k kernel) error {
	if _, err := output(ctx, dir, "sh", "-ec", `for deb in *.deb; do dpkg-deb -x "$deb" "$0"; done`, string(k)); err != nil {
		return err
	}
	// Debian 13 keeps modules under /usr.
	if _, err := os.Stat(k.modules()); err != nil {
		if err := os.Symlink("usr/lib", filepath.Join(string(k), "lib")); err != nil {
			return err
		}
	}
	// No guest has such hardware, and depmod would decompress every module.
	for _, unused := range []string{"sound", "drivers/gpu", "drivers/media", "drivers/net/wireless"} {
		if err := os.RemoveAll(filepath.Join(k.modules(), release, "kernel", unused)); err != nil {
			return err
		}
	}
	if _, err := output(ctx, dir, "/sbin/depmod", "-b", string(k), release); err != nil {
		return err
	}
	images, _ := fs.Glob(os.DirFS(string(k)), "boot/vmlinu[xz]-*")
	withModules, _ := fs.Glob(os.DirFS(string(k)), "lib/modules/*/vmlinu[xz]")
	images = append(withModules, images...)
	if len(images) == 0 {
		return errors.New("the packages hold no image")
	}
	image, err := os.ReadFile(filepath.Join(string(k), images[0]))
	if err == nil && p == amd64 {
		image, err = decompressKernel(ctx, image)
	}
	if err != nil {
		return err
	}
	return os.WriteFile(k.image(), image, 0o644)
}

// decompressKernel returns the ELF file inside a bzImage. QEMU can enter that
// directly, which spares each boot seconds of emulated decompression.
func decompressKernel(ctx context.Context, bzImage []byte) ([]byte, error) {
	// Documentation/arch/x86/boot.rst
	const (
		setupSectors, payloadOffset, payloadLength, headerEnd = 0x1f1, 0x248, 0x24c, 0x250

		sector      = 512
		sizeTrailer = 4
	)
	if len(bzImage) < headerEnd {
		return nil, errors.New("the image is not a bzImage")
	}
	start := (int(bzImage[setupSectors])+1)*sector + int(binary.LittleEndian.Uint32(bzImage[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(bzImage[payloadLength:])) - sizeTrailer
	if end < start || end > len(bzImage) {
		return nil, errors.New("the image's payload lies outside it")
	}
	program := "zstd"
	if bytes.HasPrefix(bzImage[start:], []byte("\xfd7zXZ")) {
		program = "xz"
	}
	cmd := exec.CommandContext(ctx, program, "-dc")
	cmd.Stdin = bytes.NewReader(bzImage[start:end])
	return capture(cmd)
}

// has reports whether the kernel has a module, or what it would hold built in.
func (k kernel) has(ctx context.Context, module string) bool {
	_, err := k.loadOrder(ctx, []string{module})
	return err == nil
}

// loadOrder returns the files of the named modules and of all they depend on.
func (k kernel) loadOrder(ctx context.Context, names []string) ([]string, error) {
	release, err := k.release()
	if err != nil {
		return nil, err
	}
	out, err := output(ctx, "", "/sbin/modprobe", append([]string{
		"--config=/dev/null", "--dirname=" + string(k), "--set-version=" + release, "--show-depends", "--all",
	}, names...)...)
	if err != nil {
		return nil, err
	}
	var files []string
	for _, match := range insmodLine.FindAllStringSubmatch(string(out), -1) {
		if !slices.Contains(files, match[1]) {
			files = append(files, match[1])
		}
	}
	return files, nil
}

var insmodLine = regexp.MustCompile(`(?m)^insmod (.*\.ko(?:\.xz)?)`)

// readModule returns a module uncompressed, and keeps it so for the next boot.
func readModule(ctx context.Context, file string) ([]byte, error) {
	plain, compressed := strings.CutSuffix(file, ".xz")
	if compressed {
		_, unlock, err := cache.Lock("modules")
		if err != nil {
			return nil, err
		}
		defer unlock()
		if _, err := os.Stat(plain); err != nil {
			data, err := output(ctx, "", "xz", "-dc", file)
			if err != nil {
				return nil, err
			}
			if err := os.WriteFile(plain+".partial", data, 0o644); err != nil {
				return nil, err
			}
			return data, os.Rename(plain+".partial", plain)
		}
	}
	return os.ReadFile(plain)
}

func output(ctx context.Context, dir, program string, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), "LC_ALL=C")
	return capture(cmd)
}

// capture returns a command's output, or an error with what it complained of.
func capture(cmd *exec.Cmd) ([]byte, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd.Args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
