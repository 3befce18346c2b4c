package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

type jsonObject = map[string]any

func jsonObjects(t *testing.T, text string) (objects []jsonObject) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &objects); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return objects
}

// answer runs a command of ours that must succeed in silence.
func answer(t *testing.T, args string) string {
	t.Helper()
	status, stdout, stderr := run(t, strings.Fields(args)...)
	if status != cli.ExitOK || stderr != "" {
		t.Fatalf("%s: status %d, errors %q", args, status, stderr)
	}
	return stdout
}

func complaint(t *testing.T, args string, status int, pattern string) {
	t.Helper()
	got, stdout, stderr := run(t, strings.Fields(args)...)
	if got != status || stdout != "" {
		t.Errorf("%s: status %d, output %q", args, got, stdout)
	}
	match(t, stderr, pattern)
}

func rdmaObjects(t *testing.T, args string) []jsonObject {
	t.Helper()
	return jsonObjects(t, program{testenv.Program(t, "rdma"), "-j", "-dd"}.with(args).start(t).succeed(t))
}

// mendRdma rewrites what iproute2 6.1 prints wrongly, and drops what only one of us lists.
func mendRdma(theirs, ours jsonObject) {
	delete(ours, "tgid")
	delete(theirs, "caps")
	for _, key := range []string{"lkey", "rkey", "local_dma_lkey"} {
		if digits, ok := theirs[key].(string); ok && !strings.HasPrefix(digits, "0x") {
			theirs[key] = "0x" + digits
		}
	}
	// Its names are one place off the kernel's enum ib_poll_context.
	shifted := map[any]string{"DIRECT": "SOFTIRQ", "SOFTIRQ": "WORKQUEUE", "WORKQUEUE": "UNBOUND_WORKQUEUE", "UNBOUND_WORKQUEUE": "DIRECT"}
	if name, ok := shifted[theirs["poll-ctx"]]; ok {
		theirs["poll-ctx"] = name
	}
	// An SRQ's list of QPs overwrites its owner's name.
	if _, ok := theirs["srqn"]; ok && theirs["lqpn"] != nil {
		delete(theirs, "comm")
		delete(ours, "comm")
	}
	// It leaves an IPv6 address without brackets.
	for _, key := range []string{"src-addr", "dst-addr"} {
		if addr, ok := ours[key].(string); ok {
			ours[key] = strings.NewReplacer("[", "", "]", "").Replace(addr)
		}
	}
}

func TestListingsEqualRdma(t *testing.T) {
	testenv.Guest(t) // where nothing changes between the two answers
	dev := rdmatest.Open(t)
	a, _ := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.RC})
	rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.UD})
	srq := rdmatest.Must(a.PD.NewSRQ(uverbs.SRQConfig{}))(t)
	rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.RC, SRQ: srq})
	rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.UC})
	rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.RC, SRQ: srq})

	kinds := []string{"", "qp", "cq", "mr", "pd", "srq", "ctx"}
	if addr, err := netip.ParseAddr(os.Getenv(testenv.AddrVar)); err == nil {
		server := program{testenv.Program(t, "rping")}.with("-s -p 7471 -a " + addr.String()).start(t)
		server.until(t, func() bool { return strings.Contains(answer(t, "res cm_id"), "LISTEN") })
		kinds = append(kinds, "cm_id")
	}
	commands := map[string]string{"link": "link"}
	for _, kind := range kinds {
		commands["res "+kind] = "res show " + kind
	}
	// These go to both programs as they are.
	thread := rdmaObjects(t, fmt.Sprint("res show qp lqpn ", a.QP.Number()))[0]["pid"]
	filters := []string{
		fmt.Sprintf("link %s/1 lqpn %d state RTS pid %.0f", dev.Name(), a.QP.Number(), thread),
		"link " + dev.Name() + " type ud,UC", fmt.Sprintf("lqpn 1,%d-%d", a.QP.Number(), a.QP.Number()+2), "state INIT",
	}
	for _, filter := range filters {
		commands["res show qp "+filter] = "res show qp " + filter
	}
	for _, same := range []string{"link show " + dev.Name() + "/1", "resource show " + dev.Name(), "r s cq dev " + dev.Name() + " users 1-2", "res list mr -dd mrlen 1-99999 -d"} {
		commands[same] = same
	}
	for command, original := range commands {
		ours, theirs := jsonObjects(t, answer(t, "-jp -dd "+command)), rdmaObjects(t, original)
		for i := range min(len(ours), len(theirs)) {
			mendRdma(theirs[i], ours[i])
		}
		if diff := cmp.Diff(theirs, ours); diff != "" || len(ours) == 0 {
			t.Errorf("%s lists %d (-rdma +goverbs):\n%s", command, len(ours), diff)
		}
	}
	match(t, answer(t, fmt.Sprint("res qp pid ", os.Getpid())), fmt.Sprintf(`(?m)^DEVICE +PORT +LQPN (?s:.*)^%s +1 +%d +\d+ +RC +RTS .* %d +goverbs.test$`, dev.Name(), a.QP.Number(), os.Getpid()))
}

