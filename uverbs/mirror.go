package uverbs

import "github.com/goverbs/goverbs/internal/driver"

// Providers work on the caller's requests and completions in place, through
// types of the same layout; a test compares the layouts field by field.

func providerSends(wrs []SendWR) []driver.SendWR { return driver.Lend[driver.SendWR](wrs) }
func providerRecvs(wrs []RecvWR) []driver.RecvWR { return driver.Lend[driver.RecvWR](wrs) }

func providerCompletions(wcs []Completion) []driver.Completion {
	return driver.Lend[driver.Completion](wcs)
}
