// What Python calls. `library.py` repeats these structures. A function that returns an int gives 0 if memory ran out.

#include "vectors.h"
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

// `weights` has the rows from `first` on, which starts a panel.
int pack(const Matrix *m, const float *weights, int64_t first, int64_t count, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t n = 0; n < count; n += PANEL)
        pack_panel(m, (char *)m->data + (first + n) / PANEL * panel_bytes(m), weights + n * m->inputs, MIN(PANEL, count - n));
    return 1;
}

int linear(const Matrix *m, const float *x, int64_t rows, float *out, int64_t threads) {
    Staged staged = staged_for(m, rows, allocate(staged_words(rows, m->inputs)));
    Product product = {{*m}, 1};
    ThreadTeam team = {0};
    if (!staged.words) return 0;
#pragma omp parallel num_threads(threads)
    {
        Thread me = JOIN(team);
        FOR_STAGED(row, source, me, staged) stage(&staged, row, x + source * m->inputs, m->inputs);
        barrier(me);
        multiply(me, &product, &staged, out, m->outputs, 0, NULL);
    }
    free(staged.words);
    return 1;
}

int attention(const Attention *a, const Plan *plan, float *qkv, float *out, int64_t threads) {
    float *lses = allocate(plan->rows * a->num_queries);
    ThreadTeam team = {0};
    if (!lses) return 0;
#pragma omp parallel num_threads(threads)
    attend(JOIN(team), a, plan, NULL, qkv, out, lses);
    free(lses);
    return 1;
}

static void gate(float *out, const float *gates, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) AT(out + i) = AT(gates + i) / (1.0f + exp_of(-AT(gates + i))) * AT(gates + width + i);
    for (; i < width; i++) out[i] = gates[i] / (1.0f + expf(-gates[i])) * gates[width + i];
}

// Runs `count` sublayers on the residual stream `x`. Given `inner`, it runs one, and leaves there what its last matmul reads.
int sublayers(const Sublayer *list, int64_t count, const Plan *plan, const float *cos, const float *sin, float *x, float *inner,
              int64_t threads) {
    int64_t rows = plan->rows, hidden = list->first.matrices->inputs, widest = hidden;
    for (int64_t i = 0; i < count; i++) widest = MAX(widest, list[i].last.matrices->inputs);
    int64_t words = padded(rows * widest, 16);
    float *wide = allocate(4 * words + staged_words(rows, widest) + rows * widest);
    if (!wide) return 0;
    float *mixed = inner ? inner : wide + 3 * words, *room = wide + 4 * words, *lses = room + staged_words(rows, widest);
    ThreadTeam team = {0};
#pragma omp parallel num_threads(threads)
    for (const Sublayer *s = list; s < list + count; s++) {
        Thread me = JOIN(team);
        int64_t width = s->last.matrices->inputs;
        _Alignas(64) float own[widest];
        Staged staged = staged_for(s->first.matrices, rows, room);
        FOR_STAGED(row, source, me, staged) {
            rms_norm(own, x + source * hidden, s->norm, hidden, s->epsilon);
            stage(&staged, row, own, hidden);
        }
        barrier(me);
        multiply(me, &s->first, &staged, wide, s->attention ? qkv_width(s->attention) : 2 * width, 0, &s->last);
        barrier(me);
        Rotary rotary = {cos, sin, s->query_norm, s->key_norm, s->epsilon};
        if (s->attention) attend(me, s->attention, plan, &rotary, wide, mixed, lses);
        if (inner) {
            if (!s->attention) FOR_OWN(row, me, rows) gate(inner + row * width, wide + row * 2 * width, width);
            break;
        }
        staged = staged_for(s->last.matrices, rows, room);
        FOR_STAGED(row, source, me, staged) {
            if (!s->attention) gate(own, wide + source * 2 * width, width);
            stage(&staged, row, s->attention ? mixed + source * width : own, width);
        }
        barrier(me);
        multiply(me, &s->last, &staged, x, hidden, s->factor, s + 1 < list + count ? &s[1].first : NULL);
        barrier(me);
    }
    free(wide);
    return 1;
}
