package devices

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/big"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func run(t *testing.T, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	if cli.Run(t.Context(), cli.Console{Out: &out, Err: &errs}, []cli.Command{Command}, append([]string{"devices"}, args...)) != cli.ExitOK {
		t.Fatal(&errs)
	}
	return out.String(), errs.String()
}

func output(t *testing.T, program string, args ...string) string {
	t.Helper()
	return string(rdmatest.Must(exec.CommandContext(t.Context(), testenv.Program(t, program), args...).Output())(t))
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	rdmatest.Check(t, json.Unmarshal([]byte(text), &value))
	return value
}

func match(t *testing.T, text, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(text) {
		t.Errorf("want a match for %q in:\n%s", pattern, text)
	}
}

type object map[string]json.RawMessage

// listed returns the device under test and its ports, as they are in JSON.
func listed(t *testing.T) (name string, dev object, ports []object) {
	t.Helper()
	name = testenv.Device(t)
	stdout, _ := run(t, "--json", "-d", name)
	dev = decode[[]object](t, stdout)[0]
	return name, dev, decode[[]object](t, string(dev["ports"]))
}

func TestAgainstIproute2(t *testing.T) {
	name, dev, ports := listed(t)
	compare := func(ours, theirs object) {
		for key, want := range theirs {
			if string(ours[key]) != string(want) {
				t.Errorf("%s is %s, but rdma says %s", key, ours[key], want)
			}
		}
	}
	compare(dev, decode[[]object](t, output(t, "rdma", "-j", "dev", "show", name))[0])
	links := decode[[]object](t, output(t, "rdma", "-j", "link", "show"))
	links = slices.DeleteFunc(links, func(link object) bool { return string(link["ifindex"]) != string(dev["ifindex"]) })
	if len(links) != len(ports) {
		t.Fatalf("%d ports, but rdma has %d", len(ports), len(links))
	}
	for i, link := range links {
		ports[i]["ifindex"], ports[i]["ifname"] = dev["ifindex"], dev["ifname"]
		compare(ports[i], link)
	}
}

// compareDevinfo checks that a section of ibv_devinfo has all our keys but the given ones, with equal values.
func compareDevinfo(t *testing.T, ours object, section, others string) {
	t.Helper()
	for _, key := range slices.Sorted(maps.Keys(ours)) {
		if slices.Contains(strings.Fields(others), key) {
			continue
		}
		m := regexp.MustCompile(`(?m)^\s*` + key + `:\s+(\S+?)(X|kHZ)?( .*)?$`).FindStringSubmatch(section)
		if m == nil {
			t.Errorf("ibv_devinfo has no %s", key)
			continue
		}
		got, want := strings.Trim(string(ours[key]), `"`), m[1]
		gotNumber, _ := new(big.Rat).SetString(got)
		wantNumber, _ := new(big.Rat).SetString(want)
		if got != want && (gotNumber == nil || wantNumber == nil || gotNumber.Cmp(wantNumber) != 0) {
			t.Errorf("%s is %s, but ibv_devinfo says %s", key, got, want)
		}
	}
}

func TestAgainstDevinfo(t *testing.T) {
	name, dev, ports := listed(t)
	sections := strings.Split(output(t, "ibv_devinfo", "-v", "-d", name), "\tport:\t")
	if len(sections) != 1+len(ports) || dev["max_qp"] == nil {
		t.Fatalf("got %s, but ibv_devinfo says %s", dev, sections)
	}
	compareDevinfo(t, dev, sections[0], "ifname ifindex node_type protocol driver path fw pci_address numa_node features max_inline_data max_bind_sge ports")
	for i, p := range ports {
		compareDevinfo(t, p, sections[1+i], "port state physical_state netdev netdev_index subnet_prefix lid lmc grh_required gids")
		var got, want []string
		for _, g := range decode[[]gid](t, string(p["gids"])) {
			got = append(got, fmt.Sprint(g.Index, " ", g.GID, " ", strings.TrimSuffix(g.Type, "IB")))
		}
		for _, m := range regexp.MustCompile(`GID\[ *(\d+)\]:\s+([^\s,]+)(?:, (RoCE) (v\d))?`).FindAllStringSubmatch(sections[1+i], -1) {
			want = append(want, fmt.Sprint(m[1], " ", rdmatest.Must(uverbs.ParseGID(m[2]))(t), " ", m[3], m[4]))
		}
		if diff := cmp.Diff(want, got); diff != "" || len(got) == 0 {
			t.Errorf("port %d has %d GIDs\n%s", 1+i, len(got), diff)
		}
	}
}

