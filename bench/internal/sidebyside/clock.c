//go:build linux && cgo

#include <stdint.h>
#include <time.h>

__attribute__((noinline)) int64_t now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

int64_t time_nothing(void)
{
	int64_t start = now();
	return now() - start;
}
