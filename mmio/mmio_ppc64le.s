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

// A load between the stores could make the CPU send the block in pieces.
#define COPY_BLOCK \
	MOVD 0(R6), R14; \
	MOVD 8(R6), R15; \
	MOVD 16(R6), R16; \
	MOVD 24(R6), R17; \
	MOVD 32(R6), R18; \
	MOVD 40(R6), R19; \
	MOVD 48(R6), R20; \
	MOVD 56(R6), R21; \
	MOVD R14, 0(R5); \
	MOVD R15, 8(R5); \
	MOVD R16, 16(R5); \
	MOVD R17, 24(R5); \
	MOVD R18, 32(R5); \
	MOVD R19, 40(R5); \
	MOVD R20, 48(R5); \
	MOVD R21, 56(R5)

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
