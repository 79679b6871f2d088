// Vectors of the machine's own width: SSE, AVX or AVX-512 on x86, and NEON on 64-bit Arm.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined(__AVX__)
#include <immintrin.h>
#endif

// TILE rows of two vectors each must fit in the registers.
#if defined(__AVX512F__)
enum { LANES = 16, TILE = 12 };
#elif defined(__AVX__)
enum { LANES = 8, TILE = 6 };
#elif defined(__aarch64__)
enum { LANES = 4, TILE = 12 };
#else
enum { LANES = 4, TILE = 6 };
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
// Given a count, clang would unroll a loop before inlining has made its length a constant, and keep the sums in memory.
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define AT(address) (*(floats *)(address))
#define INTS_AT(address) (*(ints *)(address))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)

// Runs CALL(rows) with a constant, so that the compiler keeps that many rows' sums in registers.
#define CASE(rows, most, CALL) case rows: if (rows <= most) { CALL(rows); } break;
#define FOR_HEIGHT(height, most, CALL) switch (height) { \
    CASE(1, most, CALL) CASE(2, most, CALL) CASE(3, most, CALL) CASE(4, most, CALL) \
    CASE(5, most, CALL) CASE(6, most, CALL) CASE(7, most, CALL) CASE(8, most, CALL) \
    CASE(9, most, CALL) CASE(10, most, CALL) CASE(11, most, CALL) CASE(12, most, CALL) }

INLINE int64_t parts(int64_t total, int64_t size) { return (total + size - 1) / size; }
INLINE int64_t padded(int64_t total, int64_t size) { return parts(total, size) * size; }
INLINE floats all(float x) { return x - (floats){0}; }
INLINE floats either(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

// x86's maximum gives `b` if either is NaN, as the comparison does.
#if defined(__AVX512F__)
INLINE floats larger(floats a, floats b) { return (floats)_mm512_max_ps((__m512)a, (__m512)b); }
#elif defined(__AVX__)
INLINE floats larger(floats a, floats b) { return (floats)_mm256_max_ps((__m256)a, (__m256)b); }
#else
INLINE floats larger(floats a, floats b) { return either(a > b, a, b); }
#endif

INLINE ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return INTS_AT(numbers);
}

// Each lane changes places with the one whose number differs in the bit `step`.
INLINE floats swapped(floats x, int step) {
#ifdef __clang__
    floats result = x;
    UNROLLED for (int lane = 0; lane < LANES; lane++) result[lane] = x[lane ^ step];
    return result;
#else
    return __builtin_shuffle(x, lane_numbers() ^ step);
#endif
}

INLINE float sum_of(floats x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2) x += swapped(x, step);
    return x[0];
}

INLINE float largest_of(floats x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2) x = larger(x, swapped(x, step));
    return x[0];
}

// Adding this rounds to a whole number, which is then in the low bits.
#define ROUNDER 12582912.0f

// 2^n times a Taylor series of the rest. It is 0 far below zero, and keeps a NaN.
INLINE floats exp_of(floats given) {
    floats x = either(given > 88.0f, all(88.0f), given);
    floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    floats rest = x - n * 0.693359375f + n * 2.12194440e-4f, series = all(1.0f);
    UNROLLED for (int term = 7; term; term--) series = 1.0f + series * (rest * (1.0f / term));
    return either(given < -87.0f, all(0.0f), series * (floats)(((ints)shifted + 127) << 23));
}

INLINE float dot(const float *a, const float *b, int64_t width) {
    floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) sums += AT(a + i) * AT(b + i);
    float sum = sum_of(sums);
    for (; i < width; i++) sum += a[i] * b[i];
    return sum;
}

static void rms_norm(float *out, const float *x, const float *weight, int64_t width, float epsilon) {
    float inverse = 1.0f / sqrtf(dot(x, x, width) / width + epsilon);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * inverse * weight[i];
}
