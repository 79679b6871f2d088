// The matmul of rows that are rounded to int8 with a matrix of blocks. A row's result is the same, bit for bit, whatever
// other rows come with it: each group's products are summed exactly, and the groups are added in their order.
//
// A chunk of a panel is decoded into the L1 cache, and all rows are multiplied by it. A lone row skips that store.

enum { ROW_BLOCK = 256, FETCHES_PER_GROUP = 3, LEAST_SHARE_BYTES = 96 << 10 };

// A chunk of one row of the input. Its `scale` takes the largest value to 127. Each group has a further scale, so that an
// outlier costs only its own group's precision. That is a power of two, which takes no multiplication: a sum starts from
// the bits of a float whose last place is worth the scale, and is then a float itself.
typedef struct {
    _Alignas(32) int32_t words[CHUNK_INPUTS / 4];
    float scale;  // NaN if a value is not finite.
    float bases[CHUNK_GROUPS];  // The floats that the sums start from.
    // For each scale of the weights: the base less what the codes' zero adds, and the sum of the inputs.
    int32_t starts[2 * CHUNK_GROUPS];
    float sums[2 * CHUNK_GROUPS];
} InputChunk;

// The rows of each chunk lie side by side.
INLINE int64_t chunked_words(int64_t rows, int64_t inputs) { return rows * parts(inputs, CHUNK_INPUTS) * (int64_t)sizeof(InputChunk) / 4; }

// The largest of the lanes, in every lane.
INLINE ints spread_largest(ints x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2) x = larger_ints(x, (ints)swapped((floats)x, step));
    return x;
}

INLINE void stage_group(InputChunk *to, int g, const floats *x, float factor, const BlockType *type) {
    typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    floats values[GROUP_VECTORS];
    ints most = {0}, sums[2] = {{0}};
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
        values[i] = x[i] * factor;
        IN_REGISTER(values[i]);
        most = larger_ints(most, (ints)values[i] & 0x7fffffff);
    }
    // The scale is the least power of two for which the largest value rounds to 127 or less.
    ints base = ((spread_largest(most) + 0x10000) & 0x7f800000) + (17 << 23 | 0x400000);
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
        ints levels = (ints)(values[i] + (floats)base) - base;
        *(bytes *)((char *)to->words + g * GROUP_SIZE + i * LANES) = __builtin_convertvector(levels, bytes);
        sums[2 * i / GROUP_VECTORS] += levels;
    }
    to->bases[g] = ((floats)base)[0];
    // Both halves are summed at once, in 16 bits each.
    ints both = sums[0] + (sums[1] << 16);
    UNROLLED for (int step = LANES / 2; step; step /= 2) both += (ints)swapped((floats)both, step);
    int32_t first = (int16_t)both[0], second = (both[0] - first) >> 16, count = type->traits & HALVES ? 2 : 1;
    for (int part = 0; part < count; part++) {
        int32_t sum = count == 1 ? first + second : part ? second : first;
        to->starts[g * count + part] = base[0] - type->zero * sum;
        if (type->traits & OFFSETS) to->sums[g * count + part] = ((floats)(base + sum))[0] - to->bases[g];
    }
}

// Rounds one of `rows` rows, for weights of this kind.
static void stage_chunks(InputChunk *to, int64_t rows, const char *x, int64_t width, int is_bfloat16, int64_t kind) {
    const BlockType type = block_types[kind];
    int64_t size = is_bfloat16 ? 2 : 4;
    for (int64_t first = 0; first < width; first += CHUNK_INPUTS, to += rows) {
        int64_t count = MIN(CHUNK_INPUTS, width - first), groups = parts(count, GROUP_SIZE);
        _Alignas(64) floats values[CHUNK_INPUTS / LANES], last[CHUNK_INPUTS / LANES];
        const void *from = x + first * size;
        if (count % GROUP_SIZE) from = memcpy(memset(last, 0, sizeof last), from, count * size);
        ints sizes = {0};
        NOT_UNROLLED for (int i = 0; i < groups * GROUP_VECTORS; i++) {
            values[i] = load_values(from, i * LANES, is_bfloat16);
            sizes = larger_ints(sizes, (ints)values[i] & 0x7fffffff);
        }
        float most = ((floats)spread_largest(sizes))[0], factor = most > 1e-36f ? 127 / most : 0;
        to->scale = most < INFINITY ? most / 127 : NAN;
        NOT_UNROLLED for (int g = 0; g < groups; g++) stage_group(to, g, values + g * GROUP_VECTORS, factor, &type);
    }
}

