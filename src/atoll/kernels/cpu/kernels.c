// What Python calls. `library.py` repeats these structures. A function that returns an int gives 0 if memory ran out.

#include "vectors.h"
#include "words.h"
#include "threads.h"
#include "product.h"
#include "block_types.h"
#include "block_product.h"
#include "block_gradient.h"
#include "matmul.h"
#include "attention.h"
#include "adamw8bit.h"

// A norm, then attention or a gated MLP, then the matmul that is added to the residual stream.
typedef struct {
    Product first, last;
    const Attention *attention;
    const float *norm, *query_norm, *key_norm;
    float epsilon, factor;
} Sublayer;

static float *allocate(int64_t words) { return aligned_alloc(64, padded(4 * words + 1, 64)); }

int64_t panel_outputs(void) { return PANEL; }
int64_t packed_bytes(const Matrix *m) { return parts(m->outputs, PANEL) * panel_bytes(m); }

typedef struct {
    const Matrix *matrix;
    const float *weights;
    int64_t first, count;
} PackCall;

static void pack_part(Thread me, const void *given) {
    const PackCall c = *(const PackCall *)given;
    const Matrix *m = c.matrix;
    FOR_OWN(panel, me, parts(c.count, PANEL)) {
        int64_t n = panel * PANEL;
        pack_panel(m, (char *)m->data + (c.first + n) / PANEL * panel_bytes(m), c.weights + n * m->inputs, MIN(PANEL, c.count - n));
    }
}

// `weights` has the rows from `first` on, which starts a panel.
int pack(const Matrix *m, const float *weights, int64_t first, int64_t count, int64_t threads) {
    run_team(threads, pack_part, &(PackCall){m, weights, first, count});
    return 1;
}

// Rows are staged and multiplied a block at a time, so that they are still in the cache when they are read.
typedef struct LinearCall {
    void (*run_block)(Thread me, const struct LinearCall *call, float *room, const char *x, int64_t rows, Output out);
    const Product *product;
    const char *x;
    int64_t rows, width;
    Output out;
    int64_t is_by_rows;  // Whether each thread has whole blocks to itself, which needs no barrier and no shared memory.
    int64_t block_rows, room_words;
    float *room;
    GradientRoom *gradient_rooms;
} LinearCall;

static void linear_part(Thread me, const void *given) {
    LinearCall c = *(const LinearCall *)given;
    int64_t size = c.out.is_bfloat16 ? 2 : 4;
    ThreadTeam alone = {0};
    Thread in_block = c.is_by_rows ? (Thread){&alone, 0, 1} : me;
    if (c.is_by_rows) c.room += me.rank * c.room_words;
    if (c.gradient_rooms) c.gradient_rooms += me.rank;
    for (int64_t block = 0;; block++) {
        int64_t first = (c.is_by_rows ? me.team->tickets++ : block) * c.block_rows;
        if (first >= c.rows) return;
        if (block) barrier(in_block);
        Output out = c.out;
        out.data += first * out.width * size;
        c.run_block(in_block, &c, c.room, c.x + first * c.width * size, MIN(c.block_rows, c.rows - first), out);
    }
}

// Blocks have at most `most` rows. A thread decodes all weights for a block of its own, which half as many rows pay for.
static void divide_rows(LinearCall *c, int64_t most, int64_t threads) {
    c->is_by_rows = c->rows >= threads * (most / 2);
    c->block_rows = parts(c->rows, padded(parts(c->rows, most), c->is_by_rows ? threads : 1));
}

static int run_blocks(LinearCall *c, int64_t threads) {
    c->room = allocate(c->room_words * (c->is_by_rows ? threads : 1));
    if (!c->room) return 0;
    run_team(threads, linear_part, c);
    free(c->room);
    return 1;
}

static void linear_block(Thread me, const LinearCall *c, float *room, const char *x, int64_t rows, Output out) {
    Matmul matmul = matmul_for(c->product, rows, room);
    FOR_OWN(row, me, rows) stage(&matmul, row, x + row * c->width * (out.is_bfloat16 ? 2 : 4), out.is_bfloat16);
    barrier(me);
    multiply(me, &matmul, out, NULL);
}

