package doctor

import "golang.org/x/sys/unix"

func lockedLimit() (bytes uint64, unlimited bool, err error) {
	var limit unix.Rlimit
	err = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur, limit.Cur == unix.RLIM_INFINITY, err
}

func splitNumber(number uint64) deviceNumber {
	return deviceNumber{unix.Major(number), unix.Minor(number)}
}
