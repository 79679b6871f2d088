// Decoders for the block types of `quantized/block_types.py`. They read the blocks where they lie, in a mapped file.
//
// Each lane works on its own row of the matrix. `transpose` turns a chunk of LANES rows into vectors that hold the same
// four bytes of each row, and a decoder turns those into groups of 32 weights, with plain shifts and masks.

enum { GROUP_SIZE = 32, GROUP_WORDS = GROUP_SIZE / 4, GROUP_VECTORS = GROUP_SIZE / LANES };
enum { CHUNK_GROUPS = 8, CHUNK_INPUTS = CHUNK_GROUPS * GROUP_SIZE, MAX_CHUNK_BYTES = 288 };

// VNNI multiplies unsigned bytes by signed ones, so a level that needs all eight bits is stored plus this.
#if defined(DOT_BYTES) && !defined(DOT_PAIRS)
enum { BYTE_ZERO = 128 };
#else
enum { BYTE_ZERO = 0 };
#endif

// NIBBLES: codes are below 16. HALVES: each half of a group has its own scale. OFFSETS: each scale has an offset.
enum { NIBBLES = 1, HALVES = 2, OFFSETS = 4 };

// The name, the bytes of a chunk, the code that stands for zero, and the traits. `library.py` repeats the order.
#define BLOCK_TYPES(X) \
    X(Q4_0, 144, 8, NIBBLES) \
    X(Q4_1, 160, 0, NIBBLES | OFFSETS) \
    X(Q5_0, 176, 16, 0) \
    X(Q5_1, 192, 0, OFFSETS) \
    X(Q8_0, 272, BYTE_ZERO, 0) \
    X(Q2_K, 84, 0, HALVES | OFFSETS) \
    X(Q3_K, 110, 4, HALVES) \
    X(Q4_K, 144, 0, NIBBLES | OFFSETS) \
    X(Q5_K, 176, 0, OFFSETS) \
    X(Q6_K, 210, 32, HALVES) \
    X(IQ4_NL, 144, BYTE_ZERO, 0) \
    X(IQ4_XS, 136, BYTE_ZERO, 0) \
    X(MXFP4, 136, BYTE_ZERO, 0) \
    X(NF4, 144, BYTE_ZERO, 0) \
    X(FP8, 288, BYTE_ZERO, 0)

#define KIND_OF(name, ...) name,
enum { LAST_PLAIN_KIND = INT8, BLOCK_TYPES(KIND_OF) };

typedef struct {
    int chunk_bytes, zero, traits;
} BlockType;

#define TYPE_OF(name, ...) [name] = {__VA_ARGS__},
static const BlockType block_types[] = {BLOCK_TYPES(TYPE_OF)};

// A weight is `(code - zero) * scale + offset`. Each word has four codes.
typedef struct {
    words codes[GROUP_WORDS];
    floats scales[2], offsets[2];
} Group;

// Transposes four vectors within each quad.
INLINE void transpose_quads(words *to, const words *rows) {
    words low01 = zip_low(rows[0], rows[1]), high01 = zip_high(rows[0], rows[1]);
    words low23 = zip_low(rows[2], rows[3]), high23 = zip_high(rows[2], rows[3]);
    to[0] = zip_low_pairs(low01, low23), to[1] = zip_high_pairs(low01, low23);
    to[2] = zip_low_pairs(high01, high23), to[3] = zip_high_pairs(high01, high23);
}

enum { FAR_AHEAD_BYTES = 8192 };

// Into the L1 cache. On Zen 5 that reads memory up to a quarter faster than `PREFETCH`.
#define FETCH(address) __builtin_prefetch(address, 0, 3)

// Fetches the next bytes of a stream, and gives their end. Those further on go to the L2 cache, which can wait for more at once.
INLINE const char *fetch_stream(const char *at, int num_bytes) {
    UNROLLED for (int line = 0; line < num_bytes; line += 64) FETCH(at + line), PREFETCH(at + line + FAR_AHEAD_BYTES);
    return at + num_bytes;
}

