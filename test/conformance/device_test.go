package conformance

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// Other tests skip what a device lacks. This one keeps a guest's device, or a
// simulated one, from losing a feature, and with it those tests, unnoticed.
func TestGuestProfile(t *testing.T) {
	const (
		classic = uverbs.FeatureRC | uverbs.FeatureUC | uverbs.FeatureUD | uverbs.FeatureConnect | uverbs.FeatureImmediate |
			uverbs.FeatureIOVA | uverbs.FeatureResize | uverbs.FeatureSolicited | uverbs.FeatureOverrun
		efa      = uverbs.FeatureUD | uverbs.FeatureImmediate | uverbs.FeatureIOVA | uverbs.FeatureSRD | uverbs.FeatureSRDRead | uverbs.FeatureSRDWrite
		common   = classic | uverbs.FeatureAtomics | uverbs.FeatureSRQ | uverbs.FeatureWindowType1 | uverbs.FeatureWindowType2 | uverbs.FeatureMulticast
		raw      = uverbs.FeatureRawPacket | uverbs.FeatureChecksum
		connectX = common | raw | uverbs.FeatureWideEntries | uverbs.FeatureFreeRunningClock | uverbs.FeatureXRC | uverbs.FeatureDC |
			uverbs.FeatureOnDemand | uverbs.FeatureImplicit | uverbs.FeatureWindowList | uverbs.FeatureReregister | uverbs.FeatureModeration
		simulation = connectX | uverbs.FeatureRealTimeClock
	)
	mlx5 := connectX
	if testenv.KernelAtLeast(5, 12) {
		mlx5 |= uverbs.FeatureDMABuf
	}
	rxe := common | uverbs.FeatureStateSQD
	if testenv.KernelAtLeast(6, 2) {
		rxe |= uverbs.FeatureAtomicWrite | uverbs.FeatureFlush | uverbs.FeatureFlushPersistent
	}
	type traits struct {
		Features    uverbs.Features
		Link        uverbs.LinkLayer
		Ports       int
		GRHRequired bool
	}
	needsKnownDevice(t)
	dev := rdmatest.Open(t)
	port := firstPort(t, dev)
	profile, _, _ := strings.Cut(os.Getenv(testenv.GuestVar), ",")
	if rdmatest.Simulated() != nil {
		profile = "simulated " + port.LinkLayer.String()
	}
	equal(t, profile, traits{dev.Attr().Features, port.LinkLayer, dev.Info().Ports, port.GRHRequired}, map[string]traits{
		"rxe":            {rxe, uverbs.Ethernet, 1, true},
		"mlx5":           {mlx5, uverbs.Ethernet, 1, true},
		"mlx5-ece":       {mlx5, uverbs.Ethernet, 1, true},
		"mlx5-nowc":      {mlx5, uverbs.Ethernet, 1, true},
		"mlx5-fewuars":   {mlx5, uverbs.Ethernet, 1, true},
		"mlx5-uar4k":     {mlx5, uverbs.Ethernet, 1, true},
		"mlx5-noatomic":  {mlx5 &^ (uverbs.FeatureAtomics | uverbs.FeatureDC), uverbs.Ethernet, 1, true},
		"mlx5-pciatomic": {mlx5 | uverbs.FeatureGlobalAtomics, uverbs.Ethernet, 1, true},
		"mlx5-realtime":  {mlx5 | uverbs.FeatureRealTimeClock, uverbs.Ethernet, 1, true},
		"mlx5-ib":        {mlx5 &^ raw, uverbs.InfiniBand, 1, false},
		"mlx5-grh":       {mlx5 &^ raw, uverbs.InfiniBand, 1, true},
		"mlx5-2port":     {mlx5 &^ raw, uverbs.InfiniBand, 2, false},
		"efa":            {efa, 0, 1, false},
		"siw":            {uverbs.FeatureRC | uverbs.FeatureSRQ | uverbs.FeatureOverrun, uverbs.IWARP, 1, false},

		"simulated unspecified": {efa, 0, 1, false},
		"simulated Ethernet":    {simulation, uverbs.Ethernet, 1, true},
		"simulated InfiniBand":  {simulation &^ raw, uverbs.InfiniBand, 1, false},
	}[profile])
}