func TestText(t *testing.T) {
	profile, name := testenv.Guest(t), testenv.Device(t)
	location := `- +-`
	if strings.HasPrefix(profile, "mlx5") {
		slot := regexp.MustCompile(`PCI_SLOT_NAME=(.*)`).FindStringSubmatch(attribute(deviceClass, name, "device/uevent"))
		location = slot[1] + ` +-`
	}
	stdout, _ := run(t, "-d", name)
	match(t, stdout, `(?m)^`+name+` .* `+attribute(deviceClass, name, "node_guid")+` +`+location+` +/dev/infiniband/uverbs\d$`)
	rate, _, _ := strings.Cut(attribute(deviceClass, name, "ports/1/rate"), " ")
	match(t, stdout, `(?m)^`+name+`/1 +ACTIVE +LINK_UP .* `+rate+` Gb/s +\d+$`)

	chosen := `0 +fe80::\S+ +IB +-`
	if addr := os.Getenv(testenv.AddrVar); addr != "" && attribute(deviceClass, name, "ports/1/link_layer") == "Ethernet" {
		chosen = `\d+ +::ffff:` + addr + ` +RoCEv2 +` + strings.Fields(output(t, "ip", "-br", "address", "show", "to", addr))[0]
	}
	match(t, stdout, `(?m)^`+name+`/1 +`+chosen+` +yes$`)
	if defaults := regexp.MustCompile(`(?m)^`+name+`/1 .* yes$`).FindAllString(stdout, -1); len(defaults) != 1 {
		t.Errorf("the default GIDs are %q", defaults)
	}

	stdout, _ = run(t, "-v", "-d", name)
	match(t, stdout, `(?s)^`+name+`\n.*  vendor_id +0x\w+\n.*  features +[^\n]*srq .*\n\n`+name+`/1\n.*  active_width +\d+X\n.* yes\n`)
}

func TestUnopenableDeviceIsListed(t *testing.T) {
	testenv.Guest(t)
	info := rdmatest.Open(t).Info()
	const hidden = "/dev/hidden" // Within its directory, a node is found under any name.
	rdmatest.Check(t, os.Rename(info.Node, hidden))
	t.Cleanup(func() { rdmatest.Check(t, os.Rename(hidden, info.Node)) })

	_, dev, ports := listed(t)
	match(t, string(dev["error"]), info.Node+": no such file")
	if dev["max_qp"] != nil || ports[0]["active_mtu"] != nil || string(ports[0]["state"]) != `"ACTIVE"` {
		t.Errorf("want only what netlink knows, got %s", dev)
	}
	stdout, stderr := run(t)
	match(t, stdout, `(?m)^`+info.Name+`/1 +ACTIVE .* - +- +-$`)
	match(t, stderr, info.Name+": .*no such file")
	stdout, _ = run(t, "-v")
	match(t, stdout, `error +.*no such file`)
}

func TestNoDevices(t *testing.T) {
	if devices, err := uverbs.Devices(); err != nil || len(devices) > 0 {
		need.NoDevice.Skip(t)
	}
	if stdout, stderr := run(t, "--json"); stdout != "[]\n" || stderr != "" {
		t.Errorf("got %q and %q", stdout, stderr)
	}
	stdout, stderr := run(t)
	match(t, stdout+"|"+stderr, `^\|There is no RDMA device`)
}

func TestForeignNames(t *testing.T) {
	const name = "a\x1b[2J\tb"
	devices := []device{{Name: name, Error: name, Ports: []port{{Netdev: name, PortAttr: &PortAttr{GIDs: []gid{{Netdev: name}}}}}}}
	for _, verbose := range []bool{false, true} {
		var out strings.Builder
		rdmatest.Check(t, printAll(cli.Console{Out: &out, Err: &out}, devices, verbose))
		if strings.ContainsAny(out.String(), "\x1b\t") || !strings.Contains(out.String(), `a\x1b[2J\tb`) {
			t.Errorf("got %q", &out)
		}
	}
}

// Guests have neither NUMA nodes nor subfunctions.
func TestLocate(t *testing.T) {
	const function = "0000:3b:00.1"
	for _, c := range []struct {
		parent, numa string
		want         device
	}{
		{function, "1\n", device{PCIAddress: function, NUMANode: new(1)}},
		{function + "/mlx5_core.sf.2", "0\n", device{PCIAddress: function, NUMANode: new(0)}},
		{function, "-1\n", device{PCIAddress: function}},
		{function, "unknown\n", device{PCIAddress: function}},
		{"virtual", "0\n", device{}},
	} {
		root := t.TempDir()
		for _, dir := range []string{function, c.parent, "class/dev0"} {
			rdmatest.Check(t, os.MkdirAll(filepath.Join(root, dir), 0o755))
		}
		rdmatest.Check(t, os.Symlink("../bus/pci", filepath.Join(root, function, "subsystem")))
		rdmatest.Check(t, os.WriteFile(filepath.Join(root, function, "numa_node"), []byte(c.numa), 0o644))
		rdmatest.Check(t, os.Symlink("../../"+c.parent, filepath.Join(root, "class/dev0/device")))
		got := device{Name: "dev0"}
		got.locate(filepath.Join(root, "class"))
		c.want.Name = got.Name
		if diff := cmp.Diff(c.want, got); diff != "" {
			t.Errorf("below %s: %s", c.parent, diff)
		}
	}
}
