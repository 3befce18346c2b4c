package remote

import "golang.org/x/sys/unix"

func mountDebugfs() error { return unix.Mount("debugfs", debugfs, "debugfs", 0, "") }
