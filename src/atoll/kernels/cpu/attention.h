// Attention over the paged KV cache, which it reads in place. `reference/paged_attention.py` does the same in torch.

#include "kv_cache.h"

enum { CHUNK_PAGES = 8, CHUNK = CHUNK_PAGES * PAGE, LINE_BYTES = 64 };

// The rows from `first` on, which see the positions from `start` of one page table. A shared range ends at `stop`.
typedef struct {
    int64_t first, count, table, start, stop, decodes;
} KeyRange;

typedef struct {
    const int64_t *positions, *slots, *tables, *members;
    const KeyRange *own, *shared;  // The rows of a shared range are listed in `members`.
    int64_t rows, num_own, num_shared, top_pages, recent_pages;
} Plan;

INLINE int64_t qkv_width(const Attention *a) { return (a->num_queries + a->num_keys) * a->key_width + a->num_keys * a->value_width; }

// Fills `chosen` with the places in the table of the first page, the best ones and the recent ones, and counts them.
static int64_t choose_pages(const Attention *a, const Plan *plan, const int64_t *table, int64_t pages, int64_t head,
                            const float *queries, int64_t *chosen) {
    int64_t group = a->num_queries / a->num_keys, recent = pages - plan->recent_pages, count = 0, *best = chosen + 1;
    float query[a->key_width], scores[plan->top_pages + 1];
    memset(query, 0, sizeof query);
    for (int64_t i = 0; i < group * a->key_width; i++) query[i % a->key_width] += queries[head * group * a->key_width + i];
    for (int64_t page = 1; page < recent; page++) {
        float score = dot(query, a->means + (table[page] * a->num_keys + head) * a->key_width, a->key_width);
        int64_t place = count;
        for (; place && scores[place - 1] < score; place--) scores[place] = scores[place - 1], best[place] = best[place - 1];
        scores[place] = score, best[place] = page, count = MIN(count + 1, plan->top_pages);
    }
    chosen[0] = 0, count++;
    while (recent < pages) chosen[count++] = recent++;
    return count;
}

// The pages of one head that a tile reads in one step of the online softmax. A short chunk repeats its last page.
typedef struct {
    int64_t count, places[CHUNK_PAGES], filled[CHUNK_PAGES];
    const char *keys[CHUNK_PAGES], *values[CHUNK_PAGES], *next_keys[CHUNK_PAGES];
} PageChunk;

// A tile keeps this many vectors of sums for each of its rows.
INLINE int vectors_per_row(int height) { return 4 * height <= 2 * TILE ? 4 : 2; }

// The values of the chunk are fetched meanwhile.
INLINE void score_pages(int bits, int height, const PageChunk *chunk, const float *queries, int64_t width, float *scores) {
    int together = vectors_per_row(height), nibbles = bits == 4 ? 2 : 1, size = MAX(bits / 8, 1);
    int64_t rows = width / nibbles;
    for (int64_t first = 0; first < chunk->count * PAGE; first += together * LANES) {
        const char *keys[4], *values[4];
        floats sums[4][TILE];
        UNROLLED for (int v = 0; v < together; v++) {
            uint64_t token = first + v * LANES;
            keys[v] = chunk->keys[token / PAGE] + token % PAGE * size, values[v] = chunk->values[token / PAGE];
            UNROLLED for (int r = 0; r < height; r++) sums[v][r] = all(0);
        }
        for (int64_t d = 0; d < rows; d++) {
            int64_t at = d * PAGE * size;
            if (at % LINE_BYTES == 0) UNROLLED for (int v = 0; v < together; v += PAGE / LANES) PREFETCH(values[v] + at);
            UNROLLED for (int nibble = 0; nibble < nibbles; nibble++) {
                floats key[4];
                UNROLLED for (int v = 0; v < together; v++) key[v] = cached_floats(bits, keys[v] + at, nibble);
                UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < together; v++)
                    sums[v][r] += key[v] * queries[(d + nibble * rows) * TILE + r];
            }
        }
        UNROLLED for (int v = 0; v < together; v++) UNROLLED for (int r = 0; r < height; r++)
            AT(scores + r * CHUNK + first + v * LANES) = sums[v][r];
    }
}