func TestUnsupported(t *testing.T) {
	dev := rdmatest.Open(t)
	l := newLink(t, dev, uverbs.QPConfig{})
	pd, word, remote := l.a.PD, l.a.MR.Slice(0, 8), l.b.MR.Slice(0, 8).Remote()
	for _, c := range []struct {
		feature uverbs.Features
		use     func() error
	}{
		{uverbs.FeatureAtomics, func() error { return errorOf(pd.Alloc(8, uverbs.RemoteAtomic)) }},
		{uverbs.FeatureAtomics, func() error {
			return errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpFetchAdd, Local: word, Remote: remote}))
		}},
		{uverbs.FeatureAtomics, func() error {
			return errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpCompareSwap, Local: word, Remote: remote}))
		}},
		{uverbs.FeatureAtomicWrite, func() error { return errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpAtomicWrite, Remote: remote})) }},
		{uverbs.FeatureFlush, func() error { return errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpFlush, Remote: remote})) }},
		{uverbs.FeatureFlush, func() error { return errorOf(pd.Alloc(8, uverbs.RemoteFlush)) }},
		{uverbs.FeatureFlushPersistent, func() error { return errorOf(pd.Alloc(8, uverbs.RemoteFlushPersistent)) }},
		{uverbs.FeatureSRQ, func() error { return errorOf(pd.NewSRQ(uverbs.SRQConfig{})) }},
		{uverbs.FeatureWindowType1, func() error { return errorOf(pd.NewMW(uverbs.WindowType1)) }},
		{uverbs.FeatureWindowType2, func() error { return errorOf(pd.NewMW(uverbs.WindowType2)) }},
		{uverbs.FeatureDMABuf, func() error { return errorOf(pd.RegisterDMABuf(os.Stdin, 0, 8, 0, 0)) }},
		{uverbs.FeatureWideEntries, func() error { return errorOf(dev.NewCQ(uverbs.CQConfig{WideEntries: true})) }},
		{uverbs.FeatureFreeRunningClock, func() error { return errorOf(dev.NewCQ(uverbs.CQConfig{Clock: uverbs.FreeRunningClock})) }},
		{uverbs.FeatureRealTimeClock, func() error { return errorOf(dev.NewCQ(uverbs.CQConfig{Clock: uverbs.RealTimeClock})) }},
		{uverbs.FeatureXRC, func() error { return errorOf(dev.NewXRCDomain(nil)) }},
		{uverbs.FeatureXRC, func() error { return errorOf(pd.NewQP(uverbs.QPConfig{Type: uverbs.XRCSend, SendCQ: l.a.CQ})) }},
		{uverbs.FeatureDC, func() error { return errorOf(pd.NewQP(uverbs.QPConfig{Type: uverbs.DCInitiator, SendCQ: l.a.CQ})) }},
		{uverbs.FeatureRawPacket, func() error { return errorOf(pd.NewQP(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: l.a.CQ})) }},
		{uverbs.FeatureOnDemand, func() error { return errorOf(pd.Alloc(8, uverbs.OnDemand)) }},
		{uverbs.FeatureImplicit, func() error { return errorOf(pd.RegisterImplicit(0)) }},
		{uverbs.FeatureWindowList, func() error { return errorOf(pd.NewMW(uverbs.WindowList)) }},
		{uverbs.FeatureReregister, func() error { return errorOf(l.a.MR.Reregister(uverbs.MRChange{})) }},
		{uverbs.FeatureModeration, func() error { return l.a.CQ.Moderate(1, 1) }},
		{uverbs.FeatureResize, func() error { return l.a.CQ.Resize(1000) }},
		{uverbs.FeatureIOVA, func() error { return errorOf(pd.AllocWithOptions(8, 0, uverbs.AllocOptions{ZeroBased: true})) }},
		{uverbs.FeatureImmediate, func() error { return errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSendImm})) }},
		{uverbs.FeatureImmediate, func() error { return errorOf(l.a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpWriteImm})) }},
		{uverbs.FeatureSRD, func() error { return errorOf(pd.NewQP(uverbs.QPConfig{Type: uverbs.SRD, SendCQ: l.a.CQ})) }},
		{uverbs.FeatureStateSQD, func() error { return l.a.QP.Modify(uverbs.QPChange{State: uverbs.StateSQD}) }},
	} {
		if !dev.Supports(c.feature) {
			t.Run(c.feature.String(), func(t *testing.T) {
				if err := c.use(); isSRD(l.a.QP) && errors.Is(err, syscall.EINVAL) {
					expectError(t, err, syscall.EINVAL, "this type of QP does not have the operation")
				} else {
					expectError(t, err, errors.ErrUnsupported, dev.Name(), " lacks "+c.feature.String())
				}
				l.ping(t)
			})
		}
	}
	for transport, feature := range map[uverbs.QPType]uverbs.Features{uverbs.RC: uverbs.FeatureRC, uverbs.UC: uverbs.FeatureUC, uverbs.UD: uverbs.FeatureUD} {
		if !dev.Supports(feature) {
			_, err := pd.NewQP(uverbs.QPConfig{Type: transport, SendCQ: l.a.CQ})
			expectError(t, err, errors.ErrUnsupported, fmt.Sprintf("lacks %v QPs; use ", transport), rdmatest.Reliable(dev).String())
		}
	}
	if isIWARP(l.a) {
		fresh := newSide(t, dev, uverbs.QPConfig{}).QP
		for _, err := range []error{
			errorOf(fresh.Endpoint()), fresh.Connect(uverbs.Endpoint{QP: 1}), fresh.Modify(uverbs.QPChange{State: uverbs.StateRTR}),
			errorOf(pd.NewAH(uverbs.Path{})), l.a.QP.Reset(),
		} {
			expectError(t, err, errors.ErrUnsupported, "package cm")
		}
		expectError(t, fresh.Modify(uverbs.QPChange{State: uverbs.StateRTS, ReadDepth: new(1), ResponderDepth: new(1)}), syscall.ENOTCONN, "package cm")
		l.ping(t)
	}
}

