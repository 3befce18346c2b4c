// Package remote lets a test inside a guest work the ConnectX model from the
// outside: record what drivers ask of it, pull its cable, spoil its messages.
//
// A call travels as a NOP firmware command, through the debugfs files that
// mlx5_core provides for sending commands by hand. It needs root.
package remote

import (
	"encoding/binary"
	"encoding/json"
	"errors"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

// BoardID tells the model from a real adapter.
const BoardID = "GOVERBS_MODEL"

// Modifier is the op_mod that makes a NOP command a call.
const Modifier = 0x676f

const (
	opcodeNOP = 0x80d
	// headerSize bytes start every command and answer. The last four hold the
	// length of the body: in an answer, of all of it that is still to come.
	headerSize = 16
	modifierAt = 6
	lengthAt   = 12
)

// request is a call's body. A call without one asks for more of the last answer.
type request struct {
	Start, Stop bool
	Link        *link
	Mischief    *engine.Mischief
}

type link struct {
	Port int
	Up   bool
}

type response struct {
	Records []record.Record
	Traffic engine.Traffic
	Err     string
}

// Server is the model's end. Its zero value is ready.
type Server struct {
	unsent []byte
}

// Serve answers one call, given a command's input and output of at least 16
// bytes each.
func (s *Server) Serve(d *engine.Device, in, out []byte) error {
	if body := in[headerSize:]; len(body) > 0 {
		var req request
		if err := json.Unmarshal(body, &req); err != nil {
			return errors.Join(engine.ErrParameter, err)
		}
		records, err := req.apply(d)
		resp := response{Records: records, Traffic: d.Traffic()}
		if err != nil {
			resp.Err = err.Error()
		}
		if s.unsent, err = json.Marshal(resp); err != nil {
			return err
		}
	}
	binary.BigEndian.PutUint32(out[lengthAt:], uint32(len(s.unsent)))
	s.unsent = s.unsent[copy(out[headerSize:], s.unsent):]
	return nil
}

func (r request) apply(d *engine.Device) ([]record.Record, error) {
	switch {
	case r.Start:
		d.Log.Start()
	case r.Stop:
		return d.Log.Stop()
	case r.Link != nil:
		return nil, d.SetLink(r.Link.Port, r.Link.Up)
	case r.Mischief != nil:
		d.SetMischief(*r.Mischief)
	}
	return nil, nil
}
