package uverbs

import "fmt"

// Each object has a String, since fmt would print its memory and race with its users.

func (d *Device) String() string { return printable(d.info.Name) }

func (r *resource) describe(format string, details ...any) string {
	return fmt.Sprintf("%s on %v", r.name, r.dev) + fmt.Sprintf(format, details...)
}

func (pd *PD) String() string        { return pd.res.describe("") }
func (ah *AH) String() string        { return ah.res.describe("") }
func (mr *MR) String() string        { return mr.res.describe(" (%d bytes, %v)", mr.length, mr.access) }
func (mw *MW) String() string        { return mw.res.describe(" (%v)", mw.kind.name()) }
func (cq *CQ) String() string        { return cq.res.describe(" (depth %d)", cq.Depth()) }
func (srq *SRQ) String() string      { return srq.res.describe(" (depth %d)", srq.config.Depth) }
func (x *XRCDomain) String() string  { return x.res.describe("") }
func (f *Flow) String() string       { return f.res.describe(" (to %s)", f.qp.res.name) }
func (m *ImplicitMR) String() string { return m.mr.res.describe(" (%v)", m.mr.access) }

func (qp *QP) String() string {
	return fmt.Sprintf("QP %d on %v (%v%s)", qp.Number(), qp.res.dev, qp.config.Type, qp.peer())
}

func (r *RemoteIO) String() string { return fmt.Sprintf("RemoteIO for %v, through %v", r.remote, r.qp) }

func (s Slice) String() string {
	if s.mr == nil {
		return "empty slice"
	}
	lo := s.addr - s.mr.addr
	return fmt.Sprintf("[%d:%d] of %s", lo, lo+s.length, s.mr.res.name)
}
