package testenv

import (
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
)

// A spy records how a helper ends a test.
type spy struct {
	testing.TB
	outcome string
}

func (s *spy) end(outcome string) {
	s.outcome = outcome
	runtime.Goexit()
}

func (s *spy) Skip(...any)           { s.end("skip") }
func (s *spy) Skipf(string, ...any)  { s.end("skip") }
func (s *spy) Fatal(...any)          { s.end("fail") }
func (s *spy) Fatalf(string, ...any) { s.end("fail") }

func TestOutcomes(t *testing.T) {
	type env = map[string]string
	addr := func(t testing.TB) string { return Addr(t).String() }
	host := func(t testing.TB) string { Host(t); return "runs" }
	program := func(t testing.TB) string { return Program(t, "no-such-program") }
	built := func(t testing.TB) string { return Built(t, "peer") }
	bin := t.TempDir()
	if err := os.WriteFile(filepath.Join(bin, "peer"), nil, 0o755); err != nil {
		t.Fatal(err)
	}
	for _, tt := range []struct {
		name   string
		helper func(testing.TB) string
		env    env
		want   string
	}{
		{"no device", Device, nil, "skip"},
		{"named device", Device, env{DeviceVar: "mlx5_0"}, "mlx5_0"},
		{"guest lacks its device", Device, env{GuestVar: "rxe"}, "fail"},
		{"guest is to have no device", Device, env{GuestVar: "none"}, "skip"},
		{"address", addr, env{DeviceVar: "rxe0", AddrVar: "192.0.2.1"}, "192.0.2.1"},
		{"no address", addr, env{DeviceVar: "mlx5_0"}, "skip"},
		{"bad address", addr, env{DeviceVar: "rxe0", AddrVar: "192.0.2"}, "fail"},
		{"a real device is not disposable", Guest, env{DeviceVar: "mlx5_0"}, "skip"},
		{"guest", Guest, env{GuestVar: "rxe"}, "rxe"},
		{"boot not asked for", host, nil, "skip"},
		{"boot", host, env{BootVar: "1"}, "runs"},
		{"no boot in a guest", host, env{BootVar: "1", GuestVar: "rxe"}, "skip"},
		{"host lacks a program", program, nil, "skip"},
		{"guest lacks a program", program, env{GuestVar: "rxe"}, "fail"},
		{"prebuilt", built, env{BinVar: bin}, filepath.Join(bin, "peer")},
		{"not prebuilt", built, env{BinVar: t.TempDir()}, "fail"},
		{"no build in a guest", built, env{GuestVar: "rxe"}, "fail"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			for _, key := range []string{GuestVar, DeviceVar, AddrVar, BinVar, BootVar} {
				t.Setenv(key, tt.env[key])
			}
			s := &spy{TB: t}
			var wg sync.WaitGroup
			wg.Go(func() { s.outcome = tt.helper(s) })
			wg.Wait()
			if s.outcome != tt.want {
				t.Errorf("got %q, want %q", s.outcome, tt.want)
			}
		})
	}
}

func TestReleaseAtLeast(t *testing.T) {
	for release, want := range map[string]bool{
		"5.15.0-91-generic":      false,
		"6.1.0-59-amd64":         false,
		"6.2-rc1":                true,
		"6.12.122+deb12-amd64\n": true,
		"7.0.0":                  true,
		"":                       false,
	} {
		if got := releaseAtLeast(release, 6, 2); got != want {
			t.Errorf("%q is at least 6.2: got %v, want %v", release, got, want)
		}
	}
}