// `x` and `out` are in fp32, or for matrices of blocks both may be in bf16.
int linear(const Product *p, const void *x, int64_t rows, void *out, int64_t is_bfloat16, int64_t threads) {
    LinearCall call = {linear_block, p, x, rows, p->matrices->inputs, {out, count_outputs(p), 0, is_bfloat16}, .block_rows = rows};
    if (p->matrices->row_bytes) divide_rows(&call, ROW_BLOCK, threads);
    call.room_words = matmul_for(p, call.block_rows, NULL).num_words;
    return run_blocks(&call, threads);
}

static void input_gradient_block(Thread me, const LinearCall *c, float *room, const char *dy, int64_t rows, Output out) {
    InputChunk *staged = (InputChunk *)room;
    FOR_OWN(row, me, rows) stage_gradient(staged + row, rows, c->product, dy + row * c->width * (out.is_bfloat16 ? 2 : 4), out.is_bfloat16);
    barrier(me);
    multiply_transposed(me, c->gradient_rooms, c->product, staged, rows, &out);
}

// The gradient of `linear` for its `x`, with matrices of blocks.
int input_gradient(const Product *p, const void *dy, int64_t rows, void *dx, int64_t is_bfloat16, int64_t threads) {
    LinearCall call = {input_gradient_block, p, dy, rows, count_outputs(p), {dx, p->matrices->inputs, 0, is_bfloat16}};
    divide_rows(&call, GRADIENT_ROW_BLOCK, threads);
    call.room_words = padded(gradient_words(p, call.block_rows), 16);
    call.gradient_rooms = (GradientRoom *)allocate(threads * sizeof(GradientRoom) / 4);
    int has_memory = call.gradient_rooms && run_blocks(&call, threads);
    free(call.gradient_rooms);
    return has_memory;
}

typedef struct {
    const Matrix *first;
    const float *x;
    float *out, *room;
    const int64_t *order, *starts;  // The choices, sorted by expert, and where each expert's start.
    int64_t num_experts, choices_per_row;
} ExpertsCall;

static Product expert_product(const Matrix *first, int64_t expert) {
    Product p = {{*first}, 1};
    p.matrices->data += expert * first->outputs * first->row_bytes;
    return p;
}

static void experts_part(Thread me, const void *given) {
    const ExpertsCall c = *(const ExpertsCall *)given;
    const Matrix *m = c.first;
    InputChunk *x = (InputChunk *)c.room;
    int64_t chunks = parts(m->inputs, CHUNK_INPUTS), expert = 0;
    FOR_OWN(index, me, c.starts[c.num_experts]) {
        while (c.starts[expert + 1] <= index) expert++;
        int64_t start = c.starts[expert];
        const float *row = c.x + c.order[index] / c.choices_per_row * m->inputs;
        stage_chunks(x + start * chunks + index - start, c.starts[expert + 1] - start, (const char *)row, m->inputs, 0, m->kind);
    }
    barrier(me);
    for (int64_t expert = 0, next; expert < c.num_experts; expert = next) {
        int64_t start = c.starts[expert];
        for (next = expert + 1; next < c.num_experts && c.starts[next] == c.starts[next + 1];) next++;
        Product own = expert_product(m, expert), after = expert_product(m, next);
        Output out = {(char *)c.out, m->outputs, .rows = c.order + start};
        multiply_blocks(me, &own, x + start * chunks, c.starts[expert + 1] - start, &out, next < c.num_experts ? &after : NULL,
                        expert * count_panels(&own));
    }
}

// `first` is the first of a stack of matrices of blocks. Each of the `count` experts in `chosen` gives a row of `out`, and
// each row of `x` has `choices_per_row` of them. One that is not in the stack gives zeros.
int experts_linear(const Matrix *first, int64_t num_experts, const int64_t *chosen, int64_t count, const float *x,
                   int64_t choices_per_row, float *out, int64_t threads) {
    int64_t *starts = calloc(num_experts + 2 + count, sizeof *starts);
    float *room = allocate(chunked_words(count, first->inputs));
    int has_memory = starts && room;
    if (has_memory) {
        // A counting sort. The counts are two places on, and placing the choices moves them to their own.
        int64_t *order = starts + num_experts + 2;
        for (int64_t i = 0; i < count; i++)
            if ((uint64_t)chosen[i] < num_experts) starts[chosen[i] + 2]++;
        for (int64_t expert = 0; expert < num_experts; expert++) starts[expert + 2] += starts[expert + 1];
        for (int64_t i = 0; i < count; i++) {
            if ((uint64_t)chosen[i] < num_experts) order[starts[chosen[i] + 1]++] = i;
            else memset(out + i * first->outputs, 0, 4 * first->outputs);
        }
        run_team(threads, experts_part, &(ExpertsCall){first, x, out, room, order, starts, num_experts, choices_per_row});
    }
    free(starts);
    free(room);
    return has_memory;
}

