// What Python calls. `library.py` repeats these structures. A function that returns an int gives 0 if memory ran out.

#include "vectors.h"
#include "threads.h"
#include "product.h"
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
    Product product;
    Staged staged;
    const float *x;
    float *out;
} LinearCall;

static void linear_part(Thread me, const void *given) {
    const LinearCall *c = given;
    const Matrix *m = c->product.matrices;
    FOR_STAGED(row, source, me, c->staged) stage(&c->staged, row, c->x + source * m->inputs, m->inputs);
    barrier(me);
    multiply(me, &c->product, &c->staged, c->out, m->outputs, 0, NULL);
}

int linear(const Matrix *m, const float *x, int64_t rows, float *out, int64_t threads) {
    Staged staged = staged_for(m, rows, allocate(staged_words(rows, m->inputs)));
    if (!staged.words) return 0;
    run_team(threads, linear_part, &(LinearCall){{{*m}, 1}, staged, x, out});
    free(staged.words);
    return 1;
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
        Staged staged = staged_for(s->first.matrices, rows, c.room);
        FOR_STAGED(row, source, me, staged) {
            rms_norm(own, c.x + source * hidden, s->norm, hidden, s->epsilon);
            stage(&staged, row, own, hidden);
        }
        barrier(me);
        multiply(me, &s->first, &staged, c.wide, s->attention ? qkv_width(s->attention) : 2 * width, 0, &s->last);
        barrier(me);
        Rotary rotary = {c.cos, c.sin, s->query_norm, s->key_norm, s->epsilon};
        if (s->attention) attend(me, s->attention, c.plan, &rotary, c.wide, c.mixed, c.lses);
        if (c.inner) {
            if (!s->attention) FOR_OWN(row, me, rows) gate(c.inner + row * width, c.wide + row * 2 * width, width);
            break;
        }
        staged = staged_for(s->last.matrices, rows, c.room);
        FOR_STAGED(row, source, me, staged) {
            if (!s->attention) gate(own, c.wide + source * 2 * width, width);
            stage(&staged, row, s->attention ? c.mixed + source * width : own, width);
        }
        barrier(me);
        multiply(me, &s->last, &staged, c.x, hidden, s->factor, s + 1 < c.end ? &s[1].first : NULL);
        barrier(me);
    }
}

// Runs `count` sublayers on the residual stream `x`. Given `inner`, it runs one, and leaves there what its last matmul reads.
int sublayers(const Sublayer *list, int64_t count, const Plan *plan, const float *cos, const float *sin, float *x, float *inner,
              int64_t threads) {
    int64_t rows = plan->rows, widest = list->first.matrices->inputs;
    for (int64_t i = 0; i < count; i++) widest = MAX(widest, list[i].last.matrices->inputs);
    int64_t words = padded(rows * widest, 16);
    float *wide = allocate(4 * words + staged_words(rows, widest) + rows * widest);
    if (!wide) return 0;
    float *mixed = inner ? inner : wide + 3 * words, *room = wide + 4 * words, *lses = room + staged_words(rows, widest);
    run_team(threads, sublayers_part, &(SublayersCall){list, list + count, plan, cos, sin, x, inner, wide, mixed, room, lses, widest});
    free(wide);
    return 1;
}
