package uverbs

import "fmt"

// Each object has a String, since fmt would print its memory and race with its users.

func (d *Device) String() string { return printable(d.info.Name) }

func (r *resource) describe(format string, details ...any) string {
	return fmt.Sprintf("%s on %v", r.name, r.dev) + fmt.Sprintf(format, details...)
}

func (pd *PD) String() string   { return pd.res.describe("") }
func (ah *AH) String() string   { return ah.res.describe("") }
func (mr *MR) String() string   { return mr.res.describe(" (%d bytes, %v)", mr.length, mr.access) }
func (mw *MW) String() string   { return mw.res.describe(" (type %d)", mw.kind) }
func (cq *CQ) String() string   { return cq.res.describe(" (depth %d)", cq.Depth()) }
func (srq *SRQ) String() string { return srq.res.describe(" (depth %d)", srq.config.Depth) }
func (qp *QP) String() string   { return qp.res.describe(" (%v%s)", qp.config.Type, qp.peer()) }

func (r *RemoteIO) String() string { return fmt.Sprintf("RemoteIO for %v, through %v", r.remote, r.qp) }

func (s Slice) String() string {
	if s.mr == nil {
		return "empty slice"
	}
	lo := s.addr - s.mr.addr
	return fmt.Sprintf("[%d:%d] of %s", lo, lo+s.length, s.mr.res.name)
}
