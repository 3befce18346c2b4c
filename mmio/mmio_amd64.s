#include "textflag.h"

// The first SFENCE keeps the record ahead of write-combined stores, which are
// not ordered with ordinary ones. The second drains this CPU's combining buffer.

// func ring(record *uint32, value uint32, register *uint64, word uint64)
TEXT ·ring(SB), NOSPLIT, $0-32
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ word+24(FP), CX
	MOVL BX, (AX)
	SFENCE
	MOVQ CX, (DI)
	SFENCE
	RET

// A load between the stores could make the CPU send the block in pieces.
#define COPY_BLOCK \
	MOVOU 0(SI), X0; \
	MOVOU 16(SI), X1; \
	MOVOU 32(SI), X2; \
	MOVOU 48(SI), X3; \
	MOVOU X0, 0(DI); \
	MOVOU X1, 16(DI); \
	MOVOU X2, 32(DI); \
	MOVOU X3, 48(DI)

// func burst(record *uint32, value uint32, register *uint64, from, first, last *Block, count int)
TEXT ·burst(SB), NOSPLIT, $0-56
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ from+24(FP), SI
	MOVQ count+48(FP), CX
	MOVL BX, (AX)
	SFENCE
	COPY_BLOCK
	DECQ CX
	JZ   done

more:
	ADDQ    $64, DI
	CMPQ    SI, last+40(FP)
	LEAQ    64(SI), SI
	CMOVQEQ first+32(FP), SI
	COPY_BLOCK
	DECQ    CX
	JNZ     more

done:
	SFENCE
	RET

// func burstOne(record *uint32, value uint32, register *uint64, block *Block)
TEXT ·burstOne(SB), NOSPLIT, $0-32
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), DI
	MOVQ block+24(FP), SI
	MOVL BX, (AX)
	SFENCE
	COPY_BLOCK
	SFENCE
	RET

// func LoadFence()
TEXT ·LoadFence(SB), NOSPLIT, $0-0
	LFENCE
	RET