// The keys of the next chunk are fetched meanwhile.
INLINE void mix_pages(int bits, int height, const PageChunk *chunk, const float *weights, int64_t width, float *mixed) {
    int together = vectors_per_row(height), nibbles = bits == 4 ? 2 : 1, size = MAX(bits / 8, 1);
    int64_t columns = width / nibbles, step = together / nibbles * LANES;
    for (int64_t first = 0; first < columns; first += step) {
        int64_t column[4];
        floats sums[4][TILE];
#define MIXED(v, r) AT(mixed + r * width + v % nibbles * columns + column[v / nibbles])
        UNROLLED for (int v = 0; v < together; v++) {
            column[v] = MIN(first + v * LANES, columns - LANES);  // The last vector may be done more than once.
            UNROLLED for (int r = 0; r < height; r++) sums[v][r] = MIXED(v, r);
        }
        for (int64_t p = 0; p < chunk->count; p++) {
            const char *values = chunk->values[p], *ahead = chunk->next_keys[p] + first * PAGE * size;
            for (int64_t t = 0; t < chunk->filled[p]; t++, values += columns * size, ahead += step * size) {
                UNROLLED for (int at = 0; at < step * size; at += LINE_BYTES) PREFETCH(ahead + at);
                floats value[4];
                UNROLLED for (int v = 0; v < together; v++) value[v] = cached_floats(bits, values + column[v / nibbles] * size, v % nibbles);
                UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < together; v++)
                    sums[v][r] += value[v] * weights[r * CHUNK + p * PAGE + t];
            }
        }
        UNROLLED for (int v = 0; v < together; v++) UNROLLED for (int r = 0; r < height; r++) MIXED(v, r) = sums[v][r];
    }
}

// Only these heights are compiled, for each precision. A tile of another height gets spare rows of zeros.
INLINE int compiled_height(int height) { return height <= 4 ? height : height <= 6 ? 6 : height <= 8 ? 8 : TILE; }
#define FOR_COMPILED_HEIGHT(CALL) switch (height) { \
    CASE(1, TILE, CALL) CASE(2, TILE, CALL) CASE(3, TILE, CALL) CASE(4, TILE, CALL) \
    CASE(6, TILE, CALL) CASE(8, TILE, CALL) CASE(12, TILE, CALL) }
#define SCORE(height) score_pages(BITS, height, chunk, factors, width, out)
#define MIX(height) mix_pages(BITS, height, chunk, factors, width, out)
#define CHUNK_KERNEL(name, bits, CALL) \
    static void name(int height, const PageChunk *chunk, const float *factors, int64_t width, float *out) { \
        enum { BITS = bits }; \
        FOR_COMPILED_HEIGHT(CALL) \
    }
CHUNK_KERNEL(score_int4, 4, SCORE) CHUNK_KERNEL(score_int8, 8, SCORE) CHUNK_KERNEL(score_bf16, 16, SCORE) CHUNK_KERNEL(score_fp32, 32, SCORE)
CHUNK_KERNEL(mix_int4, 4, MIX) CHUNK_KERNEL(mix_int8, 8, MIX) CHUNK_KERNEL(mix_bf16, 16, MIX) CHUNK_KERNEL(mix_fp32, 32, MIX)
#define KERNEL_FOR(kind, bits) (bits == 4 ? kind##_int4 : bits == 8 ? kind##_int8 : bits == 16 ? kind##_bf16 : kind##_fp32)

INLINE void prefetch_bytes(const void *start, int64_t count) {
    for (int64_t at = 0; at < count; at += LINE_BYTES) PREFETCH((const char *)start + at);
}

