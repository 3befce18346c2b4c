package remote

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

const debugfs = "/sys/kernel/debug"

// calls lets one call at a time use the debugfs files, which hold its state.
var calls sync.Mutex

// Model is one modelled adapter. Only one process may use it at a time.
type Model struct {
	dir string
}

// Open finds the adapter behind an RDMA device, such as mlx5_0, and mounts
// debugfs if need be.
func Open(device string) (*Model, error) {
	class := filepath.Join("/sys/class/infiniband", device)
	if board, err := os.ReadFile(filepath.Join(class, "board_id")); err != nil || string(board) != BoardID+"\n" {
		return nil, fmt.Errorf("%s is not the ConnectX model: %w", device, errors.ErrUnsupported)
	}
	function, err := os.Readlink(filepath.Join(class, "device"))
	if err != nil {
		return nil, err
	}
	m := &Model{filepath.Join(debugfs, "mlx5", filepath.Base(function), "cmd")}
	if _, err := os.Stat(m.dir); err != nil {
		if err := mountDebugfs(); err != nil {
			return nil, fmt.Errorf("mount debugfs: %w", err)
		}
	}
	return m, nil
}

// Start begins a new recording.
func (m *Model) Start() error {
	_, err := m.call(request{Start: true})
	return err
}

// Stop ends the recording and returns it, oldest record first.
func (m *Model) Stop() ([]record.Record, error) {
	resp, err := m.call(request{Stop: true})
	return resp.Records, err
}

// Traffic counts bus transactions.
type Traffic = engine.Traffic

// Traffic returns the adapter's totals since the guest started.
func (m *Model) Traffic() (Traffic, error) {
	resp, err := m.call(request{})
	return resp.Traffic, err
}

// SetLink takes a port's link down or up. The kernel hears of it a moment later.
func (m *Model) SetLink(port int, up bool) error {
	_, err := m.call(request{Link: &link{port, up}})
	return err
}

// Mischief says which of the next messages to lose or corrupt.
type Mischief = engine.Mischief

// SetMischief applies to what this adapter's user QPs send from now on. The
// zero value ends it.
func (m *Model) SetMischief(mischief Mischief) error {
	_, err := m.call(request{Mischief: &mischief})
	return err
}

func (m *Model) call(req request) (resp response, err error) {
	// debugfs takes the length of an answer in 16 bits.
	const firstPart, largestPart = 256, 60 << 10
	body, err := json.Marshal(req)
	if err != nil {
		return resp, err
	}
	calls.Lock()
	defer calls.Unlock()
	answer, left, err := m.exchange(body, firstPart)
	for err == nil && left > 0 {
		var part []byte
		part, left, err = m.exchange(nil, min(left, largestPart))
		answer = append(answer, part...)
	}
	if err != nil {
		return resp, fmt.Errorf("call the ConnectX model: %w", err)
	}
	if err := json.Unmarshal(answer, &resp); err != nil {
		return resp, fmt.Errorf("decode the ConnectX model's answer: %w", err)
	}
	if resp.Err != "" {
		return resp, errors.New("ConnectX model: " + resp.Err)
	}
	return resp, nil
}

// exchange runs one command. It returns up to room bytes of the answer, and
// how many more there are.
func (m *Model) exchange(body []byte, room int) (part []byte, left int, err error) {
	in := make([]byte, headerSize)
	binary.BigEndian.PutUint16(in, opcodeNOP)
	binary.BigEndian.PutUint16(in[modifierAt:], Modifier)
	for _, file := range []struct {
		name string
		data []byte
	}{
		{"in", append(in, body...)},
		{"out_len", []byte(strconv.Itoa(headerSize + room))},
		{"run", []byte("go")},
	} {
		if err := os.WriteFile(filepath.Join(m.dir, file.name), file.data, 0); err != nil {
			return nil, 0, err
		}
	}
	out, err := os.ReadFile(filepath.Join(m.dir, "out"))
	if err != nil {
		return nil, 0, err
	}
	if len(out) != headerSize+room {
		return nil, 0, fmt.Errorf("an answer of %d bytes, not %d", len(out), headerSize+room)
	}
	length := int(binary.BigEndian.Uint32(out[lengthAt:]))
	part = out[headerSize:][:min(length, room)]
	return part, length - len(part), nil
}
