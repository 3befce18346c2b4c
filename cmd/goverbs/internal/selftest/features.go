package selftest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/uverbs"
)

// featureResult is how far an optional feature was checked.
type featureResult struct {
	Name   string `json:"name"`
	Result string `json:"result"`
}

var featureChecks = []struct {
	feature uverbs.Features
	// requests is how a link is made for the check.
	requests uverbs.QPConfig
	check    func(*trial, context.Context) error
}{
	{uverbs.FeatureXRC, uverbs.QPConfig{Type: uverbs.XRCSend}, (*trial).transport},
	{uverbs.FeatureDC, uverbs.QPConfig{Type: uverbs.DCInitiator}, (*trial).transport},
	{uverbs.FeatureOnDemand, uverbs.QPConfig{}, (*trial).onDemand},
	{uverbs.FeatureImplicit, uverbs.QPConfig{}, (*trial).implicit},
	{uverbs.FeatureWindowList, uverbs.QPConfig{Windows: true}, (*trial).windowList},
	{uverbs.FeatureReregister, uverbs.QPConfig{}, (*trial).reregister},
	{uverbs.FeatureModeration, uverbs.QPConfig{}, (*trial).moderation},
	{uverbs.FeatureRawPacket, uverbs.QPConfig{}, (*trial).rawPacket},
}

// checkFeatures tries each optional feature that the adapter has against itself, until one fails.
func (e *end) checkFeatures(ctx context.Context, timeout time.Duration) (results []featureResult, err error) {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(e.plan.Seed))
	for _, c := range featureChecks {
		if !e.dev.Supports(c.feature) {
			continue
		}
		t := &trial{end: e, random: rand.NewChaCha8(seed), result: "passed"}
		due, cancel := context.WithTimeout(ctx, timeout)
		if err = t.setUp(c.requests); err == nil {
			err = c.check(t, due)
		}
		cancel()
		if err != nil {
			return append(results, featureResult{c.feature.String(), "failed"}), fmt.Errorf("%v: %w", c.feature, err)
		}
		results = append(results, featureResult{c.feature.String(), t.result})
	}
	return results, nil
}

// trialSize is more than a packet or a small page.
const trialSize = 5000

const remoteAccess = uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead

// trial is two links that are connected to each other, with a region for each.
type trial struct {
	*end
	random       *rand.ChaCha8
	cq           *uverbs.CQ
	from, to     *adapter.Link
	ours, theirs *uverbs.MR
	result       string
}

func (t *trial) setUp(config uverbs.QPConfig) (err error) {
	if t.cq, err = t.dev.NewCQ(uverbs.CQConfig{Depth: sendDepth, Spin: -1}); err != nil {
		return err
	}
	config.SendCQ, config.SendDepth, config.RecvDepth, config.Port, config.Source = t.cq, recvDepth, recvDepth, t.dev.Port.Number, t.source
	access := remoteAccess
	if t.atomics {
		access |= uverbs.RemoteAtomic
	}
	// Patient, since a request may wait for the kernel to find a page.
	options := uverbs.ConnectOptions{AckTimeout: 4 * time.Second}
	var links [2]*adapter.Link
	var regions [2]*uverbs.MR
	var addresses [2]adapter.Address
	for i := range links {
		if regions[i], err = t.dev.PD.Alloc(trialSize, access); err != nil {
			return err
		}
		if links[i], err = t.dev.NewLink(config); err != nil {
			return err
		}
		if addresses[i], err = links[i].Address(options); err != nil {
			return err
		}
	}
	t.from, t.to, t.ours, t.theirs = links[0], links[1], regions[0], regions[1]
	return errors.Join(t.from.Connect(addresses[1], options), t.to.Connect(addresses[0], options))
}

// post waits for the request, and for its receive if it is a send.
func (t *trial) post(ctx context.Context, wr uverbs.SendWR) error {
	t.from.Direct(&wr)
	_, err := t.from.QP.PostSend(wr)
	if err == nil {
		_, err = t.cq.Next(ctx)
	}
	if err == nil && wr.Op == uverbs.OpSend {
		_, err = t.cq.Next(ctx)
	}
	return err
}

// move fills ours and the pieces behind remote differently, and has each operation make them equal.
func (t *trial) move(ctx context.Context, ours uverbs.Slice, remote uverbs.Remote, pieces ...uverbs.Slice) error {
	theirs := func() (all []byte) {
		for _, piece := range pieces {
			all = append(all, piece.Bytes()...)
		}
		return all
	}
	if err := t.to.PostRecv(uverbs.RecvWR{SGL: pieces}); err != nil {
		return err
	}
	for _, op := range []uverbs.Opcode{uverbs.OpWrite, uverbs.OpRead, uverbs.OpSend} {
		for _, s := range append(pieces, ours) {
			_, _ = t.random.Read(s.Bytes()) // It never fails.
		}
		want := slices.Clone(ours.Bytes())
		if op == uverbs.OpRead {
			want = theirs()
		}
		if err := t.post(ctx, uverbs.SendWR{Op: op, Local: ours, Remote: remote}); err != nil {
			return err
		}
		if !bytes.Equal(ours.Bytes(), want) || !bytes.Equal(theirs(), want) {
			return fmt.Errorf("corrupt data after a %v", op)
		}
	}
	return nil
}

