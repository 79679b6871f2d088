// The gradient of a matmul with blocks, for its input. Here the sums run along the matrix's columns, across its scales.
// So a square of the matrix is decoded, transposed, and rounded to int8 with a scale for each 32 weights of a column.
// The tiles of `block_product.h` then read it like a Q8_0 matrix.

enum { GRADIENT_ROW_BLOCK = 512, CHUNK_PANELS = CHUNK_INPUTS / PANEL };

// One thread's working memory.
typedef struct {
    Group weights[CHUNK_PANELS][CHUNK_GROUPS][2];
    floats totals[CHUNK_PANELS][GRADIENT_ROW_BLOCK][2];
} GradientRoom;

// Writes one vector for each of the group's weights, `stride` vectors apart.
INLINE void dequantize_group(floats *to, int stride, const Group *group, const BlockType *type) {
    UNROLLED for (int half = 0; half < 2; half++) {
        int part = type->traits & HALVES ? half : 0;
        floats scale = group->scales[part], offset = type->traits & OFFSETS ? group->offsets[part] : all(0);
        offset -= (float)(type->zero + 128 - BYTE_ZERO) * scale;
        NOT_UNROLLED for (int j = 4 * half; j < 4 * half + 4; j++) {
            words codes = group->codes[j] ^ (128u - BYTE_ZERO) * 0x01010101;
            UNROLLED for (int k = 0; k < 4; k++) to[(4 * j + k) * stride] = to_floats(codes >> 8 * k & 255) * scale + offset;
        }
    }
}

// Fills group `g` of each panel in `room`, from the 32 rows from `row` on. Only the chunk's groups `first` to `end` are needed.
static void transpose_rows(GradientRoom *room, int64_t g, const Matrix *m, int64_t row, int64_t chunk, int64_t first, int64_t end) {
    _Alignas(64) words raw[MAX_CHUNK_BYTES / 4];
    _Alignas(64) Group decoded[GROUP_VECTORS][CHUNK_GROUPS][2];
    for (int v = 0; v < GROUP_VECTORS; v++) {
        load_chunk(raw, m, row + v * LANES, chunk, NULL);
        decode_chunk(m->kind, decoded[v][0], raw, end);
    }
    for (int64_t group = first; group < end; group++) {
        _Alignas(64) floats columns[GROUP_SIZE][GROUP_VECTORS], rows[GROUP_SIZE];
        for (int v = 0; v < GROUP_VECTORS; v++) dequantize_group(&columns[0][0] + v, GROUP_VECTORS, decoded[v][group], block_types + m->kind);
        for (int v = 0; v < GROUP_VECTORS; v++) {
            transpose((words *)rows, (const char *)columns[v * LANES], sizeof columns[0], sizeof columns[0], NULL);
            int64_t vector = group * GROUP_VECTORS + v;
            round_to_bytes(&room->weights[vector / 2][g][vector % 2], rows);
        }
    }
}

// The words that `stage_gradient` fills.
static int64_t gradient_words(const Product *p, int64_t rows) {
    int64_t count = 0;
    for (int i = 0; i < p->count; i++) count += chunked_words(rows, p->matrices[i].outputs);
    return count;
}

// Rounds one of `rows` rows of the outputs' gradient. Each matrix's part of it starts a new chunk.
static void stage_gradient(InputChunk *to, int64_t rows, const Product *p, const char *dy, int is_bfloat16) {
    for (const Matrix *m = p->matrices; m < p->matrices + p->count; m++) {
        stage_chunks(to, rows, dy, m->outputs, is_bfloat16, Q8_0);
        to += parts(m->outputs, CHUNK_INPUTS) * rows;
        dy += m->outputs * (is_bfloat16 ? 2 : 4);
    }
}

// The columns of `out` for the groups `first` to `end` of one chunk of the inputs.
static void gradient_of_chunk(GradientRoom *room, const Product *p, const InputChunk *dy, int64_t rows, const Output *out,
                              int64_t chunk, int64_t first, int64_t end) {
    int64_t first_panel = first * GROUP_SIZE / PANEL, end_panel = end * GROUP_SIZE / PANEL;
    for (int64_t index = first_panel; index < end_panel; index++) memset(room->totals[index], 0, rows * sizeof room->totals[0][0]);
    for (const Matrix *m = p->matrices; m < p->matrices + p->count; m++) {
        int64_t squares = parts(m->outputs, CHUNK_INPUTS), chunk_bytes = block_types[m->kind].chunk_bytes;
        for (int64_t square = 0; square < squares; square++, dy += rows) {
            int64_t groups = groups_in(m->outputs, square), ahead = (square + 1) * CHUNK_INPUTS;
            int is_last = m + 1 == p->matrices + p->count && square + 1 == squares;
            for (int64_t g = 0; g < groups; g++) transpose_rows(room, g, m, square * CHUNK_INPUTS + g * GROUP_SIZE, chunk, first, end);
            for (int64_t index = first_panel; index < end_panel; index++) {
                int64_t column = chunk * CHUNK_INPUTS + index * PANEL;
                Panel panel = {&(Matrix){.outputs = m->inputs}, .first = column, .column = column};
                FOR_TILES(row, height, rows) {
                    // Each tile fetches two rows of the next square.
                    for (int i = 0; i < 2 && ahead < MIN((square + 2) * CHUNK_INPUTS, m->outputs); i++, ahead++)
                        for (int64_t at = 0; at < chunk_bytes + 64; at += 64) PREFETCH(m->data + ahead * m->row_bytes + chunk * chunk_bytes + at);
                    block_tile(height, 0, dy + row, room->weights[index], groups, room->totals[index] + row, (const char *)dy, 0);
                    if (is_last)
                        for (int64_t r = row; r < row + height; r++) store_panel(out, r, &panel, room->totals[index][r]);
                }
            }
        }
    }
}

// For at most GRADIENT_ROW_BLOCK rows. Threads take equal shares of the columns.
static void multiply_transposed(Thread me, GradientRoom *room, const Product *p, const InputChunk *dy, int64_t rows, const Output *out) {
    int64_t groups = p->matrices->inputs / GROUP_SIZE, end = END_OF(me, groups);
    for (int64_t group = FIRST_OF(me, groups); group < end; group = padded(group + 1, CHUNK_GROUPS)) {
        int64_t chunk = group / CHUNK_GROUPS;
        gradient_of_chunk(room, p, dy, rows, out, chunk, group % CHUNK_GROUPS, MIN(CHUNK_GROUPS, end - chunk * CHUNK_GROUPS));
    }
}