func TestDeviceAndPort(t *testing.T) {
	testenv.Guest(t)
	name := testenv.Device(t)
	for _, args := range []string{"devices -d ", "dev show ", "doctor -d ", "res qp -d ", "link show ", "stat show link "} {
		match(t, answer(t, args+name+"/1"), name)
		complaint(t, args+name+"/9", cli.ExitFailure, "has no port 9")
	}
	match(t, answer(t, "stat qp show -j link "+name+"/1 lqpn 1"), `^\[\]\n$`)
	complaint(t, "pingpong -d"+name+"/9", cli.ExitFailure, "port 9")
	complaint(t, "link del "+name+"/1", cli.ExitUsage, "whole device")
	mode := strings.Fields(program{testenv.Program(t, "rdma"), "sys"}.start(t).succeed(t))[1]
	match(t, answer(t, "-j sys show"), `"netns": "`+mode+`"`)
}

func TestStat(t *testing.T) {
	testenv.Guest(t)
	dev := rdmatest.Open(t)
	a, b := rdmatest.NewPair(t, dev, uverbs.QPConfig{Type: uverbs.RC})
	a.Send(t, uverbs.SendWR{Op: uverbs.OpWrite, Local: a.MR.Slice(0, 4096), Remote: b.MR.Remote()})
	a.Succeed(t)

	// The driver's counters are those of rdma(8), and the others those of sysfs.
	port := "/sys/class/infiniband/" + dev.Name() + "/ports/1/"
	ours := jsonObjects(t, answer(t, "stat --json -d "+dev.Name()))[0]
	want := jsonObject{"ifname": dev.Name(), "port": 1.0}
	if _, err := os.Stat(port + "hw_counters"); err == nil {
		want = rdmaObjects(t, "stat show link "+dev.Name()+"/1")[0]
	}
	want["ifindex"] = rdmaObjects(t, "dev show "+dev.Name())[0]["ifindex"]
	files, _ := os.ReadDir(port + "counters") // Soft-RoCE has none.
	for _, file := range files {
		text, _ := os.ReadFile(port + "counters/" + file.Name()) // An unreadable one is no number.
		if value, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64); err == nil {
			name, words := strings.CutSuffix(file.Name(), "_data")
			if words {
				name, value = name+"_bytes", value*4
			}
			want[name] = value
		}
	}
	if diff := cmp.Diff(want, ours); diff != "" || len(ours) < 10 {
		t.Errorf("%d fields (-want +got):\n%s", len(ours), diff)
	}

	if got := strings.Count(answer(t, "stat -w 10ms -n 2"), "PER SECOND"); got != 2 {
		t.Errorf("%d reports, want 2", got)
	}
	rates, _ := jsonObjects(t, answer(t, "stat -w 10ms -n 1 --json"))[0]["rates"].(jsonObject)
	if want := len(ours) - len([]string{"ifindex", "ifname", "port"}); len(rates) != want {
		t.Errorf("want %d rates: %v", want, rates)
	}
	match(t, answer(t, "stat qp --json"), `^\[\]\n$`)
}