// Turns a rotated query's products with the levels of a chunk into its scores. `query` is the one before the rotation.
INLINE void dequantize_scores(const Attention *a, const PageChunk *chunk, const float *query, float *scores) {
    for (int64_t p = 0; p < chunk->count; p++, scores += PAGE) {
        int64_t place = chunk->places[p];
        float with_anchor = dot_anchor(query, anchor_of(a, place), a->key_width);
        UNROLLED for (int t = 0; t < PAGE; t += LANES) {
            floats weights = cached_floats(16, scales_of(a, place, ANCHOR_WEIGHTS) + t, 0);
            AT(scores + t) = AT(scores + t) * cached_floats(16, scales_of(a, place, KEY_SCALES) + t, 0) + weights * with_anchor;
        }
    }
}

INLINE void apply_value_scales(const Attention *a, const PageChunk *chunk, float *weights) {
    for (int64_t p = 0; p < chunk->count; p++)
        UNROLLED for (int t = 0; t < PAGE; t += LANES)
            AT(weights + p * PAGE + t) *= cached_floats(16, scales_of(a, chunk->places[p], VALUE_SCALES) + t, 0);
}

// Up to TILE queries of one key head, numbered from `first` within the range. A shared range leaves its result in `out`
// and its log-sum-exp in `lses`, and the rows' own ranges go on from there.
static void attend_tile(const Attention *a, const Plan *plan, const KeyRange *range, int64_t head, int64_t first, int height,
                        const float *qkv, float *out, float *lses) {
    int64_t group = a->num_queries / a->num_keys, start = a->window ? 0 : range->start;
    int64_t key_width = stored_key_width(a), width = stored_value_width(a), places[TILE], low[TILE], high[TILE], row = 0;
    int compiled = compiled_height(height), is_quantized = is_quantized_cache(a);
    _Alignas(64) float scaled[TILE * key_width], rotated[key_width], queries[key_width * TILE];
    _Alignas(64) float mixed[TILE * width], scores[TILE * CHUNK], peaks[TILE], sums[TILE];
    memset(mixed, 0, 4 * compiled * width);
    if (compiled > height) memset(queries, 0, sizeof queries);
    for (int r = 0; r < height; r++) {
        int64_t query = head * group + (first + r) % group;
        row = range->first + (first + r) / group, row = range->stop ? plan->members[row] : row;
        places[r] = row * a->num_queries + query, high[r] = range->stop ? range->stop : plan->positions[row] + 1;
        low[r] = a->window ? MAX(high[r] - a->window, 0) : start;
        float *own = scaled + r * key_width;
        for (int64_t d = 0; d < a->key_width; d++) own[d] = qkv[row * qkv_width(a) + query * a->key_width + d] * a->scale;
        if (is_quantized) hadamard_rotate(own = memcpy(rotated, own, 4 * a->key_width), a->key_width, key_width);
        for (int64_t d = 0; d < key_width; d++) queries[d * TILE + r] = own[d];
        peaks[r] = start ? lses[places[r]] : -1e30f, sums[r] = start > 0;
        if (start) memcpy(mixed + r * width, out + places[r] * a->value_width, 4 * a->value_width);
        if (start && is_quantized) hadamard_rotate(mixed + r * width, a->value_width, width);
    }

    const int64_t *table = plan->tables + range->table;
    int64_t skipped = low[0] / PAGE, pages = parts(high[height - 1], PAGE) - skipped, chosen[plan->top_pages + plan->recent_pages + 2];
    int is_sparse = plan->top_pages && range->decodes && !a->window && pages > 1 + plan->top_pages + plan->recent_pages;
    if (is_sparse) pages = choose_pages(a, plan, table, pages, head, qkv + row * qkv_width(a), chosen);
#define PLACE(page) (is_sparse ? chosen[MIN(page, pages - 1)] : skipped + MIN(page, pages - 1))

    for (int64_t done = 0; done < pages; done += CHUNK_PAGES) {
        int64_t count = MIN(CHUNK_PAGES, pages - done);
        PageChunk chunk;
        chunk.count = count;
        for (int p = 0; p < CHUNK_PAGES; p++) {
            int64_t place = chunk.places[p] = table[PLACE(done + p)] * a->num_keys + head;
            chunk.keys[p] = keys_of(a, place), chunk.values[p] = values_of(a, place);
            chunk.next_keys[p] = keys_of(a, table[PLACE(done + count + p)] * a->num_keys + head);
            // What lies past the last query is another request's, and a weight of 0 would not cancel a NaN there.
            chunk.filled[p] = MIN(PAGE, high[height - 1] - PLACE(done + p) * PAGE);
            if (!is_quantized || p >= count) continue;
            if (!done) prefetch_bytes(chunk.keys[p], key_width * PAGE * a->bits / 8);
            prefetch_bytes(anchor_of(a, place), 2 * a->key_width), prefetch_bytes(scales_of(a, place, 0), 2 * NUM_SCALES * PAGE);
        }
        KERNEL_FOR(score, a->bits)(compiled, &chunk, queries, key_width, scores);
        for (int r = 0; r < height; r++) {
            float *own = scores + r * CHUNK;
            if (is_quantized) dequantize_scores(a, &chunk, scaled + r * key_width, own);
            floats peak = all(peaks[r]), total = {0};
            for (int t = 0; t < count * PAGE; t += LANES) {
                ints position = lane_numbers() + (int32_t)(PLACE(done + t / PAGE) * PAGE + t % PAGE);
                floats score = AT(own + t);
                if (a->softcap) score = a->softcap * (1.0f - 2.0f / (exp_of(score * (2 / a->softcap)) + 1.0f));
                AT(own + t) = either((position >= (int32_t)low[r]) & (position < (int32_t)high[r]), score, all(-INFINITY));
                peak = larger(AT(own + t), peak);
            }
            float top = largest_of(peak), kept = exp_of(all(peaks[r] - top))[0];
            for (int t = 0; t < count * PAGE; t += LANES) total += AT(own + t) = exp_of(AT(own + t) - top);
            for (int64_t d = 0; d < width; d += LANES) AT(mixed + r * width + d) *= kept;
            peaks[r] = top, sums[r] = sums[r] * kept + sum_of(total);
            if (is_quantized) apply_value_scales(a, &chunk, own);
        }
        KERNEL_FOR(mix, a->bits)(compiled, &chunk, scores, width, mixed);
    }
    for (int r = 0; r < height; r++) {
        if (is_quantized) hadamard_rotate(mixed + r * width, width, width);
        float inverse = 1 / sums[r];
        for (int64_t d = 0; d < a->value_width; d++) out[places[r] * a->value_width + d] = mixed[r * width + d] * inverse;
        if (range->stop) lses[places[r]] = peaks[r] + logf(sums[r]);
    }
}

