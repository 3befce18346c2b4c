package rxe

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/kernel"
)

// oldMaxAHs is the limit of a driver whose address handles have no numbers
// (sw/rxe/rxe_param.h), which is how one from before Linux 5.16 shows itself.
const oldMaxAHs = 100

// checkAge refuses a driver that cannot send our datagrams. That of Linux 5.10 also
// leaves a remote access error unanswered, and can stall a QP that was reset. The
// kernel's version would not tell, since distributions backport the driver.
func checkAge(context *kernel.Context) error {
	reported, err := context.QueryDevice(kernel.DriverData{})
	if err == nil && reported.Base.MaxAH <= oldMaxAHs {
		err = fmt.Errorf("this kernel's Soft-RoCE is too old; goverbs needs that of Linux 5.16 or later: %w", errors.ErrUnsupported)
	}
	return err
}
