package uverbs

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/driver"
)

// Status is the outcome of a request, numbered as in libibverbs. A failure moves
// an RC QP to the error state, which flushes its other requests.
//
// A Status is an error, so that [errors.Is] can find it in [Completion.Err].
type Status uint8

// The outcomes of a request. Each one's text names its usual cause.
const (
	StatusSuccess Status = Status(driver.StatusSuccess)
	// StatusLocalLength means that the message does not fit its receive.
	StatusLocalLength     Status = Status(driver.StatusLocalLength)
	StatusLocalOperation  Status = Status(driver.StatusLocalOperation)
	StatusLocalProtection Status = Status(driver.StatusLocalProtection)
	// StatusFlushed means that the QP is in the error state; see [CQ.Explain].
	StatusFlushed     Status = Status(driver.StatusFlushed)
	StatusBind        Status = Status(driver.StatusBind)
	StatusBadResponse Status = Status(driver.StatusBadResponse)
	// StatusLocalAccess means that the peer wrote where it may not.
	StatusLocalAccess Status = Status(driver.StatusLocalAccess)
	// StatusRemoteInvalidRequest means that the peer's QP does not allow the
	// operation, or that its receive is too short.
	StatusRemoteInvalidRequest Status = Status(driver.StatusRemoteInvalidRequest)
	// StatusRemoteAccess means a wrong key, range or rights.
	StatusRemoteAccess    Status = Status(driver.StatusRemoteAccess)
	StatusRemoteOperation Status = Status(driver.StatusRemoteOperation)
	// StatusRetryExceeded means that the peer is gone, unreachable or not connected.
	StatusRetryExceeded Status = Status(driver.StatusRetryExceeded)
	// StatusRNRRetryExceeded means that the peer has posted no receive.
	StatusRNRRetryExceeded Status = Status(driver.StatusRNRRetryExceeded)
	StatusRemoteAborted    Status = Status(driver.StatusRemoteAborted)
	StatusFatal            Status = Status(driver.StatusFatal)
	StatusResponseTimeout  Status = Status(driver.StatusResponseTimeout)
	StatusGeneral          Status = Status(driver.StatusGeneral)
)

var statusTexts = []string{
	StatusSuccess:              "success",
	StatusLocalLength:          "local length error (the message does not fit its receive)",
	StatusLocalOperation:       "local QP operation error (on rxe, also a message that does not fit its receive, or a packet that the interface could not send)",
	StatusLocalProtection:      "local protection error",
	StatusFlushed:              "flushed (the QP is in the error state; CQ.Explain says why)",
	StatusBind:                 "memory window bind error",
	StatusBadResponse:          "bad response",
	StatusLocalAccess:          "local access error (the peer wrote where it may not)",
	StatusRemoteInvalidRequest: "remote invalid request (the peer's QP does not allow it, or its receive is too short)",
	StatusRemoteAccess:         "remote access error (wrong key, range or rights)",
	StatusRemoteOperation:      "remote operation error (on rxe, also a receive that is too short)",
	StatusRetryExceeded:        "retries exceeded (the peer is gone, unreachable, or not connected to this QP)",
	StatusRNRRetryExceeded:     "receiver-not-ready retries exceeded (the peer has posted no receive)",
	StatusRemoteAborted:        "remote aborted",
	StatusFatal:                "fatal error",
	StatusResponseTimeout:      "response timeout",
	StatusGeneral:              "general error",
}

func (s Status) String() string { return nameOf(statusTexts, "Status", s) }
func (s Status) Error() string  { return s.String() }

// CompletionFlags say which optional parts a received message has.
type CompletionFlags uint8

// The flags of a completion.
const (
	// HasImm says that Imm is set.
	HasImm CompletionFlags = CompletionFlags(driver.HasImm)
	// HasInvalidated says that Invalidated is set.
	HasInvalidated CompletionFlags = CompletionFlags(driver.HasInvalidated)
	// HasGRH says that a datagram's buffer starts with a header for [ParseGRH].
	HasGRH CompletionFlags = CompletionFlags(driver.HasGRH)
	// ChecksumOK says that a raw frame has TCP or UDP over IP, whose checksums the adapter found right.
	ChecksumOK CompletionFlags = CompletionFlags(driver.ChecksumOK)
)

var completionFlagNames = []flagName[CompletionFlags]{
	{HasImm, "HasImm"}, {HasInvalidated, "HasInvalidated"}, {HasGRH, "HasGRH"}, {ChecksumOK, "ChecksumOK"},
}

func (f CompletionFlags) String() string { return flagNames(completionFlagNames, f) }

// Timestamp is the moment at which the adapter completed a request, in its own
// terms; [CQ.Time] converts it. For a send that is when the peer acknowledged it,
// or on UC and UD when it left.
type Timestamp uint64

// Completion reports the end of a request. ID, Status, Op and QP are always set,
// also for a failure.
type Completion struct {
	_ struct{}
	// ID is the request's.
	ID     uint64
	Status Status
	Op     Opcode
	Flags  CompletionFlags
	// ServiceLevel is that of a received datagram, on InfiniBand.
	ServiceLevel uint8
	// QP is the number of the local QP.
	QP QPN
	// Len is the number of bytes transferred. For a received datagram it
	// includes [GRHLen].
	Len int
	// Imm is the immediate value, and Invalidated the key of the window that the
	// sender unbound, if Flags say so.
	Imm         uint32
	Invalidated RKey
	// SourceQP, and on InfiniBand SourceLID, name the sender of a received
	// datagram. PathBits are the low bits of the LID that it was sent to.
	SourceQP  QPN
	SourceLID LID
	PathBits  uint8
	// VendorError is the device's own code for a failure.
	VendorError uint8
	// Timestamp is set on success if the CQ has a [Clock].
	Timestamp Timestamp
	// SourceGID is the sender of a received datagram, where the [LinkLayer] is zero.
	SourceGID GID
}

// Err returns nil for a success, and otherwise an error that matches the Status.
// [CQ.Explain] knows more.
func (c Completion) Err() error {
	if c.Status == StatusSuccess {
		return nil
	}
	return &Error{Op: c.describe(), Err: c.statusError()}
}

func (c Completion) describe() string {
	return fmt.Sprintf("%v with ID %d on QP %d", c.Op, c.ID, c.QP)
}

func (c Completion) statusError() error {
	if c.VendorError != 0 && c.Status != StatusFlushed {
		return fmt.Errorf("%w, vendor error %#x", c.Status, c.VendorError)
	}
	return c.Status
}
