package firmware

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

const (
	logCommandSlots = 5
	logCommandSize  = 6
	mailboxSize     = 576
	// maxCommand is above the page list of the largest queue or region.
	maxCommand = 64 << 20
)

// struct mlx5_cmd_layout and struct mlx5_cmd_prot_block.
var (
	slotInLength   = ifc.Octets(4, 4)
	slotInMailbox  = ifc.Octets(8, 8)
	slotIn         = ifc.Octets(16, 16)
	slotOut        = ifc.Octets(32, 16)
	slotOutMailbox = ifc.Octets(48, 8)
	slotOutLength  = ifc.Octets(56, 4)
	slotStatus     = ifc.Octets(63, 1) // zero gives the slot back, delivered

	mailboxData = ifc.Octets(0, 512)
	mailboxNext = ifc.Octets(560, 8)
)

// runSlot executes the command in a slot of the command queue.
func (f *Firmware) runSlot(number int) {
	slot := f.config.Memory.Slice(f.commandQueue+uint64(number)<<logCommandSize, 1<<logCommandSize)
	if slot == nil || max(slotInLength.Get(slot), slotOutLength.Get(slot)) > maxCommand {
		f.config.Fault(fmt.Errorf("command slot %d is outside memory, or its command is too long", number))
		return
	}
	entry := [1 << logCommandSize]byte(slot)
	in, out := make([]byte, slotInLength.Int(slot)), make([]byte, slotOutLength.Int(slot))
	n := copy(in, slotIn.Bytes(slot))
	f.eachMailbox(slotInMailbox.Get(slot), in[n:], func(part, box []byte) { copy(part, box) })

	// The driver polls for the commands that create and destroy its command
	// EQ, and an event for either would complete it twice.
	listening := f.events.wants(eventCommand)
	f.execute(in, out)

	n = copy(slotOut.Bytes(entry[:]), out)
	f.eachMailbox(slotOutMailbox.Get(slot), out[n:], func(part, box []byte) { copy(box, part) })
	slotStatus.Set(entry[:], 0)
	engine.Publish(slot, entry[:])
	if listening {
		f.events.commandDone(number)
	}
}

// eachMailbox pairs the parts of a message with the chain of mailboxes at an address.
func (f *Firmware) eachMailbox(address uint64, message []byte, visit func(part, box []byte)) {
	for len(message) > 0 {
		box := f.config.Memory.Slice(address, mailboxSize)
		if box == nil {
			f.config.Fault(fmt.Errorf("command mailbox at %#x is outside memory", address))
			return
		}
		n := min(len(message), mailboxData.End())
		visit(message[:n], mailboxData.Bytes(box))
		message, address = message[n:], mailboxNext.Get(box)
	}
}
