//go:build !purego

#include "textflag.h"

// Each 32-bit lane holds two words. Y0 adds whole lanes, and may wrap; Y1 adds
// their high words. The low words' sum is then Y0 - (Y1 << 16), which saves
// masking them out of every vector.

// The 32 bytes at tailMask+n keep the last n bytes of a vector.
DATA tailMask<>+32(SB)/8, $-1
DATA tailMask<>+40(SB)/8, $-1
DATA tailMask<>+48(SB)/8, $-1
DATA tailMask<>+56(SB)/8, $-1
GLOBL tailMask<>(SB), RODATA|NOPTR, $64

#define ADD(v) \
	VPADDD v, Y0, Y0; \
	VPSRLD $16, v, v; \
	VPADDD v, Y1, Y1

// SUM adds CX bytes at SI into AX, handing each vector to STORE with its
// offset from DI. The last vector overlaps the one before it.
#define SUM(STORE) \
	VPXOR Y0, Y0, Y0; \
	VPXOR Y1, Y1, Y1; \
	JMP   test4; \
four: \
	VMOVDQU (SI), Y2; \
	VMOVDQU 32(SI), Y3; \
	VMOVDQU 64(SI), Y4; \
	VMOVDQU 96(SI), Y5; \
	STORE(Y2, 0); \
	STORE(Y3, 32); \
	STORE(Y4, 64); \
	STORE(Y5, 96); \
	ADD(Y2); \
	ADD(Y3); \
	ADD(Y4); \
	ADD(Y5); \
	ADDQ $128, SI; \
	ADDQ $128, DI; \
	SUBQ $128, CX; \
test4: \
	CMPQ CX, $128; \
	JA   four; \
	JMP  test1; \
one: \
	VMOVDQU (SI), Y2; \
	STORE(Y2, 0); \
	ADD(Y2); \
	ADDQ $32, SI; \
	ADDQ $32, DI; \
	SUBQ $32, CX; \
test1: \
	CMPQ CX, $32; \
	JA   one; \
	ADDQ CX, DI; \
	VMOVDQU -32(SI)(CX*1), Y2; \
	STORE(Y2, -32); \
	LEAQ  tailMask<>(SB), AX; \
	VPAND (AX)(CX*1), Y2, Y2; \
	ADD(Y2); \
	VPSLLD $16, Y1, Y2; \
	VPSUBD Y2, Y0, Y0; \
	VPADDD Y1, Y0, Y0; \
	VEXTRACTI128 $1, Y0, X1; \
	VPADDD  X1, X0, X0; \
	VPSHUFD $0x4e, X0, X1; \
	VPADDD  X1, X0, X0; \
	VPSHUFD $0xb1, X0, X1; \
	VPADDD  X1, X0, X0; \
	VMOVD   X0, AX; \
	VZEROUPPER

#define DISCARD(v, offset)
#define COPY(v, offset) VMOVDQU v, offset(DI)

// func sumAVX2(src *byte, n int) uint32
TEXT ·sumAVX2(SB), NOSPLIT, $0-20
	MOVQ src+0(FP), SI
	MOVQ n+8(FP), CX
	SUM(DISCARD)
	MOVL AX, ret+16(FP)
	RET

// func copySumAVX2(dst, src *byte, n int) uint32
TEXT ·copySumAVX2(SB), NOSPLIT, $0-28
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	SUM(COPY)
	MOVL AX, ret+24(FP)
	RET
