//go:build linux && cgo

package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/bench/internal/sidebyside"
)

// openRow judges libmlx5 by its cheaper way to post.
func openRow(c benchCase) (r sidebyside.Row, err error) {
	r = sidebyside.Row{Name: c.name, Target: c.target}
	ours, adapter, err := openGoverbs(c)
	if err != nil {
		return r, err
	}
	r.Contenders = []*sidebyside.Contender{{Name: "goverbs", Library: ours, Adapter: adapter}}
	add := func(name string, wrap func(libmlx5) sidebyside.Library) *sidebyside.Contender {
		theirs, a, failure := openLibmlx5(c, ours.qp.Config())
		if failure != nil {
			err = cmp.Or(err, failure)
			return nil
		}
		contender := &sidebyside.Contender{Name: name, Library: wrap(theirs), Adapter: a}
		r.Contenders = append(r.Contenders, contender)
		err = cmp.Or(err, adapter.sameShape(a))
		return contender
	}
	var cgo, lazy *sidebyside.Contender
	var waysToPost []*sidebyside.Contender
	// Only ibv_wr_* can name a DC target.
	if c.work != dcWrite {
		if !c.timestamps {
			cgo = add("cgo", func(l libmlx5) sidebyside.Library { return shim{l} })
			lazy = add("ibv_start_poll", func(l libmlx5) sidebyside.Library { return libmlx5Lazy{l} })
		}
		call := cmp.Or(map[work]string{recv: "ibv_post_recv", sharedRecv: "ibv_post_srq_recv"}[c.work], "ibv_post_send")
		waysToPost = append(waysToPost, add(call, func(l libmlx5) sidebyside.Library { return l }))
	}
	if !c.work.receives() {
		waysToPost = append(waysToPost, add("ibv_wr_*", func(l libmlx5) sidebyside.Library { return libmlx5WR{l} }))
	}
	r.Judge = func() (sidebyside.Cost, string) {
		best := slices.MinFunc(waysToPost, func(a, b *sidebyside.Contender) int { return cmp.Compare(a.Cost().Total(), b.Cost().Total()) })
		if cgo == nil {
			return best.Cost(), "-\t-\t-\t" + best.Name
		}
		return best.Cost(), fmt.Sprintf("%.1f\t%.1f\t%.1f\t%s", cgo.Cost().Post, cgo.Cost().Poll, lazy.Cost().Poll, best.Name)
	}
	return r, err
}
