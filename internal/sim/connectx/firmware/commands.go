package firmware

import (
	"errors"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
)

// The authority for commands is include/linux/mlx5/mlx5_ifc.h.

// What most commands have in common.
var (
	inOpcode   = ifc.Bits(0x0, 16)
	inModifier = ifc.Bits(0x30, 16)
	inObject   = ifc.Bits(0x48, 24)
	inPages    = ifc.Tail(0x880)
	outStatus  = ifc.Bits(0x0, 8)
	outObject  = ifc.Bits(0x48, 24)
)

// Sizes of inputs and outputs, in bytes.
const (
	short       = 0x10
	withContext = 0x110
)

// request is a command being executed. Its input and output are at least as
// long as the command's table entry says.
type request struct {
	name    string
	in, out []byte
}

func (r request) object() uint32 { return inObject.Uint32(r.in) }

// created answers with a new object's number.
func (r request) created(number uint32, err error) error {
	outObject.Set(r.out, uint64(number))
	return err
}

type command struct {
	name    string
	in, out int
	run     func(*Firmware, request) error
}

var commands = map[uint16]command{
	0x100: {"QUERY_HCA_CAP", short, short + capabilitiesSize, (*Firmware).queryCapabilities},
	0x101: {"QUERY_ADAPTER", short, withContext, (*Firmware).queryAdapter},
	0x102: accepted("INIT_HCA"),
	0x103: accepted("TEARDOWN_HCA"),
	0x104: accepted("ENABLE_HCA"),
	0x105: {"DISABLE_HCA", short, outStatus.End(), (*Firmware).disable},
	0x107: accepted("QUERY_PAGES"), // the model needs none
	0x108: accepted("MANAGE_PAGES"),
	0x109: {"SET_HCA_CAP", short + capabilitiesSize, short, (*Firmware).setCapabilities},
	0x10a: {"QUERY_ISSI", short, issiSupported.End(), (*Firmware).queryISSI},
	0x10b: accepted("SET_ISSI"),
	0x80d: {"NOP", short, short, (*Firmware).nop},

	0x200: {"CREATE_MKEY", withContext, short, (*Firmware).createMKey},
	0x201: {"QUERY_MKEY", short, withContext, (*Firmware).queryMKey},
	0x202: destroys("DESTROY_MKEY", func(d *engine.Device, index uint32) error { return d.DestroyMKey(index << variantBits) }),
	0x203: {"QUERY_SPECIAL_CONTEXTS", short, nullKey.End(), (*Firmware).querySpecialKeys},
	0x204: {"PAGE_FAULT_RESUME", short, short, (*Firmware).resumePageFault},
	0x301: {"CREATE_EQ", withContext, short, (*Firmware).createEQ},
	0x302: {"DESTROY_EQ", short, short, (*Firmware).destroyEQ},
	0x400: {"CREATE_CQ", withContext, short, (*Firmware).createCQ},
	0x401: destroys("DESTROY_CQ", (*engine.Device).DestroyCQ),
	0x403: {"MODIFY_CQ", withContext, short, (*Firmware).modifyCQ},
	0x800: {"ALLOC_PD", short, short, (*Firmware).allocPD},
	0x801: {"DEALLOC_PD", short, short, (*Firmware).deallocPD},
	0x802: {"ALLOC_UAR", short, short, func(f *Firmware, r request) error { return r.created(f.device.AllocUAR()) }},
	0x803: destroys("DEALLOC_UAR", (*engine.Device).FreeUAR),
	0xa04: {"CREATE_UCTX", short, short, (*Firmware).createUser},
	0xa06: accepted("DESTROY_UCTX"),

	0x500: {"CREATE_QP", withContext, short, (*Firmware).createQP},
	0x501: {"DESTROY_QP", short, short, (*Firmware).destroyQP},
	0x502: modifies("RST2INIT_QP", engine.ResetToInit),
	0x503: modifies("INIT2RTR_QP", engine.InitToRTR),
	0x504: modifies("RTR2RTS_QP", engine.RTRToRTS),
	0x505: modifies("RTS2RTS_QP", engine.RTSToRTS),
	0x506: modifies("SQERR2RTS_QP", engine.SendErrorToRTS),
	0x507: stops("2ERR_QP", engine.ToError),
	0x50a: stops("2RST_QP", engine.ToReset),
	0x50b: {"QUERY_QP", short, withContext, (*Firmware).queryQP},
	0x50e: modifies("INIT2INIT_QP", engine.InitToInit),
	0x806: {"ATTACH_TO_MCG", groupGID.End(), short, (*Firmware).join},
	0x807: {"DETACH_FROM_MCG", groupGID.End(), short, (*Firmware).leave},

	0x90c: {"CREATE_RMP", withContext, short, (*Firmware).createSRQ},
	0x90d: {"MODIFY_RMP", withContext, short, (*Firmware).modifySRQ},
	0x90e: {"DESTROY_RMP", short, short, (*Firmware).destroySRQ},
	0x90f: {"QUERY_RMP", short, withContext, (*Firmware).querySRQ},

	0x50d: accepted("MAD_IFC"),
	0x750: {"QUERY_VPORT_STATE", short, short, (*Firmware).queryLink},
	0x754: {"QUERY_NIC_VPORT_CONTEXT", short, withContext, (*Firmware).queryEthernetPort},
	0x755: accepted("MODIFY_NIC_VPORT_CONTEXT"),
	0x761: {"SET_ROCE_ADDRESS", roceVersion.End(), short, (*Firmware).setRoCEAddress},
	0x762: {"QUERY_HCA_VPORT_CONTEXT", short, withContext, (*Firmware).queryInfiniBandPort},
	0x763: accepted("MODIFY_HCA_VPORT_CONTEXT"),
	0x764: {"QUERY_HCA_VPORT_GID", short, tableGID.End(), (*Firmware).queryGID},
	0x765: {"QUERY_HCA_VPORT_PKEY", short, tablePKey.End(), (*Firmware).queryPKey},
	0x770: accepted("QUERY_VPORT_COUNTER"),
	0x771: {"ALLOC_Q_COUNTER", short, short, func(_ *Firmware, r request) error { return r.created(1, nil) }},
	0x772: accepted("DEALLOC_Q_COUNTER"),
	0x773: accepted("QUERY_Q_COUNTER"),
	0x805: {"ACCESS_REG", short, short, (*Firmware).accessRegister},

	0x705: {"CREATE_XRC_SRQ", withContext, short, (*Firmware).createXRCSRQ},
	0x706: {"DESTROY_XRC_SRQ", short, short, (*Firmware).destroySRQ},
	0x707: {"QUERY_XRC_SRQ", short, withContext, (*Firmware).queryXRCSRQ},
	0x708: {"ARM_XRC_SRQ", short, short, (*Firmware).armXRCSRQ},
	0x80e: {"ALLOC_XRCD", short, short, func(f *Firmware, r request) error { return r.created(f.device.AllocXRCD()) }},
	0x80f: destroys("DEALLOC_XRCD", (*engine.Device).FreeXRCD),

	0x710: {"CREATE_DCT", dctContext.End(), short, (*Firmware).createDCT},
	0x711: {"DESTROY_DCT", short, short, (*Firmware).destroyDCT},
	0x712: destroys("DRAIN_DCT", (*engine.Device).DrainDCT),
	0x713: {"QUERY_DCT", short, dctContext.End(), (*Firmware).queryDCT},

	// Raw packet QPs, and the network interface that RoCE needs.
	0x816: numbered("ALLOC_TRANSPORT_DOMAIN"),
	0x817: accepted("DEALLOC_TRANSPORT_DOMAIN"),
	0x829: accepted("SET_L2_TABLE_ENTRY"),
	0x82b: accepted("DELETE_L2_TABLE_ENTRY"),
	0x900: {"CREATE_TIR", withContext, short, (*Firmware).createTIR},
	0x901: accepted("MODIFY_TIR"),
	0x902: {"DESTROY_TIR", short, short, (*Firmware).destroyTIR},
	0x904: {"CREATE_SQ", withContext, short, (*Firmware).createSendQueue},
	0x905: {"MODIFY_SQ", withContext, short, (*Firmware).modifyFrameQueue},
	0x906: destroys("DESTROY_SQ", (*engine.Device).DestroyQP),
	0x907: {"QUERY_SQ", short, withContext, (*Firmware).queryFrameQueue},
	0x908: {"CREATE_RQ", withContext, short, (*Firmware).createReceiveQueue},
	0x909: {"MODIFY_RQ", withContext, short, (*Firmware).modifyFrameQueue},
	0x90a: destroys("DESTROY_RQ", (*engine.Device).DestroyQP),
	0x90b: {"QUERY_RQ", short, withContext, (*Firmware).queryFrameQueue},
	0x912: {"CREATE_TIS", interfaceDomain.End(), short, (*Firmware).createTIS},
	0x913: accepted("MODIFY_TIS"),
	0x914: {"DESTROY_TIS", short, short, (*Firmware).destroyTIS},
	0x916: numbered("CREATE_RQT"),
	0x917: accepted("MODIFY_RQT"),
	0x918: accepted("DESTROY_RQT"),
	0x92f: {"SET_FLOW_TABLE_ROOT", flowTable.End(), short, (*Firmware).setRootTable},
	0x930: {"CREATE_FLOW_TABLE", tableMiss.End(), short, (*Firmware).createFlowTable},
	0x931: {"DESTROY_FLOW_TABLE", flowTable.End(), short, (*Firmware).destroyFlowTable},
	0x933: {"CREATE_FLOW_GROUP", groupMask.End(), short, (*Firmware).createFlowGroup},
	0x934: {"DESTROY_FLOW_GROUP", groupNumber.End(), short, (*Firmware).destroyFlowGroup},
	0x936: {"SET_FLOW_TABLE_ENTRY", entryList.Start(), short, (*Firmware).setFlowEntry},
	0x938: {"DELETE_FLOW_TABLE_ENTRY", entryIndex.End(), short, (*Firmware).deleteFlowEntry},
	0x93c: {"MODIFY_FLOW_TABLE", tableMiss.End(), short, (*Firmware).modifyFlowTable},
}

