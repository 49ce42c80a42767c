// Vectors, and the few operations that differ between AVX2 and AVX-512.
//
// The build sets VECTOR_BITS, and forbids the compiler to fuse or reorder arithmetic. So a result
// depends only on the order in which this code adds, which never depends on the batch.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define NO_UNROLL _Pragma("GCC unroll 1")

constexpr int LANES = VECTOR_BITS / 32;
constexpr int CACHE_LINE = 64;
using Floats = float __attribute__((vector_size(VECTOR_BITS / 8)));
using Ints = int32_t __attribute__((vector_size(VECTOR_BITS / 8)));
// A word holds a pair of 16-bit numbers, the first in its low half.
using Words = uint32_t __attribute__((vector_size(VECTOR_BITS / 8)));

template <class T> INLINE T load(const void* source) {
    T value;
    memcpy(&value, source, sizeof value);
    return value;
}

template <class T> INLINE void store(void* target, T value) { memcpy(target, &value, sizeof value); }

// `add_int16_pairs` and `add_bf16_pairs` add both products of each lane's pairs to that lane's sum.
#if VECTOR_BITS == 512
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Words widen_int8(const char* bytes) { return (Words)_mm512_cvtepi8_epi16(load<__m256i>(bytes)); }
INLINE Ints add_int16_pairs(Ints sums, Words a, Words b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
INLINE Floats add_bf16_pairs(Floats sums, Words a, Words b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
#else
// Adds in place. Left to choose among the instruction's forms, GCC shuffles a tile's sums between registers.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}
INLINE Words widen_int8(const char* bytes) { return (Words)_mm256_cvtepi8_epi16(load<__m128i>(bytes)); }
INLINE Ints add_int16_pairs(Ints sums, Words a, Words b) {
    sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    asm("" : "+x"(sums));  // Or the compiler regroups these sums, and runs out of registers.
    return sums;
}
#endif

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat(uint32_t value) { return value + Words{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// A bfloat16 is the high half of a float.
INLINE Floats first_bf16(Words pairs) { return (Floats)(pairs << 16); }
INLINE Floats second_bf16(Words pairs) { return (Floats)(pairs & 0xFFFF0000); }
INLINE float from_bf16(uint16_t half) {
    uint32_t bits = uint32_t{half} << 16;
    return load<float>(&bits);
}
INLINE uint16_t to_bf16(float value) {  // To nearest, ties to even.
    uint32_t bits = load<uint32_t>(&value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
INLINE uint32_t bf16_pair(float first, float second) { return to_bf16(first) | uint32_t{to_bf16(second)} << 16; }

INLINE float sum_of(Floats values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

INLINE float max_of(Floats values) {
    float most = values[0];
    for (int lane = 1; lane < LANES; lane++) most = values[lane] > most ? values[lane] : most;
    return most;
}

// Adding this to a small float rounds it to an integer, which ends up in the low bits of the sum.
constexpr float ROUNDER = 0x1.8p23f;

// e^x as 2^n * e^r, with a Taylor series for the small r. The clamp keeps products from going subnormal.
INLINE Floats exponential(Floats x) {
    x = x < -60 ? splat(-60.f) : x > 60 ? splat(60.f) : x;
    Floats n = multiply_add(x, splat(1.44269504f), splat(ROUNDER));
    Floats r = multiply_add(n - ROUNDER, splat(-0.693147181f), x);
    Floats series = splat(1.f / 720);
    constexpr float COEFFICIENTS[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLL for (float coefficient : COEFFICIENTS) series = multiply_add(series, r, splat(coefficient));
    return series * (Floats)(((Words)n + 127) << 23);
}

// sums[r][c] += rows[r][k] * the first halves, then rows[r][k + 1] * the second halves, of C vectors of pairs
// that lie `gap` bytes apart.
template <int R, int C>
INLINE void add_widened_pairs(Floats (&sums)[R][C], const float* const (&rows)[R], long k, const char* pairs, long gap) {
    UNROLL for (int half = 0; half < 2; half++) {
        asm("" : "+r"(pairs));  // Load them again for the second half: AVX2 has no registers to keep them in.
        Floats weights[C];
        UNROLL for (int c = 0; c < C; c++) {
            Words words = load<Words>(pairs + c * gap);
            weights[c] = half ? second_bf16(words) : first_bf16(words);
        }
        UNROLL for (int r = 0; r < R; r++) {
            Floats input = splat(rows[r][k + half]);
            UNROLL for (int c = 0; c < C; c++) sums[r][c] = multiply_add(input, weights[c], sums[r][c]);
        }
    }
}
