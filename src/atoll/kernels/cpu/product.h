// The matmul: rows times a packed matrix. A row's result is the same, bit for bit, whatever other rows come with it.
//
// A matrix is a run of panels, each of which gives PANEL outputs. A panel is read in steps: one input's weights, or as
// int8 four inputs' to a word, plus OFFSET. Steps are dealt in turn to STREAMS parts of the panel, since a core reads
// several streams a quarter faster than one. An int8 panel opens with each output's scale for each GROUP of inputs.

#if defined(__AVX512VNNI__)
#include <immintrin.h>
#define DOT_BYTES(sum, weights, x) (ints) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(weights), _mm512_set1_epi32(x))
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#include <immintrin.h>
#define DOT_BYTES(sum, weights, x) (ints) _mm256_dpbusd_avx_epi32((__m256i)(sum), (__m256i)(weights), _mm256_set1_epi32(x))
#elif defined(__AVX2__) && !defined(__AVX512F__)
#include <immintrin.h>
// AVX2 sums pairs of products in 16 bits, which an offset weight would overflow. So its sign moves to the input instead.
#define DOT_PAIRS(weights, x) _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(_mm256_set1_epi32(x), weights))
#define DOT_BYTES(sum, weights, x) (sum) + (ints) _mm256_madd_epi16(DOT_PAIRS((__m256i)(weights), x), _mm256_set1_epi16(1))
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
// NEON's sdot multiplies signed bytes by signed bytes, so the weights need no offset. It takes its word from a lane of
// a vector, so one load serves four steps. The lane must be a literal.
#define DOT_LANE(lane) (ints) vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)words, lane)
INLINE ints dot_lane(ints sum, ints weights, ints words, int lane) {
    return lane == 0 ? DOT_LANE(0) : lane == 1 ? DOT_LANE(1) : lane == 2 ? DOT_LANE(2) : DOT_LANE(3);
}
#define DOT_WORD(sum, weights, words, index) dot_lane(sum, weights, INTS_AT((words) + (index) / 4 * 4), (index) % 4)
#endif

// Adds to each lane of `sum` the products of that lane's four weights with the four inputs in `words[index]`.
#ifdef DOT_BYTES
#define DOT_WORD(sum, weights, words, index) DOT_BYTES(sum, weights, (words)[index])
#endif

// By pairs, a wholly unrolled group spills its sums, and a lone tile is a fifth faster if it fetches the next panel.
#ifdef DOT_PAIRS
enum { OFFSET = 0, INT8_HEIGHT = 4, INT8_FETCHES_NEXT = 1 };
#define UNROLLED_STEPS _Pragma("GCC unroll 4")
#elif defined(DOT_LANE)
enum { OFFSET = 0, INT8_HEIGHT = TILE / 2, INT8_FETCHES_NEXT = 0 };
#define UNROLLED_STEPS UNROLLED
#else
enum { OFFSET = 128, INT8_HEIGHT = TILE / 2, INT8_FETCHES_NEXT = 0 };
#define UNROLLED_STEPS UNROLLED
#endif

enum { FLOAT32, BFLOAT16, INT8 };
enum { PANEL = 2 * LANES, GROUP = 64, RUN = 16, STREAMS = 4, AHEAD_BYTES = 512, BLOCK_BYTES = 400 << 10 };

typedef struct {
    const char *data;
    const float *bias;  // Padded to whole panels, or NULL.
    int64_t outputs, inputs, kind;
    int64_t row_bytes;  // For the kinds of `block_types.h`, whose rows lie end to end. It is 0 for the others.
} Matrix;

INLINE int64_t step_bytes(int64_t kind) { return PANEL * (kind == BFLOAT16 ? 2 : 4); }
INLINE int64_t scales_bytes(int64_t kind, int64_t groups) { return kind == INT8 ? groups * 4 * PANEL : 0; }
INLINE int64_t stream_bytes(int64_t kind, int64_t groups) { return groups * (kind == INT8 ? RUN : GROUP) / STREAMS * step_bytes(kind); }

INLINE int64_t panel_bytes(const Matrix *m) {
    if (m->row_bytes) return PANEL * m->row_bytes;
    return scales_bytes(m->kind, parts(m->inputs, GROUP)) + STREAMS * stream_bytes(m->kind, parts(m->inputs, GROUP));
}

