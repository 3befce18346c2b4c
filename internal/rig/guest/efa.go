//go:build linux

package guest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv/programs"
	"github.com/goverbs/goverbs/internal/sim/efa"
)

var efaDevice = Device{Name: efa.Profile, Link: control.NoInterface, Driver: &Driver{
	Prefix:  "efa_",
	Modules: []control.Module{{Name: "efa"}},
	Attach:  efa.Attach,
	// Debian 12's libefa has no RDMA write.
	WantsNewRDMACore: true,
}}

// newRDMACore returns the prefix of an rdma-core that is newer than Debian's, which it
// installs if need be. If it cannot, the script says why, and the prefix is empty.
var newRDMACore = sync.OnceValues(func() (string, error) {
	root, err := programs.Root(context.Background())
	if err != nil {
		return "", err
	}
	cmd := exec.Command("sh", filepath.Join(root, "scripts", "rdma-core"))
	cmd.Stderr = os.Stderr
	prefix, err := cmd.Output()
	return strings.TrimSpace(string(prefix)), err
})

// HasNewRDMACore reports whether a guest that wants a newer rdma-core is given one.
func HasNewRDMACore() bool {
	prefix, _ := newRDMACore() // an error fails the guest's boot
	return prefix != ""
}
