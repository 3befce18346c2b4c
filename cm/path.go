package cm

import (
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs"
)

func decodeAckTimeout(code uint8) time.Duration {
	if code == 0 {
		return uverbs.Forever
	}
	return ackTimeoutUnit << code
}

func decodePath(dev *uverbs.Device, attr abi.AHAttr) (uverbs.Path, error) {
	path := uverbs.Path{
		Port: int(attr.PortNum), LID: uverbs.LID(attr.DLID), ServiceLevel: attr.SL, PathBits: attr.SrcPathBits, StaticRate: uverbs.Rate(attr.StaticRate),
	}
	if attr.IsGlobal == 0 {
		return path, nil
	}
	grh := attr.GRH
	path.Global, path.GID = true, grh.DGID
	path.TrafficClass, path.FlowLabel, path.HopLimit = grh.TrafficClass, grh.FlowLabel, grh.HopLimit
	table, err := dev.GIDs(path.Port)
	if err != nil {
		return path, err
	}
	i := slices.IndexFunc(table, func(e uverbs.GIDEntry) bool { return e.Index == int(grh.SGIDIndex) })
	if i < 0 {
		return path, fmt.Errorf("%w: the source address has been removed from port %d", uverbs.ErrNoGID, path.Port)
	}
	path.Source = table[i]
	return path, nil
}
