//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
)

// A Machine is a QEMU process as a [Driver] sees it. Only Fail may be called
// after Attach has returned.
type Machine struct {
	platform *platform
	cmd      *exec.Cmd
	cancel   context.CancelCauseFunc
	cleanups []func() error
	exited   chan struct{} // nil until QEMU has started
}

// AddArgs appends to QEMU's command line.
func (m *Machine) AddArgs(args ...string) {
	m.cmd.Args = append(m.cmd.Args, args...)
}

// AddFile hands f over to QEMU and returns its descriptor number there.
func (m *Machine) AddFile(f *os.File) int {
	const firstExtraFile = 3
	m.cmd.ExtraFiles = append(m.cmd.ExtraFiles, f)
	return firstExtraFile + len(m.cmd.ExtraFiles) - 1
}

// Socket returns one end of a Unix stream socket, and the descriptor number of
// the other end in QEMU. Reads fail once QEMU has gone, and the machine closes
// the socket after the functions that are later passed to OnExit have run.
func (m *Machine) Socket() (*net.UnixConn, int, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, 0, err
	}
	defer ours.Close()
	fd := m.AddFile(theirs)
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, 0, err
	}
	m.OnExit(func() error {
		_ = conn.Close() // its user may have closed it already
		return nil
	})
	return conn.(*net.UnixConn), fd, nil
}

// Fail ends the guest and fails its run with err. It may be called from any
// goroutine, and does nothing once the guest is being stopped.
func (m *Machine) Fail(err error) { m.cancel(err) }

// OnExit has f called when QEMU has gone or has failed to start, last added
// first. An error fails the run.
func (m *Machine) OnExit(f func() error) { m.cleanups = append(m.cleanups, f) }

func socketPair() (a, b *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

// configure adds the processor, memory and shared directories.
func (m *Machine) configure(cfg Config, singleThread bool) error {
	cmdline := []string{
		"console=" + m.platform.console, "loglevel=5", "oops=panic",
		// A busy host stalls a guest for long enough to look like a fault.
		"nowatchdog", "no_timer_check", "rcupdate.rcu_cpu_stall_suppress=1",
		// Each of these shortens the boot.
		"mitigations=off", "cryptomgr.notests", "init_on_alloc=0", "rcupdate.rcu_expedited=1",
		// QEMU translates a library anew for each address at which it is mapped.
		"norandmaps",
	}
	accel, cpu := "tcg", m.platform.cpu
	switch {
	case cfg.KVM:
		accel, cpu = "kvm", "host"
	case cfg.ICount:
		m.AddArgs("-icount", "shift=0,sleep=off")
		cmdline = append(cmdline, "tsc=reliable", "tsc_early_khz=1000000")
	case m.platform == amd64:
		if singleThread {
			accel += ",thread=single"
		}
		// With these, memory is copied and cleared by an instruction that QEMU emulates a byte at a time.
		cpu += ",erms=off,fsrm=off"
		khz, err := hostTSCRate()
		if err != nil {
			return err
		}
		// On a busy host a microvm fails to calibrate its TSC, and hangs.
		cmdline = append(cmdline, "tsc=reliable", fmt.Sprint("tsc_early_khz=", khz))
	}
	m.AddArgs(
		// Devices in other processes need a descriptor for the RAM.
		"-M", m.platform.machine+",memory-backend=ram",
		"-object", fmt.Sprintf("memory-backend-memfd,id=ram,size=%dM,share=on", cfg.MemoryMiB),
		"-m", strconv.Itoa(cfg.MemoryMiB), "-smp", strconv.Itoa(cfg.CPUs), "-accel", accel, "-cpu", cpu,
		"-nodefaults", "-no-user-config", "-no-reboot", "-nic", "none", "-display", "none", "-serial", "stdio",
		"-append", strings.Join(cmdline, " "),
	)
	m.export(control.RootTag, "/", "readonly=on")
	if cfg.Share != "" {
		m.export(control.ShareTag, cfg.Share, "readonly=off")
	}
	return nil
}

func (m *Machine) export(tag, dir, access string) {
	m.AddArgs(
		"-fsdev", fmt.Sprintf("local,id=%s,path=%s,security_model=none,multidevs=remap,%s",
			tag, strings.ReplaceAll(dir, ",", ",,"), access),
		"-device", fmt.Sprintf("virtio-9p-%s,fsdev=%s,mount_tag=%[2]s", m.platform.bus, tag),
	)
}

var bogoMIPS = regexp.MustCompile(`(?m)^bogomips\s*: ([0-9.]+)$`)

// hostTSCRate returns the rate in kHz of the host's time-stamp counter, which
// TCG passes through. BogoMIPS is twice that rate in MHz and, unlike "cpu MHz",
// does not follow frequency scaling.
func hostTSCRate() (int, error) {
	info, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return 0, err
	}
	match := bogoMIPS.FindSubmatch(info)
	if match == nil {
		return 0, errors.New("no bogomips in /proc/cpuinfo")
	}
	mips, err := strconv.ParseFloat(string(match[1]), 64)
	return int(mips / 2 * 1000), err
}

func (m *Machine) start() error {
	// QEMU must not outlive this process. The signal comes when the parent
	// thread exits, so that thread is held until QEMU has gone.
	m.cmd.SysProcAttr = &unix.SysProcAttr{Pdeathsig: unix.SIGKILL, Setpgid: true}
	started, exited := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		err := m.cmd.Start()
		started <- err
		if err == nil {
			_ = m.cmd.Wait() // any exit that we did not cause is a failure
			m.Fail(fmt.Errorf("QEMU ended: %v", m.cmd.ProcessState))
		}
	}()
	err := <-started
	m.exited = exited
	m.closeFiles()
	return err
}

func (m *Machine) closeFiles() {
	for _, f := range m.cmd.ExtraFiles {
		_ = f.Close() // nothing was written that Close could lose
	}
	m.cmd.ExtraFiles = nil
}

// wait returns, after Fail, once QEMU and its devices have gone.
func (m *Machine) wait() error {
	if m.exited != nil {
		<-m.exited
	}
	m.closeFiles()
	var errs []error
	for _, f := range slices.Backward(m.cleanups) {
		errs = append(errs, f())
	}
	return errors.Join(errs...)
}
