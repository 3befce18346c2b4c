//go:build linux

package guest

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/guest/cache"
	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
)

// bootModules reach the host and its files.
var bootModules = []string{"virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"}

// buildInitramfs returns a file in memory that holds init, the modules and the setup.
func buildInitramfs(ctx context.Context, p *platform, k kernel, series string, modules []control.Module, setup control.Setup) (*os.File, error) {
	var fs archive
	program, err := buildInit(ctx, p.goarch)
	if err != nil {
		return nil, err
	}
	fs.add("init", program)

	names, options := slices.Clone(bootModules), map[string]string{}
	for _, m := range modules {
		if m.Optional && !k.has(ctx, m.Name) {
			continue
		}
		names = append(names, m.Name)
		options[m.Name] = m.Options
	}
	files, err := p.moduleFiles(ctx, k, series, names)
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		data, err := readModule(ctx, file)
		if err != nil {
			return nil, err
		}
		name, _, _ := strings.Cut(filepath.Base(file), ".")
		// Without its last words a module is unsigned. Checking signatures is half of a boot's instructions.
		fs.add(name, bytes.TrimSuffix(data, []byte("~Module signature appended~\n")))
		setup.Modules = append(setup.Modules, control.Module{Name: name, Options: options[name]})
	}

	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(setup); err != nil {
		return nil, err
	}
	fs.add(control.SetupFile, encoded.Bytes())
	fs.add("TRAILER!!!", nil)

	fd, err := unix.MemfdCreate("initramfs", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "initramfs")
	if _, err := f.Write(fs.Bytes()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// buildInit builds into the cache, where go build finds it up to date next time.
func buildInit(ctx context.Context, goarch string) ([]byte, error) {
	root, err := programs.Root(ctx)
	if err != nil {
		return nil, err
	}
	dir, unlock, err := cache.Lock(cacheName("init", goarch))
	if err != nil {
		return nil, err
	}
	defer unlock()
	program := programs.Program{Name: "init", Source: filepath.Join(root, "internal", "rig", "guest", "init"), GOARCH: goarch}
	path, err := program.Build(ctx, dir)
	if err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}

// An archive is a flat cpio file, as described in the kernel's
// Documentation/driver-api/early-userspace/buffer-format.rst.
type archive struct{ bytes.Buffer }

func (a *archive) add(name string, data []byte) {
	const magic, mode, links, unused = "070701", unix.S_IFREG | 0o755, 1, 0
	a.WriteString(magic)
	for _, field := range []int{
		unused, mode, unused, unused, links, unused, len(data), unused, unused, unused, unused, len(name) + 1, unused,
	} {
		fmt.Fprintf(a, "%08x", field)
	}
	a.writeAligned([]byte(name + "\x00"))
	a.writeAligned(data)
}

func (a *archive) writeAligned(b []byte) {
	a.Write(b)
	for a.Len()%4 != 0 {
		a.WriteByte(0)
	}
}
