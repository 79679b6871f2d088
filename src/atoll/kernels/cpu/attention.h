// Attention over the paged KV cache. `reference/paged_attention.py` has the layout, and the same computation in torch.

enum { PAGE = 16, CHUNK = 8 * PAGE };

typedef struct {
    float *keys, *values, *means;
    int64_t num_queries, num_keys, key_width, value_width, window;
    float scale, softcap;
} Attention;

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
INLINE float *keys_of(const Attention *a, int64_t page, int64_t head) { return a->keys + (page * a->num_keys + head) * a->key_width * PAGE; }

INLINE float *values_of(const Attention *a, int64_t page, int64_t head) {
    return a->values + (page * a->num_keys + head) * PAGE * padded(a->value_width, PAGE);
}

static void remember(const Attention *a, int64_t slot, int64_t head, const float *key, const float *value) {
    float *keys = keys_of(a, slot / PAGE, head);
    for (int64_t d = 0; d < a->key_width; d++) keys[d * PAGE + slot % PAGE] = key[d];
    memcpy(values_of(a, slot / PAGE, head) + slot % PAGE * padded(a->value_width, PAGE), value, 4 * a->value_width);
}

// The mean keys of the pages that this batch has filled.
static void update_means(Thread me, const Attention *a, const Plan *plan) {
    FOR_OWN(row, me, plan->rows) {
        int64_t page = plan->slots[row] / PAGE, width = a->num_keys * a->key_width;
        for (int64_t d = 0; plan->slots[row] % PAGE == PAGE - 1 && d < width; d++) {
            floats sums = {0};
            for (int t = 0; t < PAGE; t += LANES) sums += AT(keys_of(a, page, 0) + d * PAGE + t);
            a->means[page * width + d] = sum_of(sums) / PAGE;
        }
    }
}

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

// Few queries take several pages at once, since memory is what they wait for. The pages' values are fetched meanwhile.
INLINE void score_pages(int height, const float *queries, float **keys, float **values, int64_t count, int64_t width, float *scores) {
    int together = height <= 3 ? 4 : height <= 6 ? 2 : 1;
    for (int64_t first = 0; first < count; first += together) {
        for (int part = 0; part < PAGE; part += LANES) {
            floats sums[4][TILE];
            UNROLLED for (int p = 0; p < together; p++) UNROLLED for (int r = 0; r < height; r++) sums[p][r] = all(0);
            for (int64_t d = 0; d < width; d++) {
                UNROLLED for (int p = 0; p < together; p++) {
                    PREFETCH(values[first + p] + d * PAGE);
                    floats key = AT(keys[first + p] + d * PAGE + part);
                    UNROLLED for (int r = 0; r < height; r++) sums[p][r] += key * queries[d * TILE + r];
                }
            }
            UNROLLED for (int p = 0; p < together; p++) UNROLLED for (int r = 0; r < height; r++)
                AT(scores + r * CHUNK + (first + p) * PAGE + part) = sums[p][r];
        }
    }
}

INLINE void mix_page(int height, const float *weights, const float *values, int64_t count, int64_t width, const float *ahead, float *mixed) {
    for (int64_t d = 0; d < width; d += 2 * LANES) {
        int64_t second = MIN(d + LANES, width - LANES);  // An odd vector at the end is done twice.
        floats sums[TILE][2];
        UNROLLED for (int r = 0; r < height; r++) sums[r][0] = AT(mixed + r * width + d), sums[r][1] = AT(mixed + r * width + second);
        for (int64_t t = 0; t < count; t++) {
            PREFETCH(ahead + d * PAGE + t * 2 * LANES), PREFETCH(ahead + d * PAGE + t * 2 * LANES + LANES);
            floats low = AT(values + t * width + d), high = AT(values + t * width + second);
            UNROLLED for (int r = 0; r < height; r++) sums[r][0] += low * weights[r * CHUNK + t], sums[r][1] += high * weights[r * CHUNK + t];
        }
        UNROLLED for (int r = 0; r < height; r++) AT(mixed + r * width + d) = sums[r][0], AT(mixed + r * width + second) = sums[r][1];
    }
}

