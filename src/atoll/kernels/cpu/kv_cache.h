// The pages of the KV cache, and how a key and a value get into them. `reference/kv_pages.py` describes the layout and
// the quantization, and has the same computation in torch.

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { PAGE = 16, MAX_HADAMARD = 64 };
enum { KEY_SCALES, ANCHOR_WEIGHTS, VALUE_SCALES, NUM_SCALES };

typedef struct {
    char *keys, *values;
    float *means;
    uint16_t *anchors, *scales;
    int64_t num_queries, num_keys, key_width, value_width, window;
    int64_t bits;  // 32 and 16 are floats, 8 and 4 are integers.
    float scale, softcap;
} Attention;

INLINE int is_quantized_cache(const Attention *a) { return a->bits <= 8; }
INLINE int64_t stored_value_width(const Attention *a) { return a->bits == 4 ? padded(a->value_width, 32) : padded(a->value_width, 16); }

INLINE int64_t stored_key_width(const Attention *a) {
    return a->bits == 4 ? padded(a->key_width, 32) : a->bits == 8 ? padded(a->key_width, 16) : a->key_width;
}

// `place` is a page's number times the number of key heads, plus a head's.
INLINE char *keys_of(const Attention *a, int64_t place) { return a->keys + place * stored_key_width(a) * (PAGE / 8) * a->bits; }
INLINE char *values_of(const Attention *a, int64_t place) { return a->values + place * stored_value_width(a) * (PAGE / 8) * a->bits; }
INLINE uint16_t *anchor_of(const Attention *a, int64_t place) { return a->anchors + place * a->key_width; }
INLINE uint16_t *scales_of(const Attention *a, int64_t place, int which) { return a->scales + (place * NUM_SCALES + which) * PAGE; }

INLINE uint16_t nearest_bfloat16(float x) {
    uint32_t word;
    memcpy(&word, &x, 4);
    return x == x ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fc0;
}

INLINE float bfloat16_value(uint16_t stored) {
    uint32_t word = (uint32_t)stored << 16;
    float x;
    memcpy(&x, &word, 4);
    return x;
}