// From `num_bytes` of each of LANES rows to a vector for each word. It reads each row up to a multiple of 16 bytes.
// Meanwhile it fetches half as many bytes from `ahead` on, unless that is NULL.
static void transpose(words *to, const char *from, int64_t stride, int64_t num_bytes, const char *ahead) {
    const char *end = from + num_bytes;
    words rows[8];
#ifdef __AVX512F__
    // Loads of 32 bytes are half as many.
    NOT_UNROLLED for (; from + 16 < end; from += 32, to += 8) {
        if (ahead) ahead = fetch_stream(ahead, LANES * 16);
#define HALF(row) _mm256_loadu_si256((const __m256i *)(from + (row) * stride))
        UNROLLED for (int i = 0; i < 8; i++) rows[i] = (words)_mm512_inserti64x4(_mm512_castsi256_si512(HALF(i + i / 4 * 4)), HALF(i + i / 4 * 4 + 4), 1);
        transpose_quads(rows, rows), transpose_quads(rows + 4, rows + 4);
        UNROLLED for (int i = 0; i < 4; i++) {
            to[i] = (words)_mm512_shuffle_i32x4((__m512i)rows[i], (__m512i)rows[4 + i], 0x88);
            to[4 + i] = (words)_mm512_shuffle_i32x4((__m512i)rows[i], (__m512i)rows[4 + i], 0xdd);
        }
    }
#endif
    NOT_UNROLLED for (; from < end; from += 16, to += 4) {
        if (ahead) ahead = fetch_stream(ahead, LANES * 8);
        UNROLLED for (int i = 0; i < 4; i++) rows[i] = load_quads(from + i * stride, 4 * stride);
        transpose_quads(to, rows);
    }
}

// These take transposed rows, and a place in bytes.
INLINE words word_at(const words *w, unsigned at) { return at % 4 ? straddling(w[at / 4], w[at / 4 + 1], at % 4) : w[at / 4]; }
INLINE words byte_at(const words *w, unsigned at) { return w[at / 4] >> at % 4 * 8 & 255; }
INLINE floats half_at(const words *w, unsigned at) { return from_half(w[at / 4] >> at % 4 * 8); }

INLINE floats to_floats(words x) { return __builtin_convertvector((ints)x, floats); }
// In each byte, the `count` bits from bit `first` on.
INLINE words bits_of(words x, unsigned first, unsigned count) { return x >> first & ((1u << count) - 1) * 0x01010101; }

// Rounds a group's values to bytes. A lane that is not finite gets a NaN for its scale.
INLINE void round_to_bytes(Group *to, const floats *values) {
    ints most = {0};
    UNROLLED_BY_FOUR for (int k = 0; k < GROUP_SIZE; k++) most = larger_ints(most, (ints)values[k] & 0x7fffffff);
    floats size = (floats)most, factor = either(size > 1e-30f, 127.0f / size, all(0));
    to->scales[0] = size * (1.0f / 127) + (size - size);
    NOT_UNROLLED for (int j = 0; j < GROUP_WORDS; j++) {
        // With 128 added, the low 16 bits of each sum hold one byte and nothing else.
        words codes[4];
        UNROLLED for (int k = 0; k < 4; k++) codes[k] = (words)(values[4 * j + k] * factor + (ROUNDER + 128));
        to->codes[j] = (((codes[0] | codes[1] << 8) & 0xffff) | codes[2] << 16 | codes[3] << 24) ^ (128u - BYTE_ZERO) * 0x01010101;
    }
}

// Gives group `g` of the chunk `w`.
#define DECODER(name) INLINE void decode_##name(Group *to, const words *w, unsigned g)

INLINE void split_nibbles(Group *to, const words *w, unsigned at) {
    UNROLLED for (int j = 0; j < 4; j++) {
        words both = word_at(w, at + 4 * j);
        to->codes[j] = bits_of(both, 0, 4), to->codes[4 + j] = bits_of(both, 4, 4);
    }
}

// The multiplication moves four neighbouring bits to a byte each.
INLINE void add_fifth_bits(Group *to, words bits) {
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] |= (bits >> 4 * j & 15) * 0x02040810 & 0x10101010;
}

INLINE void look_up_nibbles(Group *to, const words *w, unsigned at, const int8_t *levels) {
    words table = load_quads((const char *)levels, 0) ^ BYTE_ZERO * 0x01010101u;
    split_nibbles(to, w, at);
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] = look_up(table, to->codes[j]);
}

DECODER(Q4_0) {
    to->scales[0] = half_at(w, 18 * g);
    split_nibbles(to, w, 18 * g + 2);
}

DECODER(Q4_1) {
    to->scales[0] = half_at(w, 20 * g), to->offsets[0] = half_at(w, 20 * g + 2);
    split_nibbles(to, w, 20 * g + 4);
}

DECODER(Q5_0) {
    to->scales[0] = half_at(w, 22 * g);
    split_nibbles(to, w, 22 * g + 6);
    add_fifth_bits(to, word_at(w, 22 * g + 2));
}

DECODER(Q5_1) {
    to->scales[0] = half_at(w, 24 * g), to->offsets[0] = half_at(w, 24 * g + 2);
    split_nibbles(to, w, 24 * g + 8);
    add_fifth_bits(to, word_at(w, 24 * g + 4));
}