// Without an instruction for the whole dot product, the products of nibbles are summed in 16 bits.
#if defined(DOT_WORD) && !defined(DOT_PAIRS)
enum { TILE_TRAITS = HALVES | OFFSETS };
#else
enum { TILE_TRAITS = NIBBLES | HALVES | OFFSETS };
#endif

// Adds group `g` of `height` rows, times `width` vectors of weights, to their totals.
INLINE void add_group(int height, int width, int traits, floats (*totals)[2], const InputChunk *x, const Group *w, int64_t g) {
    const int count = traits & HALVES ? 2 : 1, steps = GROUP_WORDS / count, in_shorts = traits & TILE_TRAITS & NIBBLES;
#define FOR_SUMS UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < width; v++)
    UNROLLED for (int part = 0; part < count; part++) {
        ints sums[INT8_HEIGHT][2];
        shorts pairs[INT8_HEIGHT][2];
        FOR_SUMS sums[r][v] = x[r].starts[g * count + part] - (ints){0}, pairs[r][v] = (shorts){0};
        UNROLLED for (int k = part * steps; k < (part + 1) * steps; k++) FOR_SUMS {
            const int32_t *inputs = x[r].words + g * GROUP_WORDS;
            if (in_shorts) {
                pairs[r][v] += pair_products(w[v].codes[k], (words)(inputs[k] - (ints){0}), 1);
                IN_REGISTER(pairs[r][v]);
                continue;
            }
#ifdef DOT_WORD
            sums[r][v] = DOT_WORD(sums[r][v], (ints)w[v].codes[k], inputs, k);
#else
            sums[r][v] += pair_sums(pair_products(w[v].codes[k], (words)(inputs[k] - (ints){0}), 0));
#endif
            IN_REGISTER(sums[r][v]);
        }
        FOR_SUMS {
            if (in_shorts) sums[r][v] += pair_sums(pairs[r][v]);
            totals[r][v] = multiply_add((floats)sums[r][v] - x[r].bases[g], w[v].scales[part], totals[r][v]);
            if (traits & OFFSETS) totals[r][v] = multiply_add(all(x[r].sums[g * count + part]), w[v].offsets[part], totals[r][v]);
        }
    }
}

#define BLOCK_TILE_ARGUMENTS const InputChunk *x, const Group (*w)[2], int64_t groups, floats (*out)[2], const char *ahead, int64_t stride

INLINE void block_tile_of(int height, int traits, BLOCK_TILE_ARGUMENTS) {
    floats totals[INT8_HEIGHT][2];
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < 2; v++) totals[r][v] = all(0);
    NOT_UNROLLED for (int64_t g = 0; g < groups; g++) {
        UNROLLED for (int i = 0; i < FETCHES_PER_GROUP; i++, ahead += stride) FETCH(ahead);
        UNROLLED for (int r = 0; r < height; r++) FETCH((const char *)(x + height) + (g * height + r) * (sizeof *x / CHUNK_GROUPS));
        add_group(height, 2, traits, totals, x, w[g], g);
    }
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < 2; v++)
        out[r][v] = multiply_add(totals[r][v], all(x[r].scale), out[r][v]);
}

// Adds a chunk of `height` rows, times a chunk of a panel, to `out`. It fetches the next rows, and from `ahead` on, `stride` apart.
NOT_INLINE void block_tile(int height, int traits, BLOCK_TILE_ARGUMENTS) {
#define TILE_WITH(constant) if (!((constant) & ~TILE_TRAITS) && (traits & TILE_TRAITS) == (constant)) { \
    enum { TRAITS = constant }; \
    FOR_HEIGHT(height, INT8_HEIGHT, BLOCK_TILE) }
