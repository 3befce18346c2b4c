//go:build linux

// Package guest runs commands on a Debian kernel with RDMA devices, under QEMU.
//
// A guest sees the host's files at their own paths. What it writes stays in its
// memory, except under [Config.Share], and it has no route out. A guest of
// another architecture has a few of Debian's programs in place of the host's. The
// host must be Debian on amd64, and the working directory inside this module.
package guest

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// Defaults of a [Config].
const (
	DefaultArch      = "amd64"
	DefaultKernel    = "6.12"
	DefaultDevice    = "rxe"
	DefaultCPUs      = 1
	DefaultMemoryMiB = 1024
)

// A Config describes a guest. The zero value is a guest with the defaults.
type Config struct {
	// Arch is the GOARCH of the programs to run, one of [Archs]. A 32-bit one
	// gets the 64-bit kernel of its family.
	Arch      string
	Kernel    string   // one of [Kernels]; by default Debian 12's newest for Arch
	Devices   []string // from [Profiles]; a name may repeat
	CPUs      int
	MemoryMiB int

	// Share is a host directory that the guest may write to, at the same path.
	Share string
	// Programs is a directory of programs built on the host, for
	// [testenv.Built] and the PATH.
	Programs string
	// Console, if set, receives the console as it is printed.
	Console io.Writer

	// KVM uses the host's hypervisor in place of emulation.
	KVM bool
	// ICount makes each instruction take one nanosecond of the guest's time.
	ICount bool
}

func (cfg Config) withDefaults() (Config, error) {
	cfg.Arch = cmp.Or(cfg.Arch, DefaultArch)
	p, err := platformOf(cfg.Arch)
	if err != nil {
		return cfg, err
	}
	cfg.Kernel = cmp.Or(cfg.Kernel, p.kernel)
	cfg.CPUs = cmp.Or(cfg.CPUs, DefaultCPUs)
	cfg.MemoryMiB = cmp.Or(cfg.MemoryMiB, DefaultMemoryMiB)
	if len(cfg.Devices) == 0 {
		cfg.Devices = []string{DefaultDevice}
	}
	const minMemoryMiB = 256
	switch {
	case runtime.GOARCH != "amd64":
		return cfg, fmt.Errorf("a guest runs the host's programs, which must be amd64: %w", errors.ErrUnsupported)
	case !slices.Contains(Kernels(), cfg.Kernel):
		return cfg, fmt.Errorf("unknown kernel %q: want one of %s", cfg.Kernel, strings.Join(Kernels(), ", "))
	case cfg.CPUs < 0:
		return cfg, fmt.Errorf("%d CPUs: a guest needs at least one", cfg.CPUs)
	case cfg.MemoryMiB < minMemoryMiB:
		return cfg, fmt.Errorf("%d MiB of memory: a guest needs at least %d", cfg.MemoryMiB, minMemoryMiB)
	case cfg.ICount && (cfg.KVM || cfg.CPUs > 1):
		return cfg, errors.New("counting instructions needs emulation and one CPU")
	case p.foreign() && (cfg.KVM || cfg.ICount):
		return cfg, fmt.Errorf("KVM and counting instructions need an amd64 machine, not %s", p.goarch)
	case cfg.Share == "":
		return cfg, nil
	}
	cfg.Share, err = filepath.Abs(cfg.Share)
	return cfg, err
}

// A Command is a program to run in a guest, as root and with no input.
type Command struct {
	Args           []string
	Env            []string  // KEY=value, added to the guest's own few variables
	Dir            string    // by default, the host's working directory
	Stdout, Stderr io.Writer // nil discards
}

// A Guest is a running machine. It runs one command at a time, and its methods
// must not be called concurrently.
type Guest struct {
	machine  *Machine
	alive    context.Context // ends, with the reason, when QEMU is to stop
	console  console
	requests *gob.Encoder
	replies  *gob.Decoder
	env      []string
	stop     func() error
}

var errClosed = errors.New("guest is closed")

// Run boots a guest, runs one command in it and returns the exit status.
func Run(ctx context.Context, cfg Config, cmd Command) (int, error) {
	g, err := Boot(ctx, cfg)
	if err != nil {
		return 0, err
	}
	status, err := g.Run(ctx, cmd)
	return status, cmp.Or(err, g.Close())
}

// Boot starts a guest, and returns when its devices are ready for use. The
// context limits only the boot.
func Boot(ctx context.Context, cfg Config) (*Guest, error) {
	return boot(ctx, cfg, nil)
}

func boot(ctx context.Context, cfg Config, cables *cableEnds) (*Guest, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	p := platforms[cfg.Arch]
	alive, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	m := &Machine{platform: p, cmd: exec.CommandContext(alive, p.qemu), cancel: cancel}
	g := &Guest{machine: m, alive: alive, console: console{copy: cfg.Console, fail: m.Fail}}
	g.stop = sync.OnceValue(g.shutDown)
	m.cmd.Stdout, m.cmd.Stderr = &g.console, &g.console

	defer context.AfterFunc(ctx, func() { m.Fail(fmt.Errorf("boot: %w", context.Cause(ctx))) })()
	err = g.start(ctx, cfg, cables)
	if err == nil {
		_, err = g.receive(Command{})
	}
	if err != nil {
		return nil, g.abort(err)
	}
	return g, nil
}

