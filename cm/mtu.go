package cm

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// A request dictates the path MTU, and the reply has no field for another. So a
// listener that carries less refuses, with this text as its private data, and a
// dialler of this package asks again. Other releases read it: do not reword it.
const mtuRefusal = "goverbs: path MTU %d is above this end's %d;"

// rejectBadMTU is how other stacks refuse an MTU. Linux's programs cannot send it.
const rejectBadMTU RejectReason = 26

const minMTU, maxMTU uverbs.MTU = 256, 4096

// decodeMTU converts from enum ib_mtu, in which 1 is the smallest.
func decodeMTU(code uint32) uverbs.MTU { return minMTU / 2 << code }

func encodeMTU(mtu uverbs.MTU) uint32 { return uint32(bits.Len(uint(mtu / minMTU))) }

func isMTU(mtu uverbs.MTU) bool { return mtu >= minMTU && mtu <= maxMTU && mtu&(mtu-1) == 0 }

// mtuLimit is the most that something at this end carries.
type mtuLimit struct {
	mtu  uverbs.MTU
	what string
}

func (l mtuLimit) and(other mtuLimit) mtuLimit {
	if other.mtu < l.mtu {
		return other
	}
	return l
}

func optionLimit(options Options) mtuLimit {
	return mtuLimit{cmp.Or(options.MTU, maxMTU), "Options.MTU"}
}

func portLimit(dev *uverbs.Device, number int) (mtuLimit, error) {
	port, err := dev.Port(number)
	return mtuLimit{port.MTU, fmt.Sprintf("port %d of %q", number, dev.Name())}, err
}

// interfaceLimit leaves room for RoCE's headers, as the kernel's iboe_get_mtu does.
func interfaceLimit(ifi net.Interface) mtuLimit {
	const headers = 96
	mtu := maxMTU
	for mtu > minMTU && int(mtu)+headers > ifi.MTU {
		mtu /= 2
	}
	return mtuLimit{mtu, fmt.Sprintf("interface %q, whose MTU is %d,", ifi.Name, ifi.MTU)}
}

// enforce refuses a request whose MTU is above the limit, and returns why.
func (l mtuLimit) enforce(request cmid.ID, asked uverbs.MTU) error {
	if asked <= l.mtu {
		return nil
	}
	// If this fails, the peer has gone.
	_ = request.Reject(fmt.Appendf(nil, mtuRefusal, asked, l.mtu))
	return fmt.Errorf("the peer asks for a path MTU of %d, but %s allows %d; give both ends' interfaces the same MTU: %w",
		asked, l.what, l.mtu, syscall.EMSGSIZE)
}

// counterOffer returns the MTU to try after a request has failed, or zero.
func counterOffer(asked uverbs.MTU, err error) uverbs.MTU {
	refusal, ok := errors.AsType[*RejectError](err)
	if !ok {
		return 0
	}
	var theirs uverbs.MTU
	if refusal.Reason == rejectBadMTU {
		theirs = asked / 2
	} else {
		// Any other text leaves theirs zero.
		_, _ = fmt.Sscanf(string(refusal.PrivateData), mtuRefusal, new(int), &theirs)
	}
	if theirs >= asked || !isMTU(theirs) {
		return 0
	}
	return theirs
}