static void pack_panel(const Matrix *m, char *panel, const float *from, int64_t outputs) {
    int64_t kind = m->kind, groups = parts(m->inputs, GROUP), stream = stream_bytes(kind, groups);
    memset(panel, 0, panel_bytes(m));
#define STEP(number) (panel + scales_bytes(kind, groups) + (number) % STREAMS * stream + (number) / STREAMS * step_bytes(kind))
    for (uint64_t first = 0; first < groups * GROUP; first += GROUP) {
        uint64_t end = MIN(first + GROUP, m->inputs);
        for (int64_t n = 0; n < outputs; n++) {
            const float *w = from + n * m->inputs;
            if (kind == FLOAT32) {
                for (uint64_t k = first; k < end; k++) ((float *)STEP(k))[n] = w[k];
            } else if (kind == BFLOAT16) {
                for (uint64_t k = first; k < end; k++) memcpy(STEP(k) + 4 * (n % LANES) + 2 * (n / LANES), (char *)(w + k) + 2, 2);
            } else {
                float most = 0;
                for (uint64_t k = first; k < end; k++) most = MAX(most, fabsf(w[k]));
                ((float *)panel)[first / GROUP * PANEL + n] = most / 127;
                for (uint64_t k = first; k < first + GROUP; k++)
                    STEP(k / 4)[4 * n + k % 4] = OFFSET + (k < end && most ? lrintf(w[k] / most * 127) : 0);
            }
        }
    }
}

// A product's input, in tiles of `height` rows whose runs of 16 words lie side by side. As int8, a run is a group, and
// the runs are followed by each row's scale and by what the weights' offset takes from its sum.
typedef struct {
    float *words;
    int64_t rows, tiles, height, groups, tile_words, is_int8;
} Staged;

static Staged staged_for(const Matrix *m, int64_t rows, float *room) {
    Staged s = {room, rows, .groups = parts(m->inputs, GROUP)};
#ifdef DOT_WORD
    s.is_int8 = m->kind == INT8;
#endif
    s.tiles = parts(rows, s.is_int8 ? INT8_HEIGHT : TILE);
    s.height = parts(rows, s.tiles);
    s.tile_words = s.groups * s.height * (s.is_int8 ? RUN + 2 : GROUP);
    return s;
}

static void stage_row(const Staged *s, int64_t row, const float *x, int64_t width) {
    float *to = s->words + row / s->height * s->tile_words, last[GROUP];
    int64_t r = row % s->height;
    for (int64_t first = 0; first < width; first += GROUP, to += s->tile_words / s->groups) {
        const float *group = x + first;
        if (first + GROUP > width) group = memcpy(memset(last, 0, sizeof last), group, 4 * (width - first));
        if (!s->is_int8) {
            for (int run = 0; run < GROUP / RUN; run++) memcpy(to + (run * s->height + r) * RUN, group + run * RUN, 4 * RUN);
            continue;
        }
        typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
        floats sizes = {0}, sums = {0};
        UNROLLED for (int k = 0; k < GROUP; k += LANES) sizes = larger(sizes, (floats)(INTS_AT(group + k) & 0x7fffffff));
        float most = largest_of(sizes), factor = most > 1e-30f ? 127 / most : 0;
        UNROLLED for (int k = 0; k < GROUP; k += LANES) {
            floats shifted = AT(group + k) * factor + ROUNDER;
            *(bytes *)((char *)(to + r * RUN) + k) = __builtin_convertvector((ints)shifted, bytes);
            sums += shifted - ROUNDER;
        }
        float sum = sum_of(sums);
        int32_t offset = sum == sum ? -OFFSET * (int32_t)sum : 0;
        to[s->height * RUN + r] = sum == sum ? most / 127 : sum;
        memcpy(to + s->height * (RUN + 1) + r, &offset, 4);
    }
}

// The last tile may have spare rows. They repeat the last row, so nothing reads memory that was never written.
static void stage_plain(const Staged *s, int64_t row, const float *x, int64_t width) {
    for (int64_t end = row + 1 < s->rows ? row + 1 : s->tiles * s->height; row < end; row++) stage_row(s, row, x, width);
}

// What a tile fetches for later while it computes: STREAMS places `gap` apart, which move on by `stride` each round.
typedef struct {
    const char *at;
    int64_t gap, stride;
} Ahead;

INLINE void fetch(const Ahead *ahead, int stream, int64_t kind) {
    PREFETCH(ahead->at + stream * ahead->gap);
    if (step_bytes(kind) > 64 && ahead->stride > 64) PREFETCH(ahead->at + stream * ahead->gap + 64);
}

