package container

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	_ "github.com/goverbs/goverbs/provider/all"
)

const (
	nobody       = 65534
	lockedMemory = 1 << 20
	entrypoint   = "/app"
	nodeDir      = "/dev/infiniband"
	cmNode       = nodeDir + "/rdma_cm"
	insideVar    = "GOVERBS_TEST_INSIDE"
)

// A container runs one program as nobody, with no capabilities and little locked
// memory, alone with some device nodes in a read-only root.
type container struct {
	nodes []node
	// network is the path of a network namespace. The default is the host's.
	network string
	// cgroup is the directory of a cgroup to join.
	cgroup string
	// mounts are directories of the host's that it shares, such as /sys.
	mounts []string
	// filter is a seccomp program.
	filter []unix.SockFilter
}

// A node is a copy of one of the host's, by default with its path and mode.
type node struct {
	host, path string
	mode       uint32
}

// withAllNodes is a container that has the whole of /dev/infiniband.
func withAllNodes(t *testing.T) (c container) {
	t.Helper()
	testenv.Guest(t)
	testenv.Device(t)
	for _, path := range rdmatest.Must(filepath.Glob(nodeDir + "/*"))(t) {
		c.nodes = append(c.nodes, node{host: path})
	}
	return c
}

func withNodes(nodes ...node) container { return container{nodes: nodes} }

func (n node) create(t *testing.T, root string) {
	t.Helper()
	var stat unix.Stat_t
	rdmatest.Check(t, unix.Stat(n.host, &stat))
	if n.path == "" {
		n.path = n.host
	}
	if n.mode == 0 {
		n.mode = stat.Mode
	}
	rdmatest.Check(t, unix.Mknod(root+n.path, unix.S_IFCHR, int(stat.Rdev)))
	rdmatest.Check(t, unix.Chmod(root+n.path, n.mode))
}

func (c container) newRoot(t *testing.T, program string) string {
	t.Helper()
	root := t.TempDir()
	rdmatest.Check(t, unix.Mount("none", root, "tmpfs", 0, "mode=755"))
	t.Cleanup(func() { rdmatest.Check(t, unix.Unmount(root, unix.MNT_DETACH)) })
	rdmatest.Check(t, os.MkdirAll(root+nodeDir, 0o755))
	for _, n := range c.nodes {
		n.create(t, root)
	}
	for _, dir := range c.mounts {
		rdmatest.Check(t, os.Mkdir(root+dir, 0o755))
		rdmatest.Check(t, unix.Mount(dir, root+dir, "", unix.MS_BIND, ""))
	}
	rdmatest.Check(t, os.WriteFile(root+entrypoint, nil, 0o755))
	rdmatest.Check(t, unix.Mount(program, root+entrypoint, "", unix.MS_BIND, ""))
	rdmatest.Check(t, unix.Mount("", root, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	return root
}

// confineThread gives the calling thread what a child is to inherit.
func (c container) confineThread() error {
	if c.network != "" {
		if err := enter(c.network); err != nil {
			return err
		}
	}
	if c.cgroup != "" {
		if err := os.WriteFile(c.cgroup+"/tasks", []byte(strconv.Itoa(unix.Gettid())), 0); err != nil {
			return err
		}
	}
	for capability := range uintptr(unix.CAP_LAST_CAP + 1) {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); err != nil {
			return err
		}
	}
	err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	if err != nil || c.filter == nil {
		return err
	}
	return installFilter(c.filter)
}

func enter(network string) error {
	namespace, err := os.Open(network)
	if err != nil {
		return err
	}
	defer namespace.Close()
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
}

// The main thread cannot end, so it must never be the one that is confined.
func init() { runtime.LockOSThread() }

// onSpareThread runs f on a thread that ends with it.
func onSpareThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		done <- f()
	}()
	return <-done
}

// A result is what a program printed, and its exit status.
type result struct {
	output string
	status int
}

func (c container) exec(t *testing.T, program string, env []string, args ...string) result {
	t.Helper()
	var output strings.Builder
	cmd := exec.CommandContext(rdmatest.Context(t), entrypoint, args...)
	cmd.Dir, cmd.Env = "/", append([]string{}, env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(""), &output, &output
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Chroot:     c.newRoot(t, program),
		Credential: &syscall.Credential{Uid: nobody, Gid: nobody},
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
	}
	var limit unix.Rlimit
	rdmatest.Check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	rdmatest.Check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: lockedMemory, Max: lockedMemory}))
	defer func() { rdmatest.Check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) }()
	rdmatest.Check(t, onSpareThread(func() error {
		if err := c.confineThread(); err != nil {
			return err
		}
		return cmd.Start()
	}))
	if err := cmd.Wait(); !errors.As(err, new(*exec.ExitError)) {
		rdmatest.Check(t, err)
	}
	t.Logf("%s %s\n%s", filepath.Base(program), strings.Join(args, " "), &output)
	return result{output.String(), cmd.ProcessState.ExitCode()}
}

// run runs one of the module's programs, with an empty environment.
func (c container) run(t *testing.T, program string, args ...string) result {
	t.Helper()
	return c.exec(t, testenv.Built(t, program), nil, args...)
}

// rerun runs the calling test again in the container, where inside is true.
func (c container) rerun(t *testing.T) {
	t.Helper()
	name, _, _ := strings.Cut(t.Name(), "/")
	self := rdmatest.Must(os.Executable())(t)
	c.exec(t, self, append(os.Environ(), insideVar+"=1"), "-test.v", "-test.run=^"+name+"$").succeeds(t, "--- PASS: "+name)
}

func inside() bool { return os.Getenv(insideVar) != "" }

func (r result) succeeds(t *testing.T, words ...string) { t.Helper(); r.want(t, 0, words) }
func (r result) fails(t *testing.T, words ...string)    { t.Helper(); r.want(t, 1, words) }

// want disregards the padding of tables.
func (r result) want(t *testing.T, status int, words []string) {
	t.Helper()
	if r.status != status {
		t.Errorf("the status is %d, want %d", r.status, status)
	}
	mentions(t, strings.Join(strings.Fields(r.output), " "), words)
}

func mentions(t *testing.T, text string, words []string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q is missing from: %s", word, text)
		}
	}
}

// transfers checks that hello, left to choose, moves data on the given device.
func (c container) transfers(t *testing.T, device string) {
	t.Helper()
	r := c.run(t, "hello")
	r.succeeds(t, strconv.Quote(device))
	if n := strings.Count(r.output, "bytes verified"); n != 3 {
		t.Errorf("hello verified %d transfers, want 3", n)
	}
}

// simulates checks that hello, left to choose, finds no device to use and says why.
func (c container) simulates(t *testing.T, why ...string) {
	t.Helper()
	c.run(t, "hello").succeeds(t, append(why, "cannot be used", "Using simulated device", "send 65536 bytes verified")...)
}

func refused(t *testing.T, err, target error, words ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got %v, want %v", err, target)
	}
	t.Log(err)
	mentions(t, err.Error(), words)
}

func errorOf[T any](_ T, err error) error { return err }

// shell has no context, so that it also serves for cleaning up.
func shell(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command(testenv.Program(t, "sh"), "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for ctx := rdmatest.Context(t); !done(); time.Sleep(10 * time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