DECODER(Q8_0) {
    to->scales[0] = half_at(w, 34 * g);
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] = word_at(w, 34 * g + 2 + 4 * j) ^ BYTE_ZERO * 0x01010101u;
}

DECODER(Q2_K) {
    UNROLLED for (int half = 0; half < 2; half++) {
        words factors = byte_at(w, 2 * g + half);
        to->scales[half] = half_at(w, 80) * to_floats(factors & 15), to->offsets[half] = -half_at(w, 82) * to_floats(factors >> 4);
    }
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] = bits_of(w[4 + g / 4 * 8 + j], g % 4 * 2, 2);
}

DECODER(Q3_K) {
    UNROLLED for (unsigned half = 0; half < 2; half++) {
        unsigned i = 2 * g + half;
        words factor = (byte_at(w, 96 + i % 8) >> i / 8 * 4 & 15) | (byte_at(w, 104 + i % 4) >> i / 4 * 2 & 3) << 4;
        to->scales[half] = half_at(w, 108) * to_floats(factor - 32);
    }
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] = bits_of(w[8 + g / 4 * 8 + j], g % 4 * 2, 2) | bits_of(w[j], g, 1) << 2;
}

// Of Q4_K and Q5_K: two fp16 numbers, and for each a 6-bit factor per group.
INLINE void decode_k_header(Group *to, const words *w, unsigned g) {
    words scales = w[1], minimums = w[2];
    if (g >= 4) scales = bits_of(w[3], 0, 4) | (scales >> 2 & 0x30303030), minimums = bits_of(w[3], 4, 4) | (minimums >> 2 & 0x30303030);
    to->scales[0] = half_at(w, 0) * to_floats(scales >> g % 4 * 8 & 63);
    to->offsets[0] = -half_at(w, 2) * to_floats(minimums >> g % 4 * 8 & 63);
}

DECODER(Q4_K) {
    decode_k_header(to, w, g);
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] = bits_of((w + 4 + g / 2 * 8)[j], g % 2 * 4, 4);
}

DECODER(Q5_K) {
    decode_k_header(to, w, g);
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] = bits_of((w + 12 + g / 2 * 8)[j], g % 2 * 4, 4) | bits_of(w[4 + j], g, 1) << 4;
}

DECODER(Q6_K) {
    const words *low = w + g / 4 * 16 + g % 2 * 8, *high = w + 32 + g / 4 * 8;
    UNROLLED for (unsigned half = 0; half < 2; half++)
        to->scales[half] = half_at(w, 208) * to_floats((words)((ints)(w[48 + g / 2] << (24 - g % 2 * 16 - half * 8)) >> 24));
    UNROLLED for (int j = 0; j < GROUP_WORDS; j++) to->codes[j] = bits_of(low[j], g / 2 % 2 * 4, 4) | bits_of(high[j], g % 4 * 2, 2) << 4;
}

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

DECODER(IQ4_NL) {
    to->scales[0] = half_at(w, 18 * g);
    look_up_nibbles(to, w, 18 * g + 2, IQ4_LEVELS);
}

DECODER(IQ4_XS) {
    to->scales[0] = half_at(w, 0) * to_floats(((w[1] >> 4 * g & 15) | (w[0] >> (16 + 2 * g) & 3) << 4) - 32);
    look_up_nibbles(to, w, 8 + 16 * g, IQ4_LEVELS);
}

DECODER(MXFP4) {
    static const int8_t levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    words exponent = byte_at(w, 17 * g);
    to->scales[0] = either((ints)exponent < 2, (floats)((exponent + 1) << 21), (floats)((exponent - 1) << 23));
    look_up_nibbles(to, w, 17 * g + 1, levels);
}

// Its levels are rounded to multiples of 1/127.
DECODER(NF4) {
    static const int8_t levels[16] = {-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127};
    to->scales[0] = (floats)w[g / 2 * 9] * (1.0f / 127);
    look_up_nibbles(to, w + g / 2 * 9, 4 + g % 2 * 16, levels);
}

// Its values are rounded to bytes. The bits of an E4M3 number, moved into an fp16, give 1/256 of it.
NOT_INLINE void decode_FP8(Group *to, const words *w, unsigned g) {
    floats values[GROUP_SIZE];
    UNROLLED_BY_FOUR for (unsigned k = 0; k < GROUP_SIZE; k++) {
        words code = byte_at(w + 9 * g + 1, k);
        values[k] = from_half((code + (code & 128)) << 7);
    }
    round_to_bytes(to, values);
    to->scales[0] *= (floats)w[9 * g] * 256;
}
