package uverbs

import (
	"bytes"
	"encoding"
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"

	"github.com/goverbs/goverbs/internal/invalid"
)

// format frames what peers exchange: a letter for the kind, a version, the
// fields in big-endian order, and the CRC-32 of all that.
type format struct {
	name          string
	kind, version byte
	// newest is the last version that there is.
	newest byte
}

const headerLen = 2

func (f format) fail(op string, err error) error { return &Error{Op: op + " " + f.name, Err: err} }

// encode frames fields, unless they are invalid.
func encode[Fields any](f format, fields Fields, invalid error) ([]byte, error) {
	data, err := binary.Append([]byte{f.kind, f.version}, binary.BigEndian, fields)
	if err := firstError(invalid, err); err != nil {
		return nil, f.fail("marshal", err)
	}
	return binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data)), nil
}

// decode sets *into only if all is well.
func decode[Fields, Value any](f format, data []byte, into *Value, convert func(Fields) (Value, error)) error {
	var fields Fields
	body := headerLen + binary.Size(fields)
	var err error
	switch {
	case len(data) < headerLen || data[0] != f.kind:
		err = invalid.Errorf("these %d bytes are something else", len(data))
	case data[1] != f.version:
		err = invalid.Errorf("format version %d is unknown; this program reads up to version %d", data[1], f.newest)
	case len(data) < body+crc32.Size || len(bytes.TrimRight(data, "\x00")) > body+crc32.Size:
		err = invalid.Errorf("got %d bytes, want %d", len(data), body+crc32.Size)
	case crc32.ChecksumIEEE(data[:body]) != binary.BigEndian.Uint32(data[body:]):
		err = invalid.Errorf("the checksum does not match: the bytes were damaged")
	default:
		_, err = binary.Decode(data[headerLen:], binary.BigEndian, &fields)
	}
	value, invalid := convert(fields)
	if err := firstError(err, invalid); err != nil {
		return f.fail("unmarshal", err)
	}
	*into = value
	return nil
}

func toHex(data []byte, err error) ([]byte, error) { return hex.AppendEncode(nil, data), err }

func fromHex(f format, text []byte, into encoding.BinaryUnmarshaler) error {
	data, err := hex.AppendDecode(nil, bytes.TrimSpace(text))
	if err != nil {
		return f.fail("unmarshal", invalid.Errorf("not hexadecimal: %.32q", text))
	}
	return into.UnmarshalBinary(data)
}
