#include "textflag.h"

// Barrier options. A device is outside the inner shareable domain that Go's
// atomics order.
#define OSHLD $0x1
#define OSHST $0x2
#define OSH   $0x3
#define ST    $0xe

// func ring(record *uint32, value uint32, register *uint64, word uint64)
TEXT ·ring(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  word+24(FP), R3
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST
	MOVD  R3, (R2)
	DSB   ST
	RET

// Some cores combine only stores that follow each other with nothing between, so
// one instruction stores the block, as in rdma-core's util/mmio.h.
#define COPY_BLOCK \
	VLD1 (R3), [V0.D2, V1.D2, V2.D2, V3.D2]; \
	VST1 [V0.D2, V1.D2, V2.D2, V3.D2], (R2)

// func burst(record *uint32, value uint32, register *uint64, from, first, last *Block, count int)
TEXT ·burst(SB), NOSPLIT, $0-56
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  from+24(FP), R3
	MOVD  first+32(FP), R4
	MOVD  last+40(FP), R5
	MOVD  count+48(FP), R6
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST

block:
	COPY_BLOCK
	ADD  $64, R2
	CMP  R3, R5
	ADD  $64, R3
	CSEL EQ, R4, R3, R3
	SUB  $1, R6
	CBNZ R6, block
	DSB  ST
	RET

// func burstOne(record *uint32, value uint32, register *uint64, block *Block)
TEXT ·burstOne(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  block+24(FP), R3
	DMB   OSHST
	MOVW  R1, (R0)
	DSB   ST
	COPY_BLOCK
	DSB   ST
	RET

// func Publish(record *uint32, value uint32)
TEXT ·Publish(SB), NOSPLIT, $0-12
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	DMB   OSH
	MOVW  R1, (R0)
	RET

// func LoadFence()
TEXT ·LoadFence(SB), NOSPLIT, $0-0
	DMB OSHLD
	RET
