// The kernel's four AVX-512 instructions, as Intel's manual defines them. With these,
// its 512-bit layouts and tiles run on a CPU that has only AVX2.
#include <immintrin.h>

#include <cstdint>

namespace emulated {

typedef int8_t Int8s __attribute__((vector_size(32)));
typedef int16_t Int16s __attribute__((vector_size(64)));
typedef int32_t Int32s __attribute__((vector_size(64)));
typedef uint32_t Pairs __attribute__((vector_size(64)));

union Halves {
    __m512 whole;
    __m256 half[2];
};

static inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
    Halves x = {a}, y = {b}, z = {c};
    z.half[0] = _mm256_fmadd_ps(x.half[0], y.half[0], z.half[0]);
    z.half[1] = _mm256_fmadd_ps(x.half[1], y.half[1], z.half[1]);
    return z.whole;
}

// The odd element comes first.
static inline __m512 dpbf16(__m512 sums, __m512bh a, __m512bh b) {
    sums = fmadd((__m512)((Pairs)a & 0xFFFF0000), (__m512)((Pairs)b & 0xFFFF0000), sums);
    return fmadd((__m512)((Pairs)a << 16), (__m512)((Pairs)b << 16), sums);
}

static inline __m512i dpwssd(__m512i sums, __m512i a, __m512i b) {
    Int32s even = ((Int32s)((Pairs)a << 16) >> 16) * ((Int32s)((Pairs)b << 16) >> 16);
    return (__m512i)((Int32s)sums + even + ((Int32s)a >> 16) * ((Int32s)b >> 16));
}

static inline __m512i cvtepi8(__m256i bytes) { return (__m512i) __builtin_convertvector((Int8s)bytes, Int16s); }

}  // namespace emulated

#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_dpwssd_epi32 emulated::dpwssd
#define _mm512_cvtepi8_epi16 emulated::cvtepi8
