package pci

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

// The protocol of QEMU's x-pci-proxy-dev: include/hw/remote/mpqemu-link.h.
// QEMU starts every exchange, and everything is in the host's byte order.

type command uint32

const (
	cmdMemoryMap command = iota
	cmdReply
	cmdConfigWrite
	cmdConfigRead
	cmdBARWrite
	cmdBARRead
	cmdIRQFiles
	cmdReset
)

const (
	maxFiles = 8
	irqFiles = 2
)

type header struct {
	Command command
	_       uint32
	Size    uint64
}

type configAccess struct {
	Offset, Value, Size uint32
}

type barAccess struct {
	Address, Value uint64
	Size           uint32
	_              uint32
}

type reply struct {
	Header header
	Value  uint64
}

// proxyArgs returns the QEMU arguments that add a function served on a descriptor.
func proxyArgs(fd int) []string {
	return []string{"-device", fmt.Sprintf("x-pci-proxy-dev,id=proxy%d,fd=%[1]d", fd)}
}

// serve answers QEMU on the socket that it was given as in [proxyArgs], and
// keeps ram current. It returns nil when QEMU has gone.
func (f *Function) serve(conn *net.UnixConn, device Device, ram *RAM) error {
	p := &proxy{Function: f, device: device, ram: ram, conn: conn, control: make([]byte, unix.CmsgSpace(4*maxFiles))}
	p.in = bufio.NewReader(p)
	defer func() { closeAll(p.files) }()
	for {
		err := p.exchange()
		if disconnected(err) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("PCI proxy: %w", err)
		}
	}
}

// disconnected reports whether err only says that QEMU has gone.
func disconnected(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

type proxy struct {
	*Function
	device  Device
	ram     *RAM
	conn    *net.UnixConn
	in      *bufio.Reader
	control []byte
	files   []int // received, and not yet claimed by a message
}

// Read feeds p.in, and sets aside the descriptors that come with the bytes.
func (p *proxy) Read(b []byte) (int, error) {
	n, controlSize, _, _, err := p.conn.ReadMsgUnix(b, p.control)
	if err != nil {
		return 0, err
	}
	messages, err := unix.ParseSocketControlMessage(p.control[:controlSize])
	for i := range messages {
		fds, rightsErr := unix.ParseUnixRights(&messages[i])
		p.files, err = append(p.files, fds...), errors.Join(err, rightsErr)
	}
	return n, err
}

func (p *proxy) claimFiles(n int) ([]int, error) {
	if n > len(p.files) {
		return nil, fmt.Errorf("a message came with %d descriptors, not %d", len(p.files), n)
	}
	fds := p.files[:n:n]
	p.files = p.files[n:]
	return fds, nil
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd) // nothing was written that Close could lose
	}
}

func payload[T configAccess | barAccess | memoryMap](p *proxy, h header) (v T, err error) {
	if h.Size != uint64(binary.Size(v)) {
		return v, fmt.Errorf("command %d has %d bytes, not %d", h.Command, h.Size, binary.Size(v))
	}
	err = binary.Read(p.in, binary.NativeEndian, &v)
	return v, err
}

func (p *proxy) exchange() error {
	var h header
	if err := binary.Read(p.in, binary.NativeEndian, &h); err != nil {
		return err
	}
	var value uint64
	var err error
	switch h.Command {
	case cmdMemoryMap:
		return p.mapMemory(h)
	case cmdIRQFiles: // for INTx, which is not used
		fds, err := p.claimFiles(irqFiles)
		closeAll(fds)
		return err
	case cmdConfigRead, cmdConfigWrite:
		value, err = p.accessConfig(h)
	case cmdBARRead, cmdBARWrite:
		value, err = p.accessBAR(h)
	case cmdReset:
		p.reset()
		p.device.Reset()
	default:
		err = fmt.Errorf("unknown command %d", h.Command)
	}
	if err != nil {
		return err
	}
	return binary.Write(p.conn, binary.NativeEndian, reply{header{Command: cmdReply, Size: uint64(binary.Size(value))}, value})
}

func (p *proxy) mapMemory(h header) error {
	m, err := payload[memoryMap](p, h)
	if err != nil {
		return err
	}
	fds, err := p.claimFiles(slices.Index(append(m.Sizes[:], 0), 0))
	if err != nil {
		return err
	}
	defer closeAll(fds)
	return p.ram.replace(m, fds)
}

// access turns a value into bytes on the bus, which is little-endian, lets do
// read or write them, and returns what they hold afterwards.
func access(value uint64, size uint32, write bool, do func(data []byte)) (uint64, error) {
	var data [8]byte
	if size > uint32(len(data)) {
		return 0, fmt.Errorf("an access of %d bytes", size)
	}
	if write {
		le.PutUint64(data[:], value)
	}
	do(data[:size])
	return le.Uint64(data[:]), nil
}

func (p *proxy) accessConfig(h header) (uint64, error) {
	a, err := payload[configAccess](p, h)
	if err != nil {
		return 0, err
	}
	write := h.Command == cmdConfigWrite
	return access(uint64(a.Value), a.Size, write, func(data []byte) {
		if write {
			p.writeConfig(int(a.Offset), data)
		} else {
			p.readConfig(int(a.Offset), data)
		}
	})
}

func (p *proxy) accessBAR(h header) (uint64, error) {
	a, err := payload[barAccess](p, h)
	if err != nil {
		return 0, err
	}
	bar, offset, ok := p.decode(a.Address)
	if !ok {
		return 0, fmt.Errorf("an access at %#x, which is in no BAR", a.Address)
	}
	write := h.Command == cmdBARWrite
	return access(a.Value, a.Size, write, func(data []byte) {
		switch {
		case bar == 0 && p.accessTable(offset, data, write):
		case write:
			p.device.BARs[bar].Write(offset, data)
		default:
			p.device.BARs[bar].Read(offset, data)
		}
	})
}