func TestAgreesWithSysfs(t *testing.T) {
	rdmatest.NeedsKernel(t, "a simulated device is not in sysfs")
	dev := rdmatest.Open(t)
	sysfs := func(format string, args ...any) string {
		t.Helper()
		text := rdmatest.Must(os.ReadFile(filepath.Join("/sys/class/infiniband", dev.Name(), fmt.Sprintf(format, args...))))(t)
		return strings.TrimSpace(string(text))
	}
	equal(t, "the node's GUID", dev.Attr().NodeGUID.String(), sysfs("node_guid"))
	equal(t, "the system image's GUID", dev.Attr().SystemImageGUID.String(), sysfs("sys_image_guid"))
	equal(t, "whether the device is listed", slices.Contains(rdmatest.Must(uverbs.Devices())(t), dev.Info()), true)
	for number := 1; number <= dev.Info().Ports; number++ {
		port := rdmatest.Must(dev.Port(number))(t)
		state, _, _ := strings.Cut(sysfs("ports/%d/state", number), ":")
		rate, _, _ := strings.Cut(sysfs("ports/%d/rate", number), " ")
		equal(t, "the state", fmt.Sprint(int(port.State)), state)
		equal(t, "the rate", fmt.Sprint(float64(port.Lanes*port.LaneMbps)/1000), rate)
		layer := map[string]uverbs.LinkLayer{"InfiniBand": uverbs.InfiniBand, "Ethernet": uverbs.Ethernet}[sysfs("ports/%d/link_layer", number)]
		if strings.HasSuffix(sysfs("node_type"), ": RNIC") {
			layer = uverbs.IWARP
		}
		equal(t, "the link layer", port.LinkLayer, layer)
		equal(t, "the LID", fmt.Sprintf("%#x", uint16(port.LID)), sysfs("ports/%d/lid", number))
		for _, entry := range rdmatest.Must(dev.GIDs(number))(t) {
			equal(t, "a GID", netip.AddrFrom16(entry.GID).StringExpanded(), sysfs("ports/%d/gids/%d", number, entry.Index))
			equal(t, "whether it is RoCE v2", entry.Type == uverbs.GIDTypeRoCEv2, sysfs("ports/%d/gid_attrs/types/%d", number, entry.Index) == "RoCE v2")
		}
	}
	expectError(t, errorOf(dev.Port(0)), syscall.EINVAL, "port")
	expectError(t, errorOf(dev.Port(dev.Info().Ports+1)), syscall.EINVAL, "port")
}

