package doctor

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
)

type check string

const (
	checkModules  check = "modules"
	checkNetlink  check = "netlink"
	checkDevices  check = "devices"
	checkCM       check = "rdma_cm"
	checkNode     check = "node"
	checkProvider check = "provider"
	checkMemlock  check = "memlock"
	checkPort     check = "port"
	checkGID      check = "gid"
	checkAddress  check = "address"
	checkMapper   check = "iwpmd"
	checkMTU      check = "mtu"
	checkLoopback check = "loopback"
	checkConnect  check = "connect"
)

type status string

const (
	statusOK status = "ok"
	// A warning stops some programs, or slows them down.
	statusWarning status = "warning"
	// A problem is a fault that must be mended. It ends its subject's examination.
	statusProblem status = "problem"
)

// subject is a port, or a device, or if zero the machine.
type subject struct {
	Device string `json:"ifname,omitempty"`
	Port   int    `json:"port,omitempty"`
}

func (s subject) String() string {
	if s.Port == 0 {
		return s.Device
	}
	return fmt.Sprintf("%s/%d", s.Device, s.Port)
}

// verdict is the outcome of one check, or zero if the check does not apply.
type verdict struct {
	Status  status `json:"status"`
	Message string `json:"message"`
	// Fix holds shell commands for root to run in order.
	Fix []string `json:"fix,omitempty"`
}

func okf(format string, args ...any) verdict {
	return verdict{Status: statusOK, Message: fmt.Sprintf(format, args...)}
}

func warningf(format string, args ...any) verdict {
	return verdict{Status: statusWarning, Message: fmt.Sprintf(format, args...)}
}

func problemf(format string, args ...any) verdict {
	return verdict{Status: statusProblem, Message: fmt.Sprintf(format, args...)}
}

func (v verdict) fixedBy(commands ...string) verdict {
	v.Fix = commands
	return v
}

func (v verdict) isProblem() bool { return v.Status == statusProblem }

type finding struct {
	Check check `json:"check"`
	subject
	verdict
}

func (e *exam) note(s subject, c check, v verdict) {
	if v.Status != "" {
		e.findings = append(e.findings, finding{c, s, v})
	}
}

// working names the ports that moved data, and have no problem.
func (e *exam) working() (ports []string) {
	for _, f := range e.findings {
		broken := func(other finding) bool { return other.subject == f.subject && other.isProblem() }
		if f.Check == checkLoopback && !slices.ContainsFunc(e.findings, broken) {
			ports = append(ports, f.String())
		}
	}
	return ports
}

func (e *exam) print(w io.Writer, format listing.Format) error {
	if format.JSON {
		return listing.JSON(w, e.findings)
	}
	const blank = " "
	prompt := "fix: "
	if os.Geteuid() != 0 {
		prompt += "sudo "
	}
	var rows [][]string
	for _, f := range e.findings {
		rows = append(rows, []string{string(f.Status), f.String(), string(f.Check), f.Message})
		for _, command := range f.Fix {
			rows = append(rows, []string{blank, blank, blank, prompt + command})
		}
	}
	if ports := e.working(); len(ports) > 0 {
		rows = append(rows, nil, []string{"RDMA works on " + strings.Join(ports, ", ") + "."})
	}
	return listing.Table(w, "", rows)
}

var plainWord = regexp.MustCompile(`^[\w./-]+$`)

// quote makes a name one word of a shell command. An interface's may hold ; and $.
func quote(name string) string {
	if plainWord.MatchString(name) {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}
