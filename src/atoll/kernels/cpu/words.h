// Operations on vectors of 32-bit words, for which compilers need to be told the instruction. A quad is four words.

typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef __clang__
#define NOT_INLINE static __attribute__((noinline))
#else
#define NOT_INLINE static __attribute__((noinline, noclone))
#endif
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#define UNROLLED_BY_FOUR _Pragma("GCC unroll 4")

// Keeps the compiler from regrouping a chain of integer sums, which would spill its terms.
#if defined(__x86_64__)
#include <immintrin.h>
#define IN_REGISTER(x) __asm__("" : "+v"(x))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define IN_REGISTER(x) __asm__("" : "+w"(x))
#else
#define IN_REGISTER(x)
#endif

// X86 names an intrinsic of the vectors' own width, if the CPU has all those that are used here.
#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i x86_ints;
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define X86(name) _mm256_##name
typedef __m256i x86_ints;
#elif defined(__SSSE3__) && !defined(__AVX__)
#define X86(name) _mm_##name
typedef __m128i x86_ints;
#endif

// 16 bytes for each quad, from places that are `stride` apart.
INLINE words load_quads(const char *from, int64_t stride) {
#define QUAD(index) _mm_loadu_si128((const __m128i *)(from + index * stride))
#if defined(__AVX512F__)
    return (words)_mm512_inserti32x4(_mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi128_si512(QUAD(0)), QUAD(1), 1), QUAD(2), 2), QUAD(3), 3);
#elif defined(__AVX__)
    return (words)_mm256_insertf128_si256(_mm256_castsi128_si256(QUAD(0)), QUAD(1), 1);
#else
    words result;
    memcpy(&result, from, 16);
    return result;
#endif
}

// Within each quad, these interleave the low or the high halves of two vectors, by words or by pairs of words.
#ifdef X86
#define ZIP(name, intrinsic, ...) INLINE words name(words a, words b) { return (words)X86(intrinsic)((x86_ints)a, (x86_ints)b); }
#elif defined(__clang__)
#define ZIP(name, intrinsic, ...) INLINE words name(words a, words b) { \
    words result; \
    UNROLLED for (int lane = 0; lane < LANES; lane++) { \
        int source = (int[]){__VA_ARGS__}[lane % 4]; \
        result[lane] = (source < 4 ? a : b)[lane / 4 * 4 + source % 4]; \
    } \
    return result; }
#else
#define ZIP(name, intrinsic, ...) INLINE words name(words a, words b) { \
    ints source = __builtin_shuffle((ints){__VA_ARGS__}, lane_numbers() & 3); \
    return __builtin_shuffle(a, b, (lane_numbers() & ~3) + (source & 3) + (source >> 2) * LANES); }
#endif
ZIP(zip_low, unpacklo_epi32, 0, 4, 1, 5)
ZIP(zip_high, unpackhi_epi32, 2, 6, 3, 7)
ZIP(zip_low_pairs, unpacklo_epi64, 0, 1, 4, 5)
ZIP(zip_high_pairs, unpackhi_epi64, 2, 3, 6, 7)

// The word that starts at byte 1, 2 or 3 of `first`.
INLINE words straddling(words first, words second, unsigned byte) {
#ifdef __AVX512VBMI2__
    return (words)_mm512_shrdv_epi32((__m512i)first, (__m512i)second, _mm512_set1_epi32(8 * byte));
#else
    return first >> 8 * byte | second << (32 - 8 * byte);
#endif
}

// Each byte of `codes` is below 16, and selects a byte of its quad of `table`.
INLINE words look_up(words table, words codes) {
#if defined(X86)
    return (words)X86(shuffle_epi8)((x86_ints)table, (x86_ints)codes);
#elif defined(__aarch64__)
    return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
    NOT_UNROLLED for (int i = 0; i < 4 * LANES; i++) ((uint8_t *)&codes)[i] = ((uint8_t *)&table)[((uint8_t *)&codes)[i]];
    return codes;
#endif
}

// The fp16 numbers in the low halves of the words.
INLINE floats from_half(words x) {
#if defined(__AVX512F__)
    return (floats)_mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x));
#elif defined(__AVX2__) && defined(__F16C__)
    __m256i halves = (__m256i)(x & 0xffff);
    return (floats)_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#elif defined(__aarch64__)
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)x)));
#else
    ints size = (ints)(x & 0x7fff);
    floats normal = (floats)(((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000));
    return (floats)((words)either(size < 0x400, __builtin_convertvector(size, floats) * 0x1p-24f, normal) | (x & 0x8000) << 16);
#endif
}

INLINE ints larger_ints(ints a, ints b) {
#if defined(__AVX2__) && defined(X86)
    return (ints)X86(max_epi32)((x86_ints)a, (x86_ints)b);
#else
    return (ints)either(a > b, (floats)a, (floats)b);
#endif
}

// `a * b + c`. Left to themselves, compilers round it once in some loops and twice in others.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__AVX512F__)
    return (floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
#elif defined(__FMA__)
    return (floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#elif defined(__aarch64__)
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

// The sums of neighbouring products of signed bytes. If `are_small`, no byte of `a` is negative.
INLINE shorts pair_products(words a, words b, int are_small) {
#ifdef X86
    if (are_small) return (shorts)X86(maddubs_epi16)((x86_ints)a, (x86_ints)b);
#endif
    return ((shorts)a << 8 >> 8) * ((shorts)b << 8 >> 8) + ((shorts)a >> 8) * ((shorts)b >> 8);
}

INLINE ints pair_sums(shorts x) {
#if defined(X86)
    return (ints)X86(madd_epi16)((x86_ints)x, X86(set1_epi16)(1));
#elif defined(__aarch64__)
    return (ints)vpaddlq_s16((int16x8_t)x);
#else
    return ((ints)x << 16 >> 16) + ((ints)x >> 16);
#endif
}

// Values `index` on of a row in fp32 or bf16.
INLINE floats load_values(const void *row, int64_t index, int is_bfloat16) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    if (!is_bfloat16) return AT((const float *)row + index);
#ifdef __AVX512F__
    return (floats)((words)_mm512_cvtepu16_epi32((__m256i) * (const halves *)((const uint16_t *)row + index)) << 16);
#else
    return (floats)(__builtin_convertvector(*(const halves *)((const uint16_t *)row + index), words) << 16);
#endif
}

INLINE void store_values(void *row, int64_t index, floats x, int is_bfloat16) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    if (!is_bfloat16) {
        AT((float *)row + index) = x;
        return;
    }
    words nearest_even = (words)x + 0x7fff + ((words)x >> 16 & 1);
    *(halves *)((uint16_t *)row + index) = __builtin_convertvector((words)either(x == x, (floats)nearest_even, all(NAN)) >> 16, halves);
}