typedef struct {
    const Attention *attention;
    const Plan *plan;
    float *qkv, *out, *lses;
} AttentionCall;

static void attention_part(Thread me, const void *given) {
    const AttentionCall *c = given;
    attend(me, c->attention, c->plan, NULL, c->qkv, c->out, c->lses);
}

int attention(const Attention *a, const Plan *plan, float *qkv, float *out, int64_t threads) {
    float *lses = allocate(plan->rows * a->num_queries);
    if (!lses) return 0;
    run_team(threads, attention_part, &(AttentionCall){a, plan, qkv, out, lses});
    free(lses);
    return 1;
}

static void gate(float *out, const float *gates, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) AT(out + i) = AT(gates + i) / (1.0f + exp_of(-AT(gates + i))) * AT(gates + width + i);
    for (; i < width; i++) out[i] = gates[i] / (1.0f + expf(-gates[i])) * gates[width + i];
}

typedef struct {
    const Sublayer *list, *end;
    const Plan *plan;
    const float *cos, *sin;
    float *x, *inner, *wide, *mixed, *room, *lses;
    int64_t widest;
} SublayersCall;

static void sublayers_part(Thread me, const void *given) {
    const SublayersCall c = *(const SublayersCall *)given;
    int64_t rows = c.plan->rows, hidden = c.list->first.matrices->inputs;
    for (const Sublayer *s = c.list; s < c.end; s++) {
        int64_t width = s->last.matrices->inputs;
        _Alignas(64) float own[c.widest];
        Matmul matmul = matmul_for(&s->first, rows, c.room);
        FOR_OWN(row, me, rows) {
            rms_norm(own, c.x + row * hidden, s->norm, hidden, s->epsilon);
            stage(&matmul, row, own, 0);
        }
        barrier(me);
        multiply(me, &matmul, (Output){(char *)c.wide, count_outputs(&s->first)}, &s->last);
        barrier(me);
        Rotary rotary = {c.cos, c.sin, s->query_norm, s->key_norm, s->epsilon};
        if (s->attention) attend(me, s->attention, c.plan, &rotary, c.wide, c.mixed, c.lses);
        if (c.inner) {
            if (!s->attention) FOR_OWN(row, me, rows) gate(c.inner + row * width, c.wide + row * 2 * width, width);
            break;
        }
        matmul = matmul_for(&s->last, rows, c.room);
        FOR_OWN(row, me, rows) {
            if (!s->attention) gate(own, c.wide + row * 2 * width, width);
            stage(&matmul, row, s->attention ? c.mixed + row * width : own, 0);
        }
        barrier(me);
        multiply(me, &matmul, (Output){(char *)c.x, hidden, s->factor}, s + 1 < c.end ? &s[1].first : NULL);
        barrier(me);
    }
}

// Runs `count` sublayers on the residual stream `x`. Given `inner`, it runs one, and leaves there what its last matmul reads.
int sublayers(const Sublayer *list, int64_t count, const Plan *plan, const float *cos, const float *sin, float *x, float *inner,
              int64_t threads) {
    int64_t rows = plan->rows, widest = list->first.matrices->inputs, staged_words = 0;
    for (const Sublayer *s = list; s < list + count; s++) {
        widest = MAX(widest, s->last.matrices->inputs);
        staged_words = MAX(staged_words, matmul_for(&s->first, rows, NULL).num_words);
        staged_words = MAX(staged_words, matmul_for(&s->last, rows, NULL).num_words);
    }
    int64_t words = padded(rows * widest, 16);
    float *wide = allocate(4 * words + staged_words + rows * widest);
    if (!wide) return 0;
    float *mixed = inner ? inner : wide + 3 * words, *room = wide + 4 * words, *lses = room + staged_words;
    run_team(threads, sublayers_part, &(SublayersCall){list, list + count, plan, cos, sin, x, inner, wide, mixed, room, lses, widest});
    free(wide);
    return 1;
}
