//go:build linux && cgo

package sidebyside

/*
#cgo CFLAGS: -O2 -Wall
#include "kernel.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing/fstest"
	"unsafe"
)

// WithSysfs shows libibverbs an adapter whose node has the number of /dev/zero.
// It works once in a process, since libibverbs remembers the path.
func (b *Benchmark) WithSysfs(use func() error) error {
	dir, err := os.MkdirTemp("", "goverbs-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	tree := fstest.MapFS{}
	for name, text := range map[string]string{
		"infiniband_verbs/abi_version":         "6",
		"infiniband_verbs/uverbs0/abi_version": "1",
		"infiniband_verbs/uverbs0/dev":         "1:5",
		"infiniband_verbs/uverbs0/ibdev":       "plain_0",
		"infiniband/plain_0/node_type":         "1: CA",
		"infiniband/plain_0/device/modalias":   fmt.Sprintf("pci:v%08Xd%08Xsv0sd0bc02sc00i00", b.PCIVendor, b.PCIDevice),
	} {
		tree[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	if err := errors.Join(os.CopyFS(filepath.Join(dir, "class"), tree), os.Setenv("SYSFS_PATH", dir)); err != nil {
		return err
	}
	return use()
}

// Mapped returns the memory that C last mapped from the node at an offset of a few pages.
func Mapped(offset uint64) []byte {
	mapped := &C.mapped
	m := mapped[offset/uint64(os.Getpagesize())]
	// Sound: it is not Go's memory, and stays until the library closes its queue.
	return unsafe.Slice((*byte)(m.iov_base), m.iov_len)
}
