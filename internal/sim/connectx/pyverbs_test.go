//go:build linux

package connectx_test

import (
	"regexp"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/outside"
)

// suiteGroups matches the groups that are run. The SRQ cases are in
// parent_domain, and the window cases in mr.
var suiteGroups = regexp.MustCompile(
	`^tests\.test_(pd|mr|addr|cq|cq_events|cqex|qp|qpex|atomic|device|parent_domain|relaxed_ordering|odp|flow|mlx5_cq|mlx5_dc|mlx5_mkey|mlx5_timestamp)\.`)

// exclusions maps patterns of test names to why they are left out. Any other
// test has to pass, and may not skip itself.
func (a adapter) exclusions() map[string]string {
	left := map[string]string{
		`_dm($|_)`:                 "the model has no device memory",
		`dmabuf`:                   "needs a GPU; model_memory.c uses a udmabuf",
		`atomic_write`:             "mlx5 has no atomic write",
		`dv_cq_(compression|padd)`: "the model neither compresses nor pads CQEs",
		`dc_.*stream`:              "the model's DC initiators have one stream",
		`mkey_sig`:                 "the model has no signature offload",
		`ah_to_qp`:                 "the model has no congestion control",
		`huge`:                     "guests reserve no huge pages",
	}
	if !a.RealTime {
		left[`real_time`] = "this profile has no real-time clock"
	}
	if a.InfiniBand {
		left[`create_ah_roce|_raw_|test_flow\.`] = "is for Ethernet"
		left[`query_gid_ex_bad_flow`] = "needs an empty GID entry, and unused ones hold the subnet prefix"
		left[`test_odp\.|mkey`] = "runs on RoCE, and the link has no bearing on it"
	}
	if a.NoDEVX {
		left[`mkey`] = "this profile has no user contexts"
	}
	if a.NoAtomics {
		left[`atomic`] = "this profile has no atomics"
	}
	return left
}

func TestPyverbs(t *testing.T) {
	a := model(t)
	gid := a.gid(t)
	if a.InfiniBand {
		gid = "0"
	}
	outside.Pyverbs(t, a.device, gid, suiteGroups, a.exclusions())
}
