package firmware

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

// Where commands carry their contexts.
var (
	cqContext   = ifc.Tail(0x80)
	mkeyContext = ifc.Tail(0x80)
	wqContext   = ifc.Tail(0x280) // inside an RMP's, SQ's or RQ's context

	cqFields         = ifc.Bits(0x60, 32)
	srqSetsLimit     = ifc.Bits(0xbf, 1)
	srqState         = ifc.Bits(0x108, 4)
	mkeyPagePresence = ifc.Bits(0x60, 1)
)

const variantBits = 8

// pages reads the page list that ends a command. The offset into the first
// page counts 64ths of it.
func pages(in []byte, logPageSize int, offset uint64) engine.Buffer {
	const addressSize, logOffsetUnits = 8, 6
	b := engine.Buffer{PageShift: pageShift + logPageSize}
	b.Offset = offset << (b.PageShift - logOffsetUnits)
	for list := inPages.Bytes(in); len(list) >= addressSize; list = list[addressSize:] {
		b.Pages = append(b.Pages, binary.BigEndian.Uint64(list))
	}
	return b
}

func (f *Firmware) createMKey(r request) error {
	context := mkeyContext.Bytes(r.in)
	m := engine.DecodeMKey(context)
	if ifc.MKeySignatures.Bool(context) {
		return engine.ErrParameter
	}
	if user := inUser.Uint32(r.in); user != 0 {
		if err := f.checkUserKey(user, m); err != nil {
			return err
		}
	}
	m.Translation = inPages.Bytes(r.in)
	if m.Mode == engine.Paged && !mkeyPagePresence.Bool(r.in) {
		m.Translation = engine.PageList(pages(r.in, 0, 0).Pages...)
	}
	if pd := f.domains[m.PD]; pd != nil && m.Mode == engine.Physical {
		pd.kernel = true
	}
	key, err := f.device.CreateMKey(m)
	// The kernel stocks up on blank keys when it sees fit. The UMR that puts
	// one to use says all there is to know.
	if blank := m.Free && m.Mode != engine.Indirect; err == nil && !blank {
		f.record(r, ifc.MKey, context, objectField("mkey", key),
			record.Field{Name: "pg_access", Value: mkeyPagePresence.Get(r.in)})
	}
	return r.created(key>>variantBits, err)
}

func cqRing(in []byte) engine.CQRing {
	const smallEntry = 64
	context := cqContext.Bytes(in)
	return engine.CQRing{
		Buffer:  pages(in, ifc.CQLogPageSize.Int(context), ifc.CQPageOffset.Get(context)),
		LogSize: ifc.CQLogSize.Int(context),
		// The codes are 64 bytes, 128, and 128 with padding.
		EntrySize: smallEntry << min(1, ifc.CQEntrySize.Get(context)),
	}
}

func (f *Firmware) createCQ(r request) error {
	context := cqContext.Bytes(r.in)
	if ifc.CQCompression.Bool(context) {
		return engine.ErrParameter
	}
	config := engine.CQConfig{
		CQRing:        cqRing(r.in),
		Record:        ifc.CQRecord.Get(context),
		UAR:           ifc.CQUAR.Uint32(context),
		Vector:        ifc.CQEQ.Uint32(context),
		Moderation:    moderation(context),
		IgnoreOverrun: ifc.CQIgnoreOverrun.Bool(context),
	}
	kernelUAR, err := f.events.uarOf(config.Vector)
	if err != nil {
		return err
	}
	config.Kernel = config.UAR == kernelUAR
	number, err := f.device.CreateCQ(config)
	if err == nil && !config.Kernel {
		f.record(r, ifc.CQ, context, objectField("cqn", number))
	}
	return r.created(number, err)
}

func moderation(context []byte) engine.Moderation {
	return engine.Moderation{Count: ifc.CQCount.Int(context), Period: time.Duration(ifc.CQPeriod.Get(context)) * time.Microsecond}
}

func (f *Firmware) moderateCQ(r request) error {
	const setsPeriod, setsCount = 1 << 0, 1 << 1
	config, err := f.device.QueryCQ(r.object())
	if err != nil {
		return err
	}
	context, fields := cqContext.Bytes(r.in), cqFields.Get(r.in)
	if fields&^(setsPeriod|setsCount) != 0 {
		return engine.ErrParameter
	}
	asked := moderation(context)
	if fields&setsPeriod != 0 {
		config.Moderation.Period = asked.Period
	}
	if fields&setsCount != 0 {
		config.Moderation.Count = asked.Count
	}
	if !config.Kernel {
		f.record(r, ifc.CQ, context, objectField("cqn", r.object()), record.Field{Name: "modify_field_select", Value: fields})
	}
	return f.device.ModerateCQ(r.object(), config.Moderation)
}

func (f *Firmware) modifyCQ(r request) error {
	if resizes := inModifier.Bool(r.in); !resizes {
		return f.moderateCQ(r)
	}
	f.record(r, ifc.CQ, cqContext.Bytes(r.in), objectField("cqn", r.object()),
		record.Field{Name: "resize_field_select", Value: cqFields.Get(r.in)})
	return f.device.ResizeCQ(r.object(), cqRing(r.in))
}

func wqPages(in []byte) engine.Buffer {
	context := wqContext.Bytes(in)
	return pages(in, ifc.WQLogPageSize.Int(context), ifc.WQPageOffset.Get(context))
}

func (f *Firmware) createSRQ(r request) error {
	context := wqContext.Bytes(r.in)
	if ifc.WQSignature.Bool(context) {
		return engine.ErrParameter
	}
	number, err := f.device.CreateSRQ(engine.SRQConfig{
		ReceiveRing: engine.ReceiveRing{LogSize: ifc.WQLogSize.Int(context), Stride: 1 << ifc.WQLogStride.Get(context)},
		Buffer:      wqPages(r.in),
		Record:      ifc.WQRecord.Get(context),
		PD:          ifc.WQPD.Uint32(context),
		Limit:       uint16(ifc.WQLimit.Get(context)),
	})
	if err != nil {
		return err
	}
	f.srqContexts[number] = slices.Clone(context[:ifc.WQ.Size])
	f.record(r, ifc.WQ, context, objectField("rmpn", number))
	return r.created(number, nil)
}

func (f *Firmware) modifySRQ(r request) error {
	if !srqSetsLimit.Bool(r.in) {
		return engine.ErrParameter
	}
	context := wqContext.Bytes(r.in)
	f.record(r, ifc.WQ, context, objectField("rmpn", r.object()))
	return f.device.ArmSRQ(r.object(), uint16(ifc.WQLimit.Get(context)))
}

func (f *Firmware) querySRQ(r request) error {
	const ready = 1
	config, err := f.device.QuerySRQ(r.object())
	if err != nil {
		return err
	}
	context := wqContext.Bytes(r.out)
	copy(context, f.srqContexts[r.object()])
	ifc.WQLimit.Set(context, uint64(config.Limit))
	srqState.Set(r.out, ready)
	return nil
}

func (f *Firmware) destroySRQ(r request) error {
	err := f.device.DestroySRQ(r.object())
	if err == nil {
		delete(f.srqContexts, r.object())
	}
	return err
}