func TestRefusedConfig(t *testing.T) {
	dev := rdmatest.Open(t)
	s, attr := newSide(t, dev, uverbs.QPConfig{}), dev.Attr()
	for name, config := range map[string]uverbs.QPConfig{
		"Type": {Type: 99}, "SendDepth": {SendDepth: attr.MaxQPDepth + 1}, "RecvDepth": {RecvDepth: -2},
		"SendSGEs": {SendSGEs: attr.MaxSGEs + 1}, "RecvSGEs": {RecvSGEs: attr.MaxSGEs + 1}, "MaxInline": {MaxInline: attr.MaxInline + 1},
		"port": {Port: dev.Info().Ports + 1}, "SingleOwner": {SingleOwner: true},
	} {
		config.SendCQ, config.Type = s.CQ, cmp.Or(config.Type, s.QP.Config().Type)
		expectError(t, errorOf(s.PD.NewQP(config)), syscall.EINVAL, name)
	}
	expectError(t, errorOf(s.PD.NewQP(uverbs.QPConfig{})), syscall.EINVAL, "SendCQ")
	expectError(t, errorOf(dev.NewCQ(uverbs.CQConfig{Depth: attr.MaxCQDepth + 1})), syscall.EINVAL, "Depth")
}

func TestOpen(t *testing.T) {
	name := testenv.Device(t)
	t.Run("any", func(t *testing.T) {
		testenv.Guest(t) // Elsewhere it might open a device that was not named.
		dev := rdmatest.Must(uverbs.Open(""))(t)
		defer dev.Close()
		equal(t, "the device", dev.Name(), name)
	})
	t.Run("by address", func(t *testing.T) {
		testenv.Guest(t)
		needs(t, rdmatest.Open(t), uverbs.FeatureRC) // EFA has no interface.
		dev := rdmatest.Must(uverbs.Open(testenv.Addr(t).String()))(t)
		defer dev.Close()
		equal(t, "the device", dev.Name(), name)
	})
	t.Run("unknown name", func(t *testing.T) {
		rdmatest.NeedsKernel(t, "a simulated device is not listed")
		expectError(t, errorOf(uverbs.Open("absent0")), uverbs.ErrNoDevice, "absent0", name)
	})
	t.Run("conservative", func(t *testing.T) {
		dev := rdmatest.Must(uverbs.OpenWithOptions(name, uverbs.OpenOptions{Conservative: true}))(t)
		defer dev.Close()
		newLink(t, dev, uverbs.QPConfig{}).ping(t)
	})
}

func TestNoDevice(t *testing.T) {
	if testenv.Guest(t) != testenv.NoDevice {
		need.NoDevice.Skip(t)
	}
	equal(t, "the number of devices", len(rdmatest.Must(uverbs.Devices())(t)), 0)
	for _, name := range []string{"", "mlx5_0"} {
		expectError(t, errorOf(uverbs.Open(name)), uverbs.ErrNoDevice, "lists none", "rdma link add")
	}
}