func (g *Guest) start(ctx context.Context, cfg Config, cables *cableEnds) error {
	m, p := g.machine, g.machine.platform
	hw, err := planHardware(cfg.Devices, cables.firstHost())
	if err != nil {
		return err
	}
	if cfg.KVM && cfg.CPUs > 1 && hw.attaches() {
		return errors.New("under KVM, this device allows only one CPU")
	}
	if p.foreign() && (cables != nil || hw.attaches()) {
		return fmt.Errorf("adapters and links between guests need an amd64 machine, not %s", p.goarch)
	}
	if m.cmd.Err != nil {
		return fmt.Errorf("%w (install the package %s)", m.cmd.Err, p.qemuPackage)
	}
	// QEMU's PCI proxy hangs if two of its threads enter it.
	if err := m.configure(cfg, hw.attaches()); err != nil {
		return err
	}
	if g.env, err = hw.environ(); err != nil {
		return err
	}
	g.env = append(baseEnviron(cfg), g.env...)
	modules := hw.modules()
	if cables != nil {
		more, env, err := cables.plug(m, hw)
		if err != nil {
			return err
		}
		modules, g.env = append(modules, more...), append(g.env, env...)
	}

	k, err := p.fetchKernel(ctx, cfg.Kernel)
	if err != nil {
		return err
	}
	setup := control.Setup{ModuleDir: k.modules(), Share: cfg.Share, Adapters: hw.adapters}
	if p.foreign() {
		if setup.Userland, err = p.fetchUserland(ctx); err != nil {
			return err
		}
	}
	initrd, err := buildInitramfs(ctx, p, k, cfg.Kernel, modules, setup)
	if err != nil {
		return err
	}
	m.AddArgs("-kernel", k.image(), "-initrd", fmt.Sprint("/proc/self/fd/", m.AddFile(initrd)))

	port, fd, err := m.Socket()
	if err != nil {
		return err
	}
	g.requests, g.replies = gob.NewEncoder(port), gob.NewDecoder(port)
	m.AddArgs(
		"-chardev", fmt.Sprint("socket,id=control,fd=", fd),
		"-device", "virtio-serial-"+p.bus+",max_ports=2",
		"-device", "virtserialport,chardev=control,name="+control.Port,
	)
	if err := hw.attach(m); err != nil {
		return err
	}
	return m.start()
}

func baseEnviron(cfg Config) []string {
	path := "/usr/sbin:/usr/bin:/sbin:/bin"
	env := []string{
		"HOME=" + control.Scratch, "TMPDIR=" + control.Scratch,
		testenv.GuestVar + "=" + strings.Join(cfg.Devices, ","),
	}
	if cfg.Programs != "" {
		path += ":" + cfg.Programs // an example must not stand in for the program that it is named after
		env = append(env, testenv.BinVar+"="+cfg.Programs)
	}
	return append(env, "PATH="+path)
}

// Run runs a command to its end, kills whatever it left running, and returns
// its exit status: 128 plus the signal, if one ended it.
//
// An error means that the command could not start, the context ended, or the
// kernel or a device failed. It holds the console, and the guest is then closed.
func (g *Guest) Run(ctx context.Context, cmd Command) (int, error) {
	if g.alive.Err() != nil {
		return 0, cmp.Or(g.stop(), errClosed)
	}
	if len(cmd.Args) == 0 {
		return 0, g.abort(errors.New("no command"))
	}
	dir, err := filepath.Abs(cmd.Dir)
	if err != nil {
		return 0, g.abort(err)
	}
	// If this write fails, so does the read below, which finds out why.
	_ = g.requests.Encode(control.Request{Args: cmd.Args, Env: slices.Concat(g.env, cmd.Env), Dir: dir})

	// SIGQUIT makes a Go program print where it hangs.
	const quitTime = 5 * time.Second
	interrupted := func() error { return fmt.Errorf("%s: %w", cmd.Args[0], context.Cause(ctx)) }
	disarm := context.AfterFunc(ctx, func() {
		time.AfterFunc(quitTime, func() { g.machine.Fail(interrupted()) })
		_ = g.requests.Encode(control.Request{Quit: true})
	})
	status, err := g.receive(cmd)
	if !disarm() {
		err = interrupted()
	}
	if err != nil {
		return 0, g.abort(err)
	}
	return status, nil
}

// receive passes output on until the guest reports an end.
func (g *Guest) receive(cmd Command) (int, error) {
	for {
		var r control.Reply
		if err := g.replies.Decode(&r); err != nil {
			if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.As(err, new(*os.SyscallError)) {
				<-g.alive.Done() // QEMU is going, and how it went says more
			}
			return 0, fmt.Errorf("read from guest: %w", err)
		}
		var err error
		switch {
		case r.Err != "":
			err = errors.New(r.Err)
		case r.Done:
			return r.Status, nil
		case r.Stdout != nil && cmd.Stdout != nil:
			_, err = cmd.Stdout.Write(r.Stdout)
		case r.Stderr != nil && cmd.Stderr != nil:
			_, err = cmd.Stderr.Write(r.Stderr)
		}
		if err != nil {
			return 0, err
		}
	}
}

// Close ends the guest. It reports any failure of the kernel or of a device
// since the boot, and returns the same result if called again.
func (g *Guest) Close() error { return g.abort(errClosed) }

// CPUTime returns how much of the host's processors QEMU used, once the guest is
// closed. Unlike the time that passed, it depends little on the host's load.
func (g *Guest) CPUTime() time.Duration {
	state := g.machine.cmd.ProcessState
	return state.UserTime() + state.SystemTime()
}

// abort ends the guest and returns the first reason there was to do so.
func (g *Guest) abort(reason error) error {
	g.machine.Fail(reason)
	return g.stop()
}

func (g *Guest) shutDown() error {
	cleanup := g.machine.wait()
	cause := context.Cause(g.alive)
	if errors.Is(cause, errClosed) || errors.Is(cause, g.console.fault) {
		cause = nil
	}
	err := errors.Join(cause, g.console.fault, cleanup)
	if tail := g.console.tail(); err != nil && tail != "" {
		return fmt.Errorf("%w\n--- console ---\n%s", err, tail)
	}
	return err
}