func (t *trial) between(ctx context.Context, ours, theirs *uverbs.MR) error {
	return t.move(ctx, ours.All(), theirs.Remote(), theirs.All())
}

func (t *trial) transport(ctx context.Context) error {
	if err := t.between(ctx, t.ours, t.theirs); err != nil || !t.atomics {
		return err
	}
	word, fetched := t.theirs.Slice(0, wordSize), t.ours.Slice(wordSize, 2*wordSize)
	value := func(s uverbs.Slice) uint64 { return binary.NativeEndian.Uint64(s.Bytes()) }
	before := value(word)
	err := t.post(ctx, uverbs.SendWR{Op: uverbs.OpFetchAdd, Value: addend, Local: fetched, Remote: word.Remote()})
	if err == nil && (value(fetched) != before || value(word) != before+addend) {
		return fmt.Errorf("corrupt data: adding %#x to %#x fetched %#x and left %#x", uint64(addend), before, value(fetched), value(word))
	}
	return err
}

// onDemand leaves one region for the adapter to fault in, and prefetches the other.
func (t *trial) onDemand(ctx context.Context) (err error) {
	var paged [2]*uverbs.MR
	for i := range paged {
		if paged[i], err = t.dev.PD.AllocWithOptions(trialSize, remoteAccess|uverbs.OnDemand, uverbs.AllocOptions{Memory: uverbs.OffHeap}); err != nil {
			return err
		}
	}
	if err := paged[0].All().Prefetch(uverbs.PrefetchWrite); err != nil {
		return err
	}
	return t.between(ctx, paged[0], paged[1])
}

func (t *trial) implicit(ctx context.Context) error {
	key, err := t.dev.PD.RegisterImplicit(uverbs.LocalWrite)
	if err != nil {
		return err
	}
	ours, err := key.Register(make([]byte, trialSize))
	if err != nil {
		return err
	}
	return t.between(ctx, ours, t.theirs)
}

func (t *trial) windowList(ctx context.Context) error {
	mr, err := t.dev.PD.Share(t.theirs, uverbs.LocalWrite|uverbs.WindowBind)
	if err != nil {
		return err
	}
	window, err := t.dev.PD.NewMW(uverbs.WindowList)
	if err != nil {
		return err
	}
	const cut = 1001
	pieces := []uverbs.Slice{mr.Slice(cut, trialSize), mr.Slice(0, cut)}
	remote, err := t.to.QP.BindList(uverbs.BindWR{Window: window, Access: uverbs.RemoteWrite | uverbs.RemoteRead}, pieces...)
	if err != nil {
		return err
	}
	if _, err := t.cq.Next(ctx); err != nil {
		return err
	}
	return t.move(ctx, t.ours.All(), remote, pieces...)
}

func (t *trial) reregister(ctx context.Context) error {
	moved, err := t.theirs.Reregister(uverbs.MRChange{Memory: make([]byte, trialSize)})
	if err != nil {
		return err
	}
	return t.between(ctx, t.ours, moved)
}

// moderation asks for more completions than will come, so that only the period can wake a sleeper.
func (t *trial) moderation(ctx context.Context) error {
	limits := t.dev.Attr()
	if err := t.cq.Moderate(limits.MaxModerationCount, limits.MaxModerationPeriod); err != nil {
		return err
	}
	return t.between(ctx, t.ours, t.theirs)
}

// rawPacket sends nothing, since a frame would go out on the user's network. Its rule
// is for two random private addresses, and so takes nobody's traffic.
func (t *trial) rawPacket(context.Context) error {
	if t.dev.Port.LinkLayer != uverbs.Ethernet {
		t.result = "skipped: the port is not Ethernet"
		return nil
	}
	qp, err := t.dev.PD.NewQP(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: t.cq, SendDepth: 1, RecvDepth: 1, Port: t.dev.Port.Number})
	if errors.Is(err, syscall.EPERM) {
		t.result = "skipped: it needs CAP_NET_RAW"
		return nil
	} else if err != nil {
		return err
	}
	if err := qp.Activate(); err != nil {
		return err
	}
	const localUnicast = 2
	mac := func() []byte { return binary.BigEndian.AppendUint64([]byte{localUnicast}, rand.Uint64())[:6] }
	_, err = qp.NewFlow(uverbs.FlowRule{SourceMAC: mac(), DestinationMAC: mac()})
	t.result = "made a QP and a rule, but sent no frame"
	return errors.Join(err, qp.Close())
}