// accepted is a command that changes nothing in the model, and answers with zeros.
func accepted(name string) command {
	return command{name, inModifier.End(), outStatus.End(), func(*Firmware, request) error { return nil }}
}

// numbered creates an object of which the model needs only the number.
func numbered(name string) command {
	return command{name, short, short, func(f *Firmware, r request) error { return r.created(f.nextID(), nil) }}
}

func (f *Firmware) nextID() uint32 {
	f.lastID = f.lastID%(1<<outObject.Width-1) + 1
	return f.lastID
}

// createUser numbers user contexts apart, since a command has only 16 bits for one.
// The highest number stands for all of them.
func (f *Firmware) createUser(r request) error {
	f.lastUser = f.lastUser%(1<<inUser.Width-2) + 1
	return r.created(f.lastUser, nil)
}

func destroys(name string, destroy func(*engine.Device, uint32) error) command {
	return command{name, short, short, func(f *Firmware, r request) error { return destroy(f.device, r.object()) }}
}

var (
	errOpcode       = errors.New("unknown opcode")
	errInputLength  = errors.New("input too short")
	errOutputLength = errors.New("output too short")
)

// statuses are MLX5_CMD_STAT_* in include/linux/mlx5/device.h.
var statuses = map[error]uint64{
	errOpcode:           0x02,
	engine.ErrParameter: 0x03,
	engine.ErrNoObject:  0x05,
	engine.ErrLimit:     0x08,
	engine.ErrInUse:     0x09,
	engine.ErrState:     0x10,
	engine.ErrTooSmall:  0x40,
	errInputLength:      0x50,
	errOutputLength:     0x51,
}