// The rows of a batch lie too far apart for the processor to foresee them.
INLINE void prefetch_queries(const Attention *a, const KeyRange *range, int64_t head, int64_t first, int64_t end, const float *qkv, const float *out) {
    int64_t group = a->num_queries / a->num_keys;
    for (int64_t row = range->first + first / group; row < range->first + parts(end, group); row++) {
        prefetch_bytes(qkv + row * qkv_width(a) + head * group * a->key_width, 4 * group * a->key_width);
        prefetch_bytes(out + (row * a->num_queries + head * group) * a->value_width, 4 * group * a->value_width);
    }
}

// Tiles differ in cost, so each thread takes the next when it is free. If there are many heads, it takes all of a head's
// tiles, whose keys and values then stay in its own cache.
static void attend_ranges(Thread me, const Attention *a, const Plan *plan, const KeyRange *ranges, int64_t count,
                           const float *qkv, float *out, float *lses) {
    int64_t number = 0, ticket = me.team->tickets++;
    for (const KeyRange *range = ranges; range < ranges + count; range++) {
        int64_t queries = range->count * (a->num_queries / a->num_keys), tiles = parts(queries, TILE);
        int64_t together = a->num_keys >= 8 * me.size ? tiles : 1;
        for (int64_t i = 0; i < a->num_keys * tiles; i += together) {
            if (number++ != ticket) continue;
            for (int64_t tile = i % tiles; tile < i % tiles + together; tile++) {
                int64_t first = queries * tile / tiles, end = queries * (tile + 1) / tiles;
                if (!range->stop) prefetch_queries(a, range, i / tiles, first, MIN(end + TILE, queries), qkv, out);
                attend_tile(a, plan, range, i / tiles, first, end - first, qkv, out, lses);
            }
            ticket = me.team->tickets++;
        }
    }
    barrier(me);
}

