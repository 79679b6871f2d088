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

typedef struct {
    const Product *product;
    const char *x;
    char *out;
    int64_t rows, block_rows, is_bfloat16;
    float *room;
    GradientRoom *gradient_rooms;
} LinearCall;

// Rows are staged a block at a time, so that they are still in the cache when they are read.
INLINE int64_t block_rows(int64_t rows, int64_t most) { return parts(rows, parts(rows, most)); }

static void linear_part(Thread me, const void *given) {
    const LinearCall c = *(const LinearCall *)given;
    int64_t inputs = c.product->matrices->inputs, outputs = count_outputs(c.product), size = c.is_bfloat16 ? 2 : 4;
    for (int64_t first = 0; first < c.rows; first += c.block_rows) {
        int64_t rows = MIN(c.block_rows, c.rows - first);
        Matmul matmul = matmul_for(c.product, rows, c.room);
        if (first) barrier(me);
        FOR_OWN(row, me, rows) stage(&matmul, row, c.x + (first + row) * inputs * size, c.is_bfloat16);
        barrier(me);
        multiply(me, &matmul, (Output){c.out + first * outputs * size, outputs, 0, c.is_bfloat16}, NULL);
    }
}

// `x` and `out` are in fp32, or for matrices of blocks both may be in bf16.
int linear(const Product *p, const void *x, int64_t rows, void *out, int64_t is_bfloat16, int64_t threads) {
    LinearCall call = {p, x, out, rows, p->matrices->row_bytes ? block_rows(rows, ROW_BLOCK) : rows, is_bfloat16};
    call.room = allocate(matmul_for(p, call.block_rows, NULL).num_words);
    if (!call.room) return 0;
    run_team(threads, linear_part, &call);
    free(call.room);
    return 1;
}

static void input_gradient_part(Thread me, const void *given) {
    const LinearCall c = *(const LinearCall *)given;
    int64_t inputs = c.product->matrices->inputs, outputs = count_outputs(c.product), size = c.is_bfloat16 ? 2 : 4;
    InputChunk *dy = (InputChunk *)c.room;
    for (int64_t first = 0; first < c.rows; first += c.block_rows) {
        int64_t rows = MIN(c.block_rows, c.rows - first);
        if (first) barrier(me);
        FOR_OWN(row, me, rows) stage_gradient(dy + row, rows, c.product, c.x + (first + row) * outputs * size, c.is_bfloat16);
        barrier(me);
        Output out = {c.out + first * inputs * size, inputs, 0, c.is_bfloat16};
        multiply_transposed(me, c.gradient_rooms + me.rank, c.product, dy, rows, &out);
    }
}

// The gradient of `linear` for its `x`, with matrices of blocks.
int input_gradient(const Product *p, const void *dy, int64_t rows, void *dx, int64_t is_bfloat16, int64_t threads) {
    LinearCall call = {p, dy, dx, rows, block_rows(rows, GRADIENT_ROW_BLOCK), is_bfloat16};
    int64_t num_words = padded(gradient_words(p, call.block_rows), 16);
    call.room = allocate(num_words + threads * sizeof(GradientRoom) / 4);
    if (!call.room) return 0;
    call.gradient_rooms = (GradientRoom *)(call.room + num_words);
    run_team(threads, input_gradient_part, &call);
    free(call.room);
    return 1;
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
        multiply_blocks(me, &own, x + start * chunks, c.starts[expert + 1] - start, &out, next < c.num_experts ? &after : NULL);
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