// Up to TILE queries of one key head, numbered from `first` within the range. A shared range leaves its result in `out`
// and its log-sum-exp in `lses`, and the rows' own ranges go on from there.
static void attend_tile(const Attention *a, const Plan *plan, const KeyRange *range, int64_t head, int64_t first, int height,
                        const float *qkv, float *out, float *lses) {
    int64_t group = a->num_queries / a->num_keys, width = padded(a->value_width, PAGE), start = a->window ? 0 : range->start;
    int64_t places[TILE], low[TILE], high[TILE], row = 0;
    _Alignas(64) float queries[a->key_width * TILE], mixed[TILE * width], scores[TILE * CHUNK], peaks[TILE], sums[TILE];
    memset(mixed, 0, 4 * height * width);
    for (int r = 0; r < height; r++) {
        int64_t query = head * group + (first + r) % group;
        row = range->first + (first + r) / group, row = range->stop ? plan->members[row] : row;
        places[r] = row * a->num_queries + query, high[r] = range->stop ? range->stop : plan->positions[row] + 1;
        low[r] = a->window ? MAX(high[r] - a->window, 0) : start;
        for (int64_t d = 0; d < a->key_width; d++) queries[d * TILE + r] = qkv[row * qkv_width(a) + query * a->key_width + d] * a->scale;
        peaks[r] = start ? lses[places[r]] : -1e30f, sums[r] = start > 0;
        if (start) memcpy(mixed + r * width, out + places[r] * a->value_width, 4 * a->value_width);
    }

    const int64_t *table = plan->tables + range->table;
    int64_t skipped = low[0] / PAGE, pages = parts(high[height - 1], PAGE) - skipped, chosen[plan->top_pages + plan->recent_pages + 2];
    int is_sparse = plan->top_pages && range->decodes && !a->window && pages > 1 + plan->top_pages + plan->recent_pages;
    if (is_sparse) pages = choose_pages(a, plan, table, pages, head, qkv + row * qkv_width(a), chosen);
#define PLACE(page) (is_sparse ? chosen[MIN(page, pages - 1)] : skipped + MIN(page, pages - 1))

    for (int64_t done = 0; done < pages; done += CHUNK / PAGE) {
        int64_t count = MIN(CHUNK / PAGE, pages - done);
        float *keys[CHUNK / PAGE], *values[CHUNK / PAGE];
        for (int p = 0; p < CHUNK / PAGE; p++)
            keys[p] = keys_of(a, table[PLACE(done + p)], head), values[p] = values_of(a, table[PLACE(done + p)], head);
#define SCORE(height) score_pages(height, queries, keys, values, count, a->key_width, scores)
        FOR_HEIGHT(height, TILE, SCORE)
        for (int r = 0; r < height; r++) {
            float *own = scores + r * CHUNK;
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
        }
        for (int64_t p = 0; p < count; p++) {
            // What lies past the last query is another request's, and a weight of 0 would not cancel a NaN there.
            int64_t filled = MIN(PAGE, high[height - 1] - PLACE(done + p) * PAGE);
            const float *ahead = keys_of(a, table[PLACE(done + count + p)], head);
#define MIX(height) mix_page(height, scores + p * PAGE, values[p], filled, width, ahead, mixed)
            FOR_HEIGHT(height, TILE, MIX)
        }
    }
    for (int r = 0; r < height; r++) {
        float inverse = 1 / sums[r];
        for (int64_t d = 0; d < a->value_width; d++) out[places[r] * a->value_width + d] = mixed[r * width + d] * inverse;
        if (range->stop) lses[places[r]] = peaks[r] + logf(sums[r]);
    }
}

// Tiles differ in cost, so each thread takes the next when it is free.
static void attend_ranges(Thread me, const Attention *a, const Plan *plan, const KeyRange *ranges, int64_t count,
                           const float *qkv, float *out, float *lses) {
    int64_t number = 0, ticket = me.team->tickets++;
    for (const KeyRange *range = ranges; range < ranges + count; range++) {
        int64_t queries = range->count * (a->num_queries / a->num_keys), tiles = parts(queries, TILE);
        for (int64_t i = 0; i < a->num_keys * tiles; i++) {
            if (number++ != ticket) continue;
            int64_t first = queries * (i % tiles) / tiles, end = queries * (i % tiles + 1) / tiles;
            attend_tile(a, plan, range, i / tiles, first, end - first, qkv, out, lses);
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

// A row of `qkv` holds its queries, keys and values. All are stored first, so rows may read pages that others fill.
static void attend(Thread me, const Attention *a, const Plan *plan, const Rotary *rotary, float *qkv, float *out, float *lses) {
    int64_t group = a->num_queries / a->num_keys;
    FOR_OWN(index, me, plan->rows * a->num_keys) {
        int64_t row = index % plan->rows, head = index / plan->rows;
        float *queries = qkv + row * qkv_width(a), *keys = queries + a->num_queries * a->key_width;
        for (int64_t q = head * group; rotary && q < (head + 1) * group; q++)
            rotate(queries + q * a->key_width, a->key_width, rotary, row, rotary->query_norm);
        if (rotary) rotate(keys + head * a->key_width, a->key_width, rotary, row, rotary->key_norm);
        remember(a, plan->slots[row], head, keys + head * a->key_width, keys + a->num_keys * a->key_width + head * a->value_width);
    }
    barrier(me);
    if (plan->top_pages) update_means(me, a, plan), barrier(me);
    if (plan->num_shared && !a->window) attend_ranges(me, a, plan, plan->shared, plan->num_shared, qkv, out, lses);
    attend_ranges(me, a, plan, plan->own, plan->num_own, qkv, out, lses);
}
