#include "textflag.h"

// Only SYNC orders a store to cached memory with one to a register, or pushes
// out gathered stores. LWSYNC orders loads of cached memory, as dma_rmb does.

// func ring(record *uint32, value uint32, register *uint64, word uint64)
TEXT ·ring(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R3
	MOVWZ value+8(FP), R4
	MOVD  register+16(FP), R5
	MOVD  word+24(FP), R6
	SYNC
	MOVW  R4, (R3)
	SYNC
	MOVD  R6, (R5)
	SYNC
	RET

#define COPY(offset) \
	MOVD offset(R6), R10; \
	MOVD R10, offset(R5)

#define COPY_BLOCK \
	COPY(0); COPY(8); COPY(16); COPY(24); COPY(32); COPY(40); COPY(48); COPY(56)

// func burst(record *uint32, value uint32, register *uint64, from, first, last *Block, count int)
TEXT ·burst(SB), NOSPLIT, $0-56
	MOVD  record+0(FP), R3
	MOVWZ value+8(FP), R4
	MOVD  register+16(FP), R5
	MOVD  from+24(FP), R6
	MOVD  first+32(FP), R7
	MOVD  last+40(FP), R8
	MOVD  count+48(FP), R9
	MOVD  R9, CTR
	SYNC
	MOVW  R4, (R3)
	SYNC

block:
	COPY_BLOCK
	ADD  $64, R5
	CMP  R6, R8
	ADD  $64, R6
	ISEL CR0EQ, R7, R6, R6
	BDNZ block
	SYNC
	RET

// func burstOne(record *uint32, value uint32, register *uint64, block *Block)
TEXT ·burstOne(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R3
	MOVWZ value+8(FP), R4
	MOVD  register+16(FP), R5
	MOVD  block+24(FP), R6
	SYNC
	MOVW  R4, (R3)
	SYNC
	COPY_BLOCK
	SYNC
	RET

// func Publish(record *uint32, value uint32)
TEXT ·Publish(SB), NOSPLIT, $0-12
	MOVD  record+0(FP), R3
	MOVWZ value+8(FP), R4
	SYNC
	MOVW  R4, (R3)
	RET

// func LoadFence()
TEXT ·LoadFence(SB), NOSPLIT, $0-0
	LWSYNC
	RET
