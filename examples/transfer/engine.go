package main

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/dispatch"
	"github.com/goverbs/goverbs/pool"
	"github.com/goverbs/goverbs/uverbs"
)

const lanesPerPeer, sliceSize, poolLimit = 3, 64 << 10, 16 << 20

// engine moves blocks of its pool to and from the memory of peers, for any number of goroutines.
type engine struct {
	local      netip.Addr
	pd         *uverbs.PD
	pool       *pool.Pool
	dispatcher *dispatch.Dispatcher
}

func newEngine(local netip.Addr) (e *engine, err error) {
	e = &engine{local: local}
	if e.pd, err = cm.NewPD(local.String()); err != nil {
		return nil, err
	}
	if e.pool, err = pool.New(pool.Config{Access: uverbs.LocalWrite, Limit: poolLimit, RegionSize: poolLimit / 4}, e.pd); err != nil {
		return nil, errors.Join(err, e.pd.Close())
	}
	if e.dispatcher, err = dispatch.New(e.pd.Device(), uverbs.CQConfig{}); err != nil {
		return nil, errors.Join(err, e.pool.Close(), e.pd.Close())
	}
	return e, nil
}

func (e *engine) Close() error {
	return errors.Join(e.dispatcher.Close(), e.pool.Close(), e.pd.Close())
}

// peer is a store, which is dialled when it is needed, and again after a failure.
type peer struct {
	engine  *engine
	address string
	// current is a lock whose wait can be cancelled: it has the session, unless somebody is dialling.
	current chan *session
}

func (e *engine) peer(address string) *peer {
	p := &peer{e, address, make(chan *session, 1)}
	p.current <- new(session)
	return p
}

func (p *peer) Close() { (<-p.current).close(net.ErrClosed) }

// session is the connections to one life of a peer, and the memory that it offers.
type session struct {
	conns  []*cm.Conn
	lanes  []*dispatch.Queue
	remote uverbs.Remote
	turn   atomic.Uint32
	open   atomic.Bool
}

func (p *peer) session(ctx context.Context) (*session, error) {
	var s *session
	select {
	case s = <-p.current:
		defer func() { p.current <- s }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if s.open.Load() {
		return s, nil
	}
	s = new(session)
	for range lanesPerPeer {
		if err := p.dial(ctx, s); err != nil {
			s.close(err)
			return nil, err
		}
	}
	s.open.Store(true)
	return s, nil
}

func (p *peer) dial(ctx context.Context, s *session) error {
	e := p.engine
	route, err := cm.Resolve(ctx, p.address, cm.Options{Source: netip.AddrPortFrom(e.local, 0)})
	if err != nil {
		return err
	}
	defer route.Close()
	if _, err := route.NewQP(e.pd, uverbs.QPConfig{SendCQ: e.dispatcher.SendCQ(), RecvCQ: e.dispatcher.RecvCQ()}); err != nil {
		return err
	}
	conn, err := route.Connect(ctx, nil)
	if err != nil {
		return err
	}
	s.conns = append(s.conns, conn)
	lane, err := e.dispatcher.Attach(conn.QP())
	if err != nil {
		return err
	}
	s.lanes = append(s.lanes, lane)
	return s.remote.UnmarshalBinary(conn.PrivateData())
}

// close returns once every request of the session has ended, whoever calls it. They fail with the cause.
func (s *session) close(cause error) {
	s.open.Store(false)
	for _, lane := range s.lanes {
		_ = lane.QP().Fail(cause)
	}
	for _, lane := range s.lanes {
		_ = lane.Close()
	}
	for _, conn := range s.conns {
		_ = conn.Close()
	}
}

// transfer writes or reads a block at an offset of the peer's memory. Whatever the
// outcome, the block is the caller's again on return.
func (p *peer) transfer(ctx context.Context, op uverbs.Opcode, block pool.Block, offset uint64) error {
	s, err := p.session(ctx)
	if err != nil {
		return err
	}
	remote, err := s.remote.Slice(offset, offset+uint64(block.Len()))
	if err != nil {
		return err
	}
	var batches []dispatch.Batch
	for lo := 0; lo < block.Len() && err == nil; lo += sliceSize {
		hi := min(lo+sliceSize, block.Len())
		part, _ := remote.Slice(uint64(lo), uint64(hi)) // It lies within what was just checked.
		var batch dispatch.Batch
		batch, err = s.lanes[s.turn.Add(1)%lanesPerPeer].Submit(ctx, uverbs.SendWR{Op: op, Local: block.Slice().Slice(lo, hi), Remote: part})
		batches = append(batches, batch)
	}
	for _, batch := range batches {
		err = cmp.Or(err, batch.Wait(ctx))
	}
	if err != nil {
		err = cmp.Or(ctx.Err(), err)
		s.close(err) // This is the one way to take back requests that have timed out.
	}
	return err
}