const statusInternalError = 0x01

func (f *Firmware) execute(in, out []byte) {
	err := f.dispatch(in, out)
	if err == nil || len(out) == 0 {
		return
	}
	clear(out)
	outStatus.Set(out, statusInternalError)
	for cause, status := range statuses {
		if errors.Is(err, cause) {
			outStatus.Set(out, status)
		}
	}
}

func (f *Firmware) dispatch(in, out []byte) error {
	if len(in) < inOpcode.End() {
		return errInputLength
	}
	c, ok := commands[uint16(inOpcode.Get(in))]
	switch {
	case !ok:
		return errOpcode
	case len(in) < c.in:
		return errInputLength
	case len(out) < c.out:
		return errOutputLength
	}
	return c.run(f, request{c.name, in, out})
}

func (f *Firmware) nop(r request) error {
	if inModifier.Get(r.in) != remote.Modifier {
		return nil
	}
	return f.tests.Serve(f.device, r.in, r.out)
}

func (f *Firmware) disable(request) error {
	queue := f.commandQueue
	f.Reset()
	f.commandQueue = queue
	return nil
}

// record logs a command with the context that it carries, if any. The first
// fields come from outside the context.
func (f *Firmware) record(r request, layout *ifc.Layout, context []byte, first ...record.Field) {
	if !f.device.Log.Active() {
		return
	}
	if layout != nil {
		first = append(first, layout.Describe(context)...)
	}
	f.device.Log.Add(&record.Record{Kind: record.Command, Name: r.name, Fields: first})
}

func objectField(name string, number uint32) record.Field {
	return record.Field{Name: name, Value: uint64(number), Class: record.Object}
}
