#include "textflag.h"

// Go's assembler has only the full fence. Each half of a fence is a set of
// device input and output, and of memory reads and writes.
#define IN    8
#define OUT   4
#define READ  2
#define WRITE 1
#define ORDER(before, after) WORD $((before)<<24 | (after)<<20 | 0x0f)

#define WRITE_FENCE ORDER(OUT|WRITE, OUT|WRITE)

// func ring(record *uint32, value uint32, register *uint64, word uint64)
TEXT ·ring(SB), NOSPLIT, $0-32
	MOV   record+0(FP), A0
	MOVWU value+8(FP), A1
	MOV   register+16(FP), A2
	MOV   word+24(FP), A3
	WRITE_FENCE
	MOVW  A1, (A0)
	WRITE_FENCE
	MOV   A3, (A2)
	WRITE_FENCE
	RET

// A load between the stores could make the CPU send the block in pieces.
#define COPY_BLOCK \
	MOV 0(A3), S2; \
	MOV 8(A3), S3; \
	MOV 16(A3), S4; \
	MOV 24(A3), S5; \
	MOV 32(A3), S6; \
	MOV 40(A3), S7; \
	MOV 48(A3), S8; \
	MOV 56(A3), S9; \
	MOV S2, 0(A2); \
	MOV S3, 8(A2); \
	MOV S4, 16(A2); \
	MOV S5, 24(A2); \
	MOV S6, 32(A2); \
	MOV S7, 40(A2); \
	MOV S8, 48(A2); \
	MOV S9, 56(A2)

// func burst(record *uint32, value uint32, register *uint64, from, first, last *Block, count int)
TEXT ·burst(SB), NOSPLIT, $0-56
	MOV   record+0(FP), A0
	MOVWU value+8(FP), A1
	MOV   register+16(FP), A2
	MOV   from+24(FP), A3
	MOV   first+32(FP), A4
	MOV   last+40(FP), A5
	MOV   count+48(FP), A6
	WRITE_FENCE
	MOVW  A1, (A0)
	WRITE_FENCE

block:
	COPY_BLOCK
	SUB  $1, A6
	BNEZ A6, more
	WRITE_FENCE
	RET

more:
	ADD $64, A2
	BEQ A3, A5, wrap
	ADD $64, A3
	JMP block

wrap:
	MOV A4, A3
	JMP block

// func burstOne(record *uint32, value uint32, register *uint64, block *Block)
TEXT ·burstOne(SB), NOSPLIT, $0-32
	MOV   record+0(FP), A0
	MOVWU value+8(FP), A1
	MOV   register+16(FP), A2
	MOV   block+24(FP), A3
	WRITE_FENCE
	MOVW  A1, (A0)
	WRITE_FENCE
	COPY_BLOCK
	WRITE_FENCE
	RET

// func Publish(record *uint32, value uint32)
TEXT ·Publish(SB), NOSPLIT, $0-12
	MOV   record+0(FP), A0
	MOVWU value+8(FP), A1
	ORDER(READ|OUT|WRITE, OUT|WRITE)
	MOVW  A1, (A0)
	RET

// func LoadFence()
TEXT ·LoadFence(SB), NOSPLIT, $0-0
	ORDER(IN|READ, IN|READ)
	RET