// LANES stored numbers as floats. With 4 bits, `nibble` is 0 for the low half of each byte and 1 for the high half.
// GCC widens generic vectors a few lanes at a time, hence the intrinsics.
INLINE floats cached_floats(int bits, const void *at, int nibble) {
    if (bits == 32) return AT(at);
#if defined(__AVX512F__)
    ints words = (ints)(bits == 16 ? _mm512_cvtepu16_epi32(_mm256_loadu_si256(at)) : _mm512_cvtepi8_epi32(_mm_loadu_si128(at)));
#elif defined(__AVX2__)
    ints words = (ints)(bits == 16 ? _mm256_cvtepu16_epi32(_mm_loadu_si128(at)) : _mm256_cvtepi8_epi32(_mm_loadl_epi64(at)));
#elif defined(__aarch64__)
    int32_t four;
    memcpy(&four, at, 4);
    ints words = bits == 16 ? (ints)vmovl_u16(vld1_u16(at)) : (ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
#else
    typedef uint16_t stored_halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef int8_t stored_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    ints words = bits == 16 ? __builtin_convertvector(*(stored_halves *)at, ints) : __builtin_convertvector(*(stored_bytes *)at, ints);
#endif
    if (bits == 16) return (floats)(words << 16);
    if (bits == 4) words = nibble ? words >> 4 : words << 28 >> 28;
    return __builtin_convertvector(words, floats);
}

INLINE float dot_anchor(const float *x, const uint16_t *anchor, int64_t width) {
    floats sums = {0};
    int64_t d = 0;
    for (; d + LANES <= width; d += LANES) sums += AT(x + d) * cached_floats(16, anchor + d, 0);
    float sum = sum_of(sums);
    for (; d < width; d++) sum += x[d] * bfloat16_value(anchor[d]);
    return sum;
}

INLINE void rotate_blocks(int block, float *x, int64_t width) {
    for (float *own = x; own < x + width; own += block) {
        floats vectors[MAX_HADAMARD / LANES];
        UNROLLED for (int v = 0; v < block / LANES; v++) {
            vectors[v] = AT(own + v * LANES) * (1 / sqrtf(block));
            UNROLLED for (int step = 1; step < LANES; step *= 2)
                vectors[v] = swapped(vectors[v], step) + vectors[v] * either((lane_numbers() & step) != 0, all(-1), all(1));
        }
        UNROLLED for (int step = 1; step < block / LANES; step *= 2) UNROLLED for (int v = 0; v < block / LANES; v++) {
            if (v & step) continue;
            floats low = vectors[v], high = vectors[v + step];
            vectors[v] = low + high, vectors[v + step] = low - high;
        }
        UNROLLED for (int v = 0; v < block / LANES; v++) AT(own + v * LANES) = vectors[v];
    }
}

// Pads `x` with zeros from `width` to `stored_width`, and rotates it. The rotation is its own inverse.
static void hadamard_rotate(float *x, int64_t width, int64_t stored_width) {
    if (width < stored_width) memset(x + width, 0, 4 * (stored_width - width));
    if (stored_width % MAX_HADAMARD == 0) rotate_blocks(MAX_HADAMARD, x, stored_width);
    else if (stored_width % 32 == 0) rotate_blocks(32, x, stored_width);
    else rotate_blocks(16, x, stored_width);
}

// Stores the levels of `x`, `stride` bytes apart, and gives their scale.
static uint16_t store_levels(const float *x, int64_t width, int bits, char *to, int64_t stride) {
    floats highest = {0}, lowest = {0}, products = {0}, squares = {0};
    for (int64_t d = 0; d < width; d += LANES) highest = larger(highest, AT(x + d)), lowest = larger(lowest, -AT(x + d));
    float high = largest_of(highest), low = largest_of(lowest), limit = 1 << (bits - 1);
    float step = bfloat16_value(nearest_bfloat16((high > low ? -high : low) / limit));
    _Alignas(64) int32_t levels[width];
    for (int64_t d = 0; d < width; d += LANES) {
        floats level = larger(AT(x + d) / (step ? step : 1), all(-limit));
        level = (either(level > limit - 1, all(limit - 1), level) + ROUNDER) - ROUNDER;
        products += level * AT(x + d), squares += level * level;
        INTS_AT(levels + d) = __builtin_convertvector(level, ints);
    }
    int64_t count = width * bits / 8;
    for (int64_t d = 0; bits == 4 && d < count; d += LANES) INTS_AT(levels + d) = (INTS_AT(levels + d) & 15) | INTS_AT(levels + count + d) << 4;
    for (int64_t d = 0; d < count; d++) to[d * stride] = levels[d];
    return nearest_bfloat16(sum_of(products) / MAX(sum_of(squares), 1));
}

static void store_floats(const Attention *a, int64_t place, int64_t offset, const float *key, const float *value) {
    int64_t first = offset * stored_value_width(a);
    if (a->bits == 32) {
        float *keys = (float *)keys_of(a, place);
        for (int64_t d = 0; d < a->key_width; d++) keys[d * PAGE + offset] = key[d];
        memcpy((float *)values_of(a, place) + first, value, 4 * a->value_width);
        return;
    }
    uint16_t *keys = (uint16_t *)keys_of(a, place), *values = (uint16_t *)values_of(a, place) + first;
    for (int64_t d = 0; d < a->key_width; d++) keys[d * PAGE + offset] = nearest_bfloat16(key[d]);
    for (int64_t d = 0; d < a->value_width; d++) values[d] = nearest_bfloat16(value[d]);
}

// The earlier tokens of the page must be there.
static void store_quantized(const Attention *a, int64_t place, int64_t offset, const float *key, const float *value) {
    int64_t key_width = stored_key_width(a), value_width = stored_value_width(a);
    _Alignas(64) float x[MAX(key_width, value_width)];
    uint16_t *anchor = anchor_of(a, place);
    for (int64_t d = 0; !offset && d < a->key_width; d++) anchor[d] = nearest_bfloat16(key[d]);
    for (int64_t d = 0; d < a->key_width; d++) x[d] = bfloat16_value(anchor[d]);
    uint16_t weight = nearest_bfloat16(dot(key, x, a->key_width) / (dot(x, x, a->key_width) + 1e-20f));
    for (int64_t d = 0; d < a->key_width; d++) x[d] = key[d] - bfloat16_value(weight) * x[d];
    hadamard_rotate(x, a->key_width, key_width);
    scales_of(a, place, ANCHOR_WEIGHTS)[offset] = weight;
    scales_of(a, place, KEY_SCALES)[offset] = store_levels(x, key_width, a->bits, keys_of(a, place) + offset, PAGE);

    memcpy(x, value, 4 * a->value_width);
    hadamard_rotate(x, a->value_width, value_width);
    char *row = values_of(a, place) + offset * value_width * a->bits / 8;
    scales_of(a, place, VALUE_SCALES)[offset] = store_levels(x, value_width, a->bits, row, 1);
}

// The mean of a full page's keys, as they are stored.
static void store_mean_key(const Attention *a, int64_t place) {
    int64_t width = stored_key_width(a), rows = a->bits == 4 ? width / 2 : width, size = MAX(a->bits / 8, 1);
    _Alignas(64) float mean[width];
    for (int64_t d = 0; d < width; d++) {
        floats sums = {0};
        for (int t = 0; t < PAGE; t += LANES) {
            floats key = cached_floats(a->bits, keys_of(a, place) + (d % rows * PAGE + t) * size, d / rows);
            if (is_quantized_cache(a)) key *= cached_floats(16, scales_of(a, place, KEY_SCALES) + t, 0);
            sums += key;
        }
        mean[d] = sum_of(sums) / PAGE;
    }
    if (is_quantized_cache(a)) {
        float weight = 0;
        for (int t = 0; t < PAGE; t++) weight += bfloat16_value(scales_of(a, place, ANCHOR_WEIGHTS)[t]) / PAGE;
        hadamard_rotate(mean, width, width);
        for (int64_t d = 0; d < a->key_width; d++) mean[d] += weight * bfloat16_value(anchor_of(a, place)[d]);
    }
    memcpy(a->means + place * a->key_width, mean, 4 * a->key_width);
}
