//go:build linux

package main

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
)

type mount struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

const ninepOptions = "trans=virtio,version=9p2000.L,msize=512000"

var kernelMounts = []mount{
	{source: "proc", target: "/proc", fstype: "proc"},
	{source: "sysfs", target: "/sys", fstype: "sysfs"},
	{source: "devtmpfs", target: "/dev", fstype: "devtmpfs"},
}

func mountAll(mounts []mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.fstype, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// enterHostRoot makes the root an overlay of the host's, so that every path is
// writable and no write reaches the host.
func enterHostRoot(setup control.Setup) error {
	err := mountAll([]mount{
		{source: control.RootTag, target: "/host", fstype: "9p", flags: unix.MS_RDONLY, options: ninepOptions + ",cache=loose"},
		{source: "tmpfs", target: "/changes", fstype: "tmpfs"},
	})
	if err != nil {
		return err
	}
	for _, dir := range []string{"/changes/upper", "/changes/work"} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	mounts := []mount{{
		source: "overlay", target: "/new", fstype: "overlay",
		options: "lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work",
	}}
	for _, m := range kernelMounts {
		mounts = append(mounts, mount{source: m.target, target: "/new" + m.target, flags: unix.MS_MOVE})
	}
	if err := mountAll(mounts); err != nil {
		return err
	}
	if err := switchRoot("/new"); err != nil {
		return fmt.Errorf("switch root: %w", err)
	}

	if setup.Userland != "" {
		for _, name := range control.UserlandDirs {
			dir := "/usr/" + name
			if err := mountAll([]mount{{source: setup.Userland + dir, target: dir, flags: unix.MS_BIND}}); err != nil {
				return err
			}
		}
	}
	mounts = []mount{
		{source: "devpts", target: "/dev/pts", fstype: "devpts"},
		{source: "tmpfs", target: "/dev/shm", fstype: "tmpfs"},
		{source: "tmpfs", target: control.Scratch, fstype: "tmpfs"},
		{source: setup.ModuleDir, target: "/lib/modules", flags: unix.MS_BIND},
	}
	if setup.Share != "" {
		mounts = append(mounts, mount{source: control.ShareTag, target: setup.Share, fstype: "9p", options: ninepOptions})
	}
	if err := mountAll(mounts); err != nil {
		return err
	}
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		if err := os.Symlink("/proc/self/fd"+target, "/dev/"+name); err != nil {
			return err
		}
	}
	return nil
}

func switchRoot(dir string) error {
	if err := os.Chdir(dir); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	return unix.Chroot(".")
}