#define BLOCK_TILE(height) block_tile_of(height, TRAITS, x, w, groups, out, ahead, stride)
    TILE_WITH(0) TILE_WITH(OFFSETS) TILE_WITH(HALVES) TILE_WITH(HALVES | OFFSETS) TILE_WITH(NIBBLES) TILE_WITH(NIBBLES | OFFSETS)
}

// Tiles of nearly equal height, since a low one would wait for its own sums.
#define FOR_TILES(row, height, rows) \
    for (int64_t row = 0, tiles_left = parts(rows, INT8_HEIGHT), height; \
         tiles_left && (height = (rows) - row > tiles_left * (INT8_HEIGHT - 1) ? INT8_HEIGHT : ((rows) - row) / tiles_left); \
         row += height, tiles_left--)

// Groups go in pairs, in which the fields of most block types are at known places in their words.
#define FOR_GROUPS(g, groups) \
    NOT_UNROLLED for (unsigned pair = 0; 2 * pair < (groups); pair++) \
        UNROLLED for (unsigned odd = 0, g = 2 * pair; odd < 2; odd++, g++) if (g < (groups))

// Decodes a transposed chunk into every second `Group` of `to`.
static void decode_chunk(int64_t kind, Group *restrict to, const words *restrict w, unsigned groups) {
#define DECODE_CHUNK(name, ...) case name: FOR_GROUPS(g, groups) decode_##name(to + 2 * g, w, g); break;
    switch (kind) { BLOCK_TYPES(DECODE_CHUNK) }
}

// Adds a chunk of one row, times a transposed chunk, to `total`. Meanwhile it fetches half the chunk's size from `ahead` on.
static floats dot_chunk(int64_t kind, floats total, const InputChunk *x, const words *w, unsigned groups, const char *ahead) {
    floats totals[1][2] = {{{0}}};
#define DOT_CHUNK(name, bytes, zero, traits) case name: FOR_GROUPS(g, groups) { \
    Group group; \
    ahead = fetch_stream(ahead, LANES * bytes / CHUNK_GROUPS / 2); \
    decode_##name(&group, w, g); \
    add_group(1, 1, traits, totals, x, &group, g); } break;
    switch (kind) { BLOCK_TYPES(DOT_CHUNK) }
    return multiply_add(totals[0][0], all(x->scale), total);
}

INLINE int64_t groups_in(int64_t width, int64_t chunk) { return MIN(CHUNK_GROUPS, parts(width, GROUP_SIZE) - chunk * CHUNK_GROUPS); }

INLINE int64_t bytes_in(const Matrix *m, int64_t chunk) {
    int64_t chunk_bytes = block_types[m->kind].chunk_bytes;
    return MIN(chunk_bytes, m->row_bytes - chunk * chunk_bytes);
}

// Transposes a chunk of LANES rows. Rows that the matrix lacks are zeros, and nothing past its end is read.
static void load_chunk(words *to, const Matrix *m, int64_t row, int64_t chunk, const char *ahead) {
    int64_t at = chunk * block_types[m->kind].chunk_bytes, size = bytes_in(m, chunk);
    const char *from = m->data + row * m->row_bytes + at;
    if ((row + LANES - 1) * m->row_bytes + at + padded(size, 16) <= m->outputs * m->row_bytes) {
        transpose(to, from, m->row_bytes, size, ahead);
        return;
    }
    char copy[LANES][MAX_CHUNK_BYTES] = {{0}};
    for (int lane = 0; lane < LANES && row + lane < m->outputs; lane++) memcpy(copy[lane], from + lane * m->row_bytes, size);
    transpose(to, copy[0], MAX_CHUNK_BYTES, size, NULL);
}

