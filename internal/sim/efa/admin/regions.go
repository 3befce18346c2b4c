package admin

import "github.com/goverbs/goverbs/internal/sim/efa/engine"

const (
	pageSizes = 4<<10 | 2<<20

	// A command's header says where the list of pages is, if not in the command.
	listInBuffer = 0x2
	listInChunks = 0x4

	pointerSize = 8
	linkSize    = 12
)

type registerCommand struct {
	commandHeader
	PD, _     uint16
	List      [4 * pointerSize]byte
	Length    uint64
	PageShift uint8 // the other bits ask for what only the kernel's own regions may have
	Access    engine.Access
	_         uint16
	_         uint32 // the number of pages, which Linux leaves at zero
	Start     uint64
}

// link is struct efa_admin_ctrl_buff_info.
type link struct {
	Length  uint32
	Address uint64
}

func (a *Adapter) registerMemory(command []byte) (any, error) {
	c := decode[registerCommand](command)
	config := engine.RegionConfig{PD: uint32(c.PD), Start: c.Start, Length: c.Length, Access: c.Access, PageShift: int(c.PageShift)}
	if uint64(pageSizes)>>c.PageShift&1 == 0 || config.PageCount() > engine.MaxRegionPages {
		return nil, engine.ErrParameter
	}
	list, size := c.List[:], int(config.PageCount())*pointerSize
	switch first := decode[link](list); {
	case c.Flags&listInChunks != 0:
		list = a.readChunks(first, size)
	case c.Flags&listInBuffer != 0:
		list = a.follow(first)
	}
	if len(list) < size {
		return nil, engine.ErrParameter
	}
	for at := 0; at < size; at += pointerSize {
		config.Pages = append(config.Pages, le.Uint64(list[at:]))
	}
	local, remote, err := a.engine.Register(config)
	return [...]uint32{local, remote}, err
}

func (a *Adapter) follow(l link) []byte { return a.config.Memory.Slice(l.Address, int(l.Length)) }

// readChunks returns at least size bytes of a list that is itself in pieces, or nil. Each
// chunk points to pages of the list, and ends with a link to the next: pbl_chunk_list_create.
func (a *Adapter) readChunks(next link, size int) (list []byte) {
	for len(list) < size {
		chunk := a.follow(next)
		if len(chunk) <= linkSize || (len(chunk)-linkSize)%pointerSize != 0 {
			return nil
		}
		for ; len(chunk) > linkSize; chunk = chunk[pointerSize:] {
			page := a.follow(link{pageSize, le.Uint64(chunk)})
			if page == nil {
				return nil
			}
			list = append(list, page...)
		}
		next = decode[link](chunk)
	}
	return list
}

func (a *Adapter) deregisterMemory(key uint32) (any, error) { return nil, a.engine.Deregister(key) }
