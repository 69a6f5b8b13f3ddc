// How weights are stored, and reading them as floats.

#pragma once
#include <string.h>

#include "vectors.h"

typedef enum { FP32, BF16, INT8 } Format;

INLINE int64_t size_of(Format format) { return format == FP32 ? 4 : format == BF16 ? 2 : 1; }

INLINE float one_weight(const char *row, int64_t k, Format format) {
    if (format != BF16) return format == FP32 ? ((const float *)row)[k] : ((const int8_t *)row)[k];
    union { uint32_t bits; float value; } widened = {(uint32_t)((const uint16_t *)row)[k] << 16};
    return widened.value;
}

#if defined(__AVX2__)

// In assembly, since gcc would load floats again for each use, and widen each half of a vector on its own.
INLINE Vector load_weights(const char *row, int64_t k, Format format) {
    const char *at = row + k * size_of(format);
    Vector wide;
    if (format == FP32) __asm__("vmovups %1, %0" : "=v"(wide) : "m"(*(const char (*)[4 * LANES])at));
    if (format == INT8) __asm__("vpmovsxbd %1, %0; vcvtdq2ps %0, %0" : "=v"(wide) : "m"(*(const char (*)[LANES])at));
    if (format == BF16) {
        const char (*halves)[2 * LANES] = (const void *)at;
#if defined(__AVX512F__)
        __asm__("vpmovzxwd %1, %0; vpslld $16, %0, %0" : "=v"(wide) : "m"(*halves));
#else  // One shuffle of bytes, in which 0x80 is a zero, leaves more of the processor to the multiplications.
        static const uint32_t order[8] __attribute__((aligned(32))) = {
            0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
        __asm__("vbroadcasti128 %1, %0; vpshufb %2, %0, %0" : "=x"(wide) : "m"(*halves), "m"(order));
#endif
    }
    return wide;
}

#elif __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__

// Interleaving puts each weight into the high end of a lane.
INLINE Vector load_weights(const char *row, int64_t k, Format format) {
    typedef int64_t Pair __attribute__((vector_size(16)));
    typedef int16_t Halves __attribute__((vector_size(16)));
    typedef int8_t Bytes __attribute__((vector_size(16)));
    if (format == FP32) return load((const float *)row + k);
    int64_t four = 0;
    memcpy(&four, row + k * size_of(format), 4 * size_of(format));
    Bytes bytes = (Bytes)(Pair){four, 0};
    if (format == INT8) bytes = SHUFFLE(Bytes, bytes, bytes, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    Halves high = SHUFFLE(Halves, (Halves){0}, (Halves)bytes, 0, 8, 1, 9, 2, 10, 3, 11);
    return format == BF16 ? (Vector)high : __builtin_convertvector((Integers)high >> 24, Vector);
}

#else
#error "The kernels need a little-endian processor."
#endif
