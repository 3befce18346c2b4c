//go:build linux

// Init is the first process of a guest. It loads modules, brings the RDMA
// devices up, moves into the host's file system and runs the host's commands.
package main

import (
	"encoding/gob"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("init: ")
	if os.Getpid() != 1 {
		log.Fatal("this program only runs as a guest's first process")
	}
	// The kernel panics when init exits, and the host then shows the console.
	log.Fatal(run())
}

func run() error {
	setup, err := readSetup()
	if err != nil {
		return err
	}
	if err := mountAll(kernelMounts); err != nil {
		return err
	}
	for _, m := range setup.Modules {
		if err := loadModule(m); err != nil {
			return fmt.Errorf("load %s: %w", m.Name, err)
		}
	}
	port, err := openPort()
	if err != nil {
		return err
	}
	s := newServer(port)
	s.finish(0, prepare(setup))
	return s.serve()
}

func prepare(setup control.Setup) error {
	// Devices come first: once modprobe is in reach, the kernel runs it for
	// every alias it misses, which is slow.
	if err := setUpNetwork(setup.Adapters); err != nil {
		return err
	}
	if err := enterHostRoot(setup); err != nil {
		return err
	}
	return unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY})
}

func readSetup() (control.Setup, error) {
	var setup control.Setup
	f, err := os.Open(control.SetupFile)
	if err != nil {
		return setup, err
	}
	defer f.Close()
	err = gob.NewDecoder(f).Decode(&setup)
	return setup, err
}

func loadModule(m control.Module) error {
	f, err := os.Open(m.Name)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := unix.FinitModule(int(f.Fd()), m.Options, 0); err != nil {
		return err
	}
	return os.Remove(m.Name)
}

func openPort() (*os.File, error) {
	var port *os.File
	err := await("the control port", func() bool {
		names, _ := filepath.Glob("/sys/class/virtio-ports/*/name")
		for _, name := range names {
			if attribute(name) == control.Port {
				port, _ = os.OpenFile("/dev/"+filepath.Base(filepath.Dir(name)), os.O_RDWR, 0)
			}
		}
		return port != nil
	})
	return port, err
}

// await polls until ready reports true. Its limit is far beyond what a busy
// host needs, and only serves to name what never came.
func await(what string, ready func() bool) error {
	for start := time.Now(); !ready(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > 2*time.Minute {
			return fmt.Errorf("gave up waiting for %s", what)
		}
	}
	return nil
}

// attribute returns the text of a sysfs or proc file, or "" if there is none.
func attribute(path string) string {
	b, _ := os.ReadFile(path)
	return strings.TrimSpace(string(b))
}