func TestLinkAndMonitor(t *testing.T) {
	if testenv.Guest(t) != "rxe" {
		need.SoftRoCE.Skip(t)
	}
	ip := func(args string) {
		rdmatest.Check(t, exec.CommandContext(context.WithoutCancel(t.Context()), testenv.Program(t, "ip"), strings.Fields(args)...).Run())
	}
	ip("link add tool-spare up type dummy")
	defer ip("link del tool-spare")

	binary := program{testenv.Built(t, "goverbs")}
	var monitors []*process
	if testenv.KernelAtLeast(6, 12) {
		for _, args := range []string{"monitor", "monitor --json"} {
			monitor := binary.with(args).start(t)
			monitor.until(t, monitor.stderr.written.Load)
			monitors = append(monitors, monitor)
		}
	} else {
		complaint(t, "monitor", cli.ExitFailure, "need Linux 6.12")
	}

	const name, shown = "a\x1b[2J", `a\\x1b\[2J`
	answer(t, "link add "+name+" tool-spare")
	match(t, answer(t, "link"), shown+" +1 +ACTIVE +LINK_UP +tool-spare")
	holder := rdmatest.Must(uverbs.Open(name))(t)
	defer holder.Close()
	us := regexp.QuoteMeta(fmt.Sprintf("goverbs.test (pid %d)", os.Getpid()))
	complaint(t, "link del "+name, cli.ExitFailure, shown+" is held by "+us)

	deletion := binary.with("link del --wait " + name).start(t)
	deletion.until(t, deletion.stderr.written.Load)
	rdmatest.Check(t, holder.Close())
	deletion.expect(t, cli.ExitOK, "waiting for "+us+" to close "+shown)
	complaint(t, "link del "+name, cli.ExitFailure, "no such device")

	answer(t, "link add again type rxe netdev tool-spare")
	answer(t, "link del again")

	// Only the first event is sure to have been printed when the interrupt comes.
	for i, want := range []string{`^REGISTER +` + shown + `\n`, `^\{"event_type":"REGISTER","rdma_index":\d+,"rdma_dev":"a\\u001b\[2J"\}\n`}[:len(monitors)] {
		monitors[i].until(t, monitors[i].stdout.written.Load)
		rdmatest.Check(t, monitors[i].cmd.Process.Signal(os.Interrupt))
		match(t, monitors[i].succeed(t), want)
	}
}

func TestListingsNeedNoPrivilege(t *testing.T) {
	testenv.Guest(t)
	rdmatest.NewSide(t, rdmatest.Open(t), uverbs.QPConfig{Type: uverbs.RC})
	powerless := program{testenv.Program(t, "setpriv"), "--bounding-set=-all", "--inh-caps=-all", testenv.Built(t, "goverbs")}
	for _, region := range jsonObjects(t, powerless.with("res mr --json").start(t).succeed(t))[:1] {
		if region["mrlen"] != float64(rdmatest.RegionSize) || region["rkey"] != nil || region["lkey"] != nil {
			t.Errorf("want a length and no keys: %v", region)
		}
	}
	powerless.with("link add denied lo").start(t).expect(t, cli.ExitFailure, "CAP_NET_ADMIN")
}

func TestFutileDeletionBlamesNoProcess(t *testing.T) {
	software := testenv.Guest(t) == "rxe"
	name := rdmatest.Open(t).Name()
	for _, del := range []string{"link del ", "link del --wait "} {
		if software {
			powerless := program{testenv.Program(t, "setpriv"), "--bounding-set=-all", "--inh-caps=-all", testenv.Built(t, "goverbs")}
			powerless.with(del+name).start(t).expect(t, cli.ExitFailure, `^[^\n]*needs CAP_NET_ADMIN\n$`)
		} else {
			complaint(t, del+name, cli.ExitFailure, `^[^\n]*not a software device[^\n]*\n$`)
		}
	}
}

func TestBadListingUsage(t *testing.T) {
	for args, want := range map[string]string{
		"res ah":                  "want one of qp",
		"res qp cq":               "no filter \"cq\"; there are link, dev, port, lqpn",
		"res cq lqpn 1":           "no filter",
		"res qp lqpn":             "needs a value",
		"res qp lqpn 9-1":         "takes numbers and ranges",
		"res qp pid me":           "takes numbers and ranges",
		"res -d a qp link b":      "want one device",
		"stat qp mode":            "only shows counters",
		"dev -l":                  "take ifname from --json",
		"-d rxe0 res":             "put it after the command",
		"ibv_devinfo":             "goverbs devices --help",
		"stat show link a lqpn 1": "no filter",
		"link show a b":           "want show",
		"dev set a name b":        "want show",
		"sys set netns shared":    "want show",
		"res cq --all":            "goes with qp",
		"stat mr":                 "want qp",
		"stat -n 2":               "goes with --watch",
		"link add x":              "want add NAME INTERFACE",
		"link del":                "del NAME",
		"monitor now":             "no argument",
	} {
		complaint(t, args, cli.ExitUsage, want)
	}
}