#define TILE_ARGUMENTS const float *x, const char *panel, int64_t groups, Ahead ahead, floats (*out)[2]

INLINE void float_tile(int height, int kind, TILE_ARGUMENTS) {
    const char *w = panel + scales_bytes(kind, groups);
    int64_t gap = stream_bytes(kind, groups), depth = kind == INT8 ? 4 : 1;
    floats sums[TILE][2];
    UNROLLED for (int r = 0; r < height; r++) sums[r][0] = sums[r][1] = all(0);
    for (int64_t run = 0; run < groups * (GROUP / RUN); run++, x += (height - 1) * RUN) {
        const char *scales = panel + run / (GROUP / RUN) * 4 * PANEL;
        _Pragma("GCC unroll 1") for (int round = 0; round < RUN / STREAMS / depth; round++) {
            UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
                const char *step = w + stream * gap;
                fetch(&ahead, stream, kind);
                _Pragma("GCC unroll 1") for (int k = 0; k < depth; k++, x++) {
                    floats column[2];
                    UNROLLED for (int half = 0; half < 2; half++) {
                        if (kind == FLOAT32) column[half] = AT(step + half * 4 * LANES);
                        if (kind == BFLOAT16) column[half] = (floats)(INTS_AT(step) << (half ? 0 : 16) & ~0xffff);
                        if (kind == INT8) {
                            ints byte = (INTS_AT(step + half * 4 * LANES) >> 8 * k & 255) - OFFSET;
                            column[half] = __builtin_convertvector(byte, floats) * AT(scales + half * 4 * LANES);
                        }
                    }
                    UNROLLED for (int r = 0; r < height; r++) sums[r][0] += column[0] * x[r * RUN], sums[r][1] += column[1] * x[r * RUN];
                }
            }
            w += step_bytes(kind), ahead.at += ahead.stride;
        }
    }
    UNROLLED for (int r = 0; r < height; r++) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

#ifdef DOT_WORD
INLINE void int8_tile(int height, TILE_ARGUMENTS) {
    typedef int32_t word __attribute__((may_alias));
    const char *w = panel + scales_bytes(INT8, groups);
    int64_t gap = stream_bytes(INT8, groups);
    floats totals[TILE][2];
    UNROLLED for (int r = 0; r < height; r++) totals[r][0] = totals[r][1] = all(0);
    for (int64_t group = 0; group < groups; group++, x += height * (RUN + 2), panel += 4 * PANEL) {
        const word *words = (const word *)x;
        ints sums[TILE][2];
        UNROLLED for (int r = 0; r < height; r++) sums[r][0] = sums[r][1] = words[height * (RUN + 1) + r] - (ints){0};
        UNROLLED_STEPS for (int k = 0; k < RUN; k++) {
            fetch(&ahead, k % STREAMS, INT8);
            ints low = INTS_AT(w + k % STREAMS * gap), high = INTS_AT(w + k % STREAMS * gap + 4 * LANES);
            UNROLLED for (int r = 0; r < height; r++)
                sums[r][0] = DOT_WORD(sums[r][0], low, words, r * RUN + k), sums[r][1] = DOT_WORD(sums[r][1], high, words, r * RUN + k);
            if (k % STREAMS == STREAMS - 1) w += step_bytes(INT8), ahead.at += ahead.stride;
        }
        UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int half = 0; half < 2; half++)
            totals[r][half] += __builtin_convertvector(sums[r][half], floats) * (AT(panel + half * 4 * LANES) * x[height * RUN + r]);
    }
    UNROLLED for (int r = 0; r < height; r++) out[r][0] = totals[r][0], out[r][1] = totals[r][1];
}
#endif

static void tile(const Staged *s, int64_t kind, TILE_ARGUMENTS) {
#define FLOAT32_TILE(height) float_tile(height, FLOAT32, x, panel, groups, ahead, out)
#define BFLOAT16_TILE(height) float_tile(height, BFLOAT16, x, panel, groups, ahead, out)
#ifdef DOT_WORD
#define INT8_TILE(height) if (height <= INT8_HEIGHT) int8_tile(height, x, panel, groups, ahead, out)
#else
#define INT8_TILE(height) float_tile(height, INT8, x, panel, groups, ahead, out)
#endif
    if (kind == FLOAT32) FOR_HEIGHT(s->height, TILE, FLOAT32_TILE)
    if (kind == BFLOAT16) FOR_HEIGHT(s->height, TILE, BFLOAT16_TILE)
    if (kind == INT8) FOR_HEIGHT(s->height, TILE, INT8_TILE)
}

