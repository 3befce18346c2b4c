package cm_test

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
)

// setDefaultTOS does what an administrator's cma_roce_tos does.
func (h *host) setDefaultTOS(t *testing.T, tos uint8) {
	configfs := t.TempDir()
	check(t, syscall.Mount("configfs", configfs, "configfs", 0, ""))
	device := filepath.Join(configfs, "rdma_cm", h.Name)
	check(t, os.Mkdir(device, 0o755))
	set := func(tos uint8) { check(t, os.WriteFile(device+"/ports/1/default_roce_tos", fmt.Append(nil, tos), 0)) }
	set(tos)
	t.Cleanup(func() {
		set(0)
		check(t, os.Remove(device))
		check(t, syscall.Unmount(configfs, 0))
	})
}

func TestAdministratorsTOS(t *testing.T) {
	const administrators = 96
	h := setUpKernel(t)
	if !h.isRoCE(t) {
		need.RoCE.Skip(t)
	}
	h.setDefaultTOS(t, administrators)
	h.wantTOS(t, nil, administrators)
	h.wantTOS(t, new(uint8(0)), 0)
}