// One row times LANES rows of the matrix. The next rows are fetched in their order in memory, and at an even pace:
// fetches that come in bursts wait for each other, and leave the memory idle in between.
static floats dot_rows(const Matrix *m, int64_t row, const InputChunk *x) {
    const char *ahead = m->data + (row + LANES) * m->row_bytes;
    _Alignas(64) words raw[MAX_CHUNK_BYTES / 4];
    floats total = {0};
    for (int64_t chunk = 0; chunk < parts(m->inputs, CHUNK_INPUTS); chunk++) {
        int64_t half = LANES / 2 * bytes_in(m, chunk);
        load_chunk(raw, m, row, chunk, ahead);
        total = dot_chunk(m->kind, total, x + chunk, raw, groups_in(m->inputs, chunk), ahead + half);
        ahead += 2 * half;
    }
    return total;
}

static void multiply_one_row(const Product *p, Share panels, const InputChunk *x, const Output *out) {
    for (int64_t index = panels.first; index < panels.end; index++) {
        Panel panel = panel_at(p, index);
        floats results[2];
        for (int v = 0; v < 2; v++) results[v] = dot_rows(panel.matrix, panel.first + v * LANES, x);
        store_panel(out, 0, &panel, results);
    }
}

// For the `rows` rows from `first` on, of the `all_rows` in `x`.
static void multiply_rows(const Panel *panel, const Panel *after, const InputChunk *x, int64_t all_rows, const Output *out,
                          int64_t first, int64_t rows) {
    const Matrix *m = panel->matrix;
    int64_t chunks = parts(m->inputs, CHUNK_INPUTS);
    // The tiles fetch the next panel at an even pace. If they are too few for that, the rest is fetched while decoding.
    int64_t share = parts(panel_bytes(after->matrix), chunks), fetches = parts(rows, INT8_HEIGHT) * CHUNK_GROUPS * FETCHES_PER_GROUP;
    int64_t stride = MIN(parts(share, fetches), 64), rest = share - fetches * stride;
    _Alignas(64) words raw[MAX_CHUNK_BYTES / 4];
    _Alignas(64) Group weights[CHUNK_GROUPS][2];
    _Alignas(64) floats totals[ROW_BLOCK][2];
    memset(totals, 0, rows * sizeof totals[0]);
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        int64_t groups = groups_in(m->inputs, chunk);
        const char *ahead = after->data + chunk * share;
        for (int v = 0; v < 2; v++) {
            for (int64_t done = 0; 2 * done < rest; done += 64, ahead += 64) FETCH(ahead);
            load_chunk(raw, m, panel->first + v * LANES, chunk, NULL);
            decode_chunk(m->kind, &weights[0][0] + v, raw, groups);
        }
        FOR_TILES(row, height, rows) {
            block_tile(height, block_types[m->kind].traits, x + chunk * all_rows + first + row, weights, groups, totals + row, ahead, stride);
            ahead += groups * FETCHES_PER_GROUP * stride;
            // Stored tile by tile, the results leave for memory while the next tile is computed.
            if (chunk + 1 == chunks)
                for (int64_t r = row; r < row + height; r++) store_panel(out, first + r, panel, totals[r]);
        }
    }
}

// As `multiply_plain`. `ticket` is for `take_share`, whose items are panels.
static void multiply_blocks(Thread me, const Product *p, const InputChunk *x, int64_t rows, const Output *out, const Product *next,
                            int64_t ticket) {
    if (rows == 1) {
        int64_t least = MIN(parts(LEAST_SHARE_BYTES, panel_bytes(p->matrices)), parts(count_panels(p), me.size));
        for (Share share; share = take_share(me, ticket, count_panels(p), least), share.end;) multiply_one_row(p, share, x, out);
        return;
    }
    int64_t first = FIRST_OF(me, count_panels(p)), end = END_OF(me, count_panels(p)), blocks = parts(rows, ROW_BLOCK);
    for (int64_t block = 0; block < blocks; block++) {
        int64_t row = rows * block / blocks, count = rows * (block + 1) / blocks - row;
        for (int64_t index = first; index < end; index++) {
            Panel panel = panel_at(p, index), after = panel_after(me, p, index, block + 1 == blocks ? next : NULL);
            multiply_rows(&panel, &after, x, rows, out, row, count);
        }
    }
}
