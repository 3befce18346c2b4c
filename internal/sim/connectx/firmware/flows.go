package firmware

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// The inputs of the commands on flow tables, their groups and their entries.
var (
	flowTableType = ifc.Bits(0x80, 8)
	flowTable     = ifc.Bits(0xa8, 24)

	tableForwardsMisses = ifc.Bits(0xc4, 4)
	tableLevel          = ifc.Bits(0xc8, 8)
	tableMiss           = ifc.Bits(0xe8, 24)

	groupNumber   = ifc.Bits(0xc0, 32)
	groupFirst    = ifc.Bits(0xe0, 32)
	groupLast     = ifc.Bits(0x120, 32)
	groupCriteria = ifc.Bits(0x1f8, 8)
	groupMask     = ifc.Bits(0x200, 0x200)

	entryIndex        = ifc.Bits(0x100, 32)
	entryGroup        = ifc.Bits(0x220, 32)
	entryTag          = ifc.Bits(0x248, 24)
	entryAction       = ifc.Bits(0x270, 16)
	entryDestinations = ifc.Bits(0x288, 24)
	entryValue        = ifc.Bits(0x400, 0x200)
	entryList         = ifc.Tail(0x1a00)

	destinationType   = ifc.Bits(0, 8)
	destinationNumber = ifc.Bits(8, 24)
)

// flowGroup is a range of a table's entries that share a mask.
type flowGroup struct {
	table, first, last uint32
	mask               engine.Headers
}

func missTable(r request) uint32 {
	if tableForwardsMisses.Bool(r.in) {
		return tableMiss.Uint32(r.in)
	}
	return 0
}

// createFlowTable knows only the tables of received frames, whose type is zero.
func (f *Firmware) createFlowTable(r request) error {
	if flowTableType.Bool(r.in) {
		return engine.ErrParameter
	}
	return r.created(f.device.CreateFlowTable(tableLevel.Int(r.in), missTable(r)))
}

func (f *Firmware) modifyFlowTable(r request) error {
	return f.device.SetMissTable(flowTable.Uint32(r.in), missTable(r))
}

// setRootTable is told by the modifier to leave none, before the last table is destroyed.
func (f *Firmware) setRootTable(r request) error {
	if inModifier.Bool(r.in) {
		return nil
	}
	return f.device.SetRootTable(flowTable.Uint32(r.in))
}

func (f *Firmware) destroyFlowTable(r request) error {
	return f.device.DestroyFlowTable(flowTable.Uint32(r.in))
}

func (f *Firmware) createFlowGroup(r request) error {
	const outerHeaders = 1
	g := flowGroup{table: flowTable.Uint32(r.in), first: groupFirst.Uint32(r.in), last: groupLast.Uint32(r.in)}
	switch groupCriteria.Get(r.in) {
	case 0:
	case outerHeaders:
		g.mask = engine.Headers(groupMask.Bytes(r.in))
	default:
		return fmt.Errorf("%w: only outer headers are matched", engine.ErrParameter)
	}
	number := f.nextID()
	f.flowGroups[number] = g
	return r.created(number, nil)
}

func (f *Firmware) destroyFlowGroup(r request) error {
	delete(f.flowGroups, groupNumber.Uint32(r.in))
	return nil
}

func (f *Firmware) setFlowEntry(r request) error {
	const drop, forward, destinationSize = 0x2, 0x4, 8
	table, index := flowTable.Uint32(r.in), entryIndex.Uint32(r.in)
	g, ok := f.flowGroups[entryGroup.Uint32(r.in)]
	if !ok || g.table != table || index < g.first || index > g.last {
		return fmt.Errorf("%w: entry %d is outside its group", engine.ErrParameter, index)
	}
	action, count, list := entryAction.Get(r.in), entryDestinations.Int(r.in), entryList.Bytes(r.in)
	if action != drop && action != forward || count*destinationSize > len(list) {
		return fmt.Errorf("%w: action %#x with %d destinations", engine.ErrParameter, action, count)
	}
	rule := engine.Rule{Value: engine.Headers(entryValue.Bytes(r.in)), Mask: g.mask, Tag: entryTag.Uint32(r.in)}
	for i := 0; i < count && action == forward; i++ {
		if err := f.addDestination(&rule, list[i*destinationSize:]); err != nil {
			return err
		}
	}
	return f.device.SetRule(table, index, rule)
}

func (f *Firmware) addDestination(rule *engine.Rule, destination []byte) error {
	const toTable, toTIR = 1, 2
	kind, number := destinationType.Get(destination), destinationNumber.Uint32(destination)
	switch receiver, known := f.receivers[number]; {
	case kind == toTable:
		rule.Tables = append(rule.Tables, number)
	case kind == toTIR && known:
		rule.Receivers = append(rule.Receivers, receiver)
	default:
		return fmt.Errorf("%w: destination %#x of type %d", engine.ErrNoObject, number, kind)
	}
	return nil
}

func (f *Firmware) deleteFlowEntry(r request) error {
	return f.device.DeleteRule(flowTable.Uint32(r.in), entryIndex.Uint32(r.in))
}
