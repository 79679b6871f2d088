// A product of matrices of any kinds. Neighbours of one kind form a run, and each run has the input in the form it reads.

typedef struct {
    Product product;
    Staged staged;  // For blocks, only its `words` and `rows` count.
} Run;

typedef struct {
    Run runs[3];
    int64_t count, num_words;
} Matmul;

// The staged input takes `num_words` of `room`, which is NULL if only that number is wanted.
static Matmul matmul_for(const Product *p, int64_t rows, float *room) {
    Matmul matmul = {0};
    for (const Matrix *m = p->matrices; m < p->matrices + p->count; m++) {
        if (m == p->matrices || m->kind != m[-1].kind) {
            Staged staged = staged_for(m, rows, room ? room + matmul.num_words : NULL);
            matmul.runs[matmul.count++].staged = staged;
            matmul.num_words += padded(m->row_bytes ? chunked_words(rows, m->inputs) : staged.tiles * staged.tile_words, 16);
        }
        Product *run = &matmul.runs[matmul.count - 1].product;
        run->matrices[run->count++] = *m;
    }
    return matmul;
}

// Only blocks take a row in bf16.
static void stage(const Matmul *matmul, int64_t row, const void *x, int is_bfloat16) {
    for (const Run *run = matmul->runs; run < matmul->runs + matmul->count; run++) {
        const Matrix *m = run->product.matrices;
        if (m->row_bytes) stage_chunks((InputChunk *)run->staged.words + row, run->staged.rows, x, m->inputs, is_bfloat16, m->kind);
        else stage_plain(&run->staged, row, x, m->inputs);
    }
}

static int64_t count_outputs(const Product *p) {
    int64_t count = 0;
    for (int i = 0; i < p->count; i++) count += p->matrices[i].outputs;
    return count;
}

// `next` is the product after this one, if it is known.
static void multiply(Thread me, const Matmul *matmul, Output out, const Product *next) {
    int64_t ticket = 0;
    for (const Run *run = matmul->runs, *end = run + matmul->count; run < end; run++) {
        const Product *p = &run->product, *after = run + 1 < end ? &run[1].product : next;
        if (p->matrices->row_bytes) multiply_blocks(me, p, (const InputChunk *)run->staged.words, run->staged.rows, &out, after, ticket);
        else multiply_plain(me, p, &run->staged, &out, after);
        ticket += count_panels(p);
        out.data += count_outputs(p) * (out.is_bfloat16 ? 2 : 4);
    }
}