typedef struct {
    const float *cos, *sin, *query_norm, *key_norm;
    float epsilon;
} Rotary;

static void rotate(float *head, int64_t width, const Rotary *rotary, int64_t row, const float *norm) {
    if (norm) rms_norm(head, head, norm, width, rotary->epsilon);
    const float *cos = rotary->cos + row * width, *sin = rotary->sin + row * width;
    float *restrict first = head, *restrict second = head + width / 2;
    for (int64_t d = 0; d < width / 2; d++) {
        float x = first[d], y = second[d];
        first[d] = x * cos[d] - y * sin[d], second[d] = y * cos[d] + x * sin[d];
    }
}

// One key head of the rows from `first` to `end`, which lie in one page. A row of `qkv` holds its queries, keys and values.
static void store_head(const Attention *a, const Plan *plan, const Rotary *rotary, float *qkv, int64_t first, int64_t end, int64_t head) {
    int64_t group = a->num_queries / a->num_keys, place = plan->slots[first] / PAGE * a->num_keys + head;
    for (int64_t row = first; row < end; row++) {
        float *queries = qkv + row * qkv_width(a), *key = queries + (a->num_queries + head) * a->key_width;
        float *value = queries + (a->num_queries + a->num_keys) * a->key_width + head * a->value_width;
        prefetch_bytes(key + a->key_width, 4 * a->key_width), prefetch_bytes(value + a->value_width, 4 * a->value_width);
        if (rotary) {
            prefetch_bytes(queries + (head + 1) * group * a->key_width, 4 * a->key_width);
            for (int64_t q = head * group; q < (head + 1) * group; q++)
                rotate(queries + q * a->key_width, a->key_width, rotary, row, rotary->query_norm);
            rotate(key, a->key_width, rotary, row, rotary->key_norm);
        }
        if (is_quantized_cache(a)) store_quantized(a, place, plan->slots[row] % PAGE, key, value);
        else store_floats(a, place, plan->slots[row] % PAGE, key, value);
    }
}

// A head of a page is one thread's, since a quantized key needs the page's first.
static void store_rows(Thread me, const Attention *a, const Plan *plan, const Rotary *rotary, float *qkv) {
    int64_t total = plan->rows * a->num_keys, own_first = FIRST_OF(me, total), own_end = END_OF(me, total);
    for (int64_t first = 0, end = 0, index = 0; index < own_end; first = end) {
        while (end < plan->rows && plan->slots[end] / PAGE == plan->slots[first] / PAGE) end++;
        for (int64_t head = 0; head < a->num_keys; head++, index += end - first)
            if (own_first <= index && index < own_end) store_head(a, plan, rotary, qkv, first, end, head);
    }
    barrier(me);
}

// The mean keys of the pages that this batch has filled.
static void update_means(Thread me, const Attention *a, const Plan *plan) {
    FOR_OWN(row, me, plan->rows) {
        for (int64_t head = 0; plan->slots[row] % PAGE == PAGE - 1 && head < a->num_keys; head++)
            store_mean_key(a, plan->slots[row] / PAGE * a->num_keys + head);
    }
    barrier(me);
}

// All rows are stored first, so they may read pages that others fill.
static void attend(Thread me, const Attention *a, const Plan *plan, const Rotary *rotary, float *qkv, float *out, float *lses) {
    store_rows(me, a, plan, rotary, qkv);
    if (plan->top_pages) update_means(me, a, plan);
    if (plan->num_shared && !a->window) attend_ranges(me, a, plan, plan->shared, plan->num_shared, qkv, out, lses);
    attend_ranges(me, a, plan, plan->own, plan->num_own, qkv, out, lses);
}
