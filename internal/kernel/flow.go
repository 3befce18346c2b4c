package kernel

import (
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
)

// Layer is a header that a flow rule can match: enum ib_flow_spec_type.
type Layer uint32

// The layers.
const (
	LayerEthernet Layer = 0x20
	LayerIPv4     Layer = 0x30
	LayerIPv6     Layer = 0x31
	LayerTCP      Layer = 0x40
	LayerUDP      Layer = 0x41
)

// Match is what a rule asks of one layer.
type Match []byte

// NewMatch matches the headers that equal value in the bits of mask.
func NewMatch[Filter any](layer Layer, value, mask Filter) Match {
	header := abi.FlowSpecHdr{Type: uint32(layer), Size: uint16(abi.Size[abi.FlowSpecHdr]() + 2*abi.Size[Filter]())}
	return slices.Concat(abi.Bytes(&header), abi.Bytes(&value), abi.Bytes(&mask))
}

// CreateFlow steers to a QP the frames that pass all the matches.
func (c *Context) CreateFlow(qp Handle, port uint8, priority uint16, matches []Match) (Handle, error) {
	specs := slices.Concat(matches...)
	request := abi.CreateFlow{
		QPHandle: uint32(qp), FlowAttr: abi.FlowAttr{Size: uint16(len(specs)), Priority: priority, NumOfSpecs: uint8(len(matches)), Port: port},
	}
	var response abi.CreateFlowResp
	err := c.write(abi.IB_USER_VERBS_CMD_FLAG_EXTENDED|abi.IB_USER_VERBS_EX_CMD_CREATE_FLOW,
		slices.Concat(abi.Bytes(&request), specs), abi.Bytes(&response), DriverData{})
	return Handle(response.FlowHandle), err
}

// DestroyFlow undoes CreateFlow.
func (c *Context) DestroyFlow(flow Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_FLOW, abi.UVERBS_METHOD_FLOW_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_FLOW_HANDLE, flow))
}