// Matrices that read the same input. Their outputs lie side by side.
typedef struct {
    Matrix matrices[3];
    int64_t count;
} Product;

typedef struct {
    const Matrix *matrix;
    const char *data;
    int64_t first, column;  // Its first output: in the matrix, and in the product.
} Panel;

static int64_t count_panels(const Product *p) {
    int64_t count = 0;
    for (int i = 0; i < p->count; i++) count += parts(p->matrices[i].outputs, PANEL);
    return count;
}

static Panel panel_at(const Product *p, int64_t index) {
    const Matrix *m = p->matrices;
    int64_t column = 0;
    for (; index >= parts(m->outputs, PANEL); column += m->outputs, m++) index -= parts(m->outputs, PANEL);
    return (Panel){m, m->data + index * panel_bytes(m), index * PANEL, column + index * PANEL};
}

// The panel that this thread reads after panel `index`. After its last, that is its first of `next`, or else of `p`.
static Panel panel_after(Thread me, const Product *p, int64_t index, const Product *next) {
    if (index + 1 < END_OF(me, count_panels(p))) return panel_at(p, index + 1);
    return panel_at(next ? next : p, FIRST_OF(me, count_panels(next ? next : p)));
}

// Where a product's results go.
typedef struct {
    char *data;
    int64_t width;
    float factor;  // If it is not 0, this multiple of the result is added to what is there.
    int is_bfloat16;
    const int64_t *rows;  // The row of `data` for each row of the input, or NULL if they are the same.
} Output;

INLINE void store_panel(const Output *out, int64_t row, const Panel *panel, const floats *sums) {
    int64_t count = MIN(PANEL, panel->matrix->outputs - panel->first), size = out->is_bfloat16 ? 2 : 4;
    char *to = out->data + ((out->rows ? out->rows[row] : row) * out->width + panel->column) * size;
    float edge[PANEL];
    void *whole = count == PANEL ? to : memcpy(memset(edge, 0, sizeof edge), to, size * count);
    UNROLLED for (int half = 0; half < 2; half++) {
        floats y = sums[half];
        if (panel->matrix->bias) y += AT(panel->matrix->bias + panel->first + half * LANES);
        if (out->factor) y = multiply_add(y, all(out->factor), load_values(whole, half * LANES, out->is_bfloat16));
        store_values(whole, half * LANES, y, out->is_bfloat16);
    }
    if (count < PANEL) memcpy(to, edge, size * count);
}

// The matrices are of one kind. `next` is the product after this one, if it is known.
static void multiply_plain(Thread me, const Product *p, const Staged *s, const Output *out, const Product *next) {
    int64_t first = FIRST_OF(me, count_panels(p)), end = END_OF(me, count_panels(p));
    int64_t blocks = parts(s->tiles, MAX(BLOCK_BYTES / (4 * s->tile_words), 1));
    int64_t kind = p->matrices->kind, rounds = stream_bytes(kind, s->groups) / step_bytes(kind);
    for (int64_t block = 0; block < blocks; block++) {
        int64_t first_tile = s->tiles * block / blocks, tiles = s->tiles * (block + 1) / blocks - first_tile;
        for (int64_t index = first; index < end; index++) {
            Panel panel = panel_at(p, index), after = panel_after(me, p, index, block + 1 == blocks ? next : NULL);
            // Only the first tile would wait for memory. So each fetches a part of the next panel, and none waits.
            Ahead ahead = {after.data, MIN(panel_bytes(after.matrix), panel_bytes(panel.matrix)) / STREAMS};
            ahead.stride = parts(ahead.gap, rounds * tiles);
            if (tiles == 1 && !(s->is_int8 && INT8_FETCHES_NEXT))
                ahead = (Ahead){panel.data + scales_bytes(kind, s->groups) + AHEAD_BYTES, stream_bytes(kind, s->groups), step_bytes(kind)};
            for (int64_t t = 0; t < tiles; t++, ahead.at += rounds * ahead.stride) {
                floats sums[TILE][2];
                int64_t row = (first_tile + t) * s->height;
                tile(s, panel.matrix->kind, s->words + (first_tile + t) * s->tile_words, panel.data, s->groups, ahead, sums);
                for (int64_t r = 0; r < MIN(s->height, s->rows - row); r++) store_panel(out, row + r, &panel, sums[r]);
            }
        }
    }
}
