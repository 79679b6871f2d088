// Training's causal attention in fp32, forward and backward. `causal_attention.py` repeats these structures.
//
// It is a library of its own, because it compiles in a second and the other kernels do not. Scores are held with one
// row for each key and one lane for each query, so the softmax needs no sum across lanes.

#include "vectors.h"
#include "threads.h"

enum { QUERIES = 32, KEYS = 48, FORWARD_TASK_QUERIES = 128 };

// Of shape (tokens, heads, head size), with the last dimension contiguous.
typedef struct {
    float *data;
    int64_t token_stride, head_stride;
} Heads;

// The head size is a multiple of 32. `d_key` and `d_value` have one head for each query head, which the caller adds up.
typedef struct {
    Heads query, key, value, output, d_output, d_query, d_key, d_value;
    float *log_sums;  // Of shape (query heads, tokens): the logarithm of each softmax's denominator.
    const int64_t *lengths;
    int64_t num_sequences, num_tokens, longest, num_query_heads, num_key_heads, head_size;
    float scale;
} CausalAttention;

// One query head of one sequence.
typedef struct {
    const CausalAttention *call;
    int64_t first_token, length, head;
} Task;

// The left factor of a product. Its strides let it be read transposed.
typedef struct {
    const float *data;
    int64_t row_stride, column_stride;
} Factor;

INLINE void multiply_tile(int rows, float *out, Factor left, const float *right, int64_t width, int64_t depth, int adds) {
    floats sums[TILE][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][0] = adds ? AT(out + row * width) : all(0);
        sums[row][1] = adds ? AT(out + row * width + LANES) : all(0);
    }
    for (int64_t k = 0; k < depth; k++, right += width, left.data += left.column_stride) {
        floats low = AT(right), high = AT(right + LANES);
        UNROLLED for (int row = 0; row < rows; row++) {
            floats factor = all(left.data[row * left.row_stride]);
            sums[row][0] += factor * low;
            sums[row][1] += factor * high;
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        AT(out + row * width) = sums[row][0];
        AT(out + row * width + LANES) = sums[row][1];
    }
}

// Sets `out` (rows, width) to `left` (rows, depth) times `right` (depth, width), or adds that to it.
static void multiply(float *out, Factor left, const float *right, int64_t rows, int64_t width, int64_t depth, int adds) {
    for (int64_t row = 0; row < rows; row += TILE) {
        Factor tile = {left.data + row * left.row_stride, left.row_stride, left.column_stride};
        for (int64_t column = 0; column < width; column += 2 * LANES) {
#define MULTIPLY(height) multiply_tile(height, out + row * width + column, tile, right + column, width, depth, adds)
            FOR_HEIGHT(MIN(TILE, rows - row), TILE, MULTIPLY)
        }
    }
}

INLINE Factor by_rows(const float *data, int64_t width) { return (Factor){data, width, 1}; }
INLINE Factor transposed(const float *data, int64_t width) { return (Factor){data, 1, width}; }

INLINE float *row_of(Heads heads, Task task, int64_t head, int64_t position) {
    return heads.data + (task.first_token + position) * heads.token_stride + head * heads.head_stride;
}

INLINE float *log_sums_of(Task task) { return task.call->log_sums + task.head * task.call->num_tokens + task.first_token; }

// In place, a head's rows lie so far apart that they would evict each other from the cache.
static void copy_keys_and_values(Task task, int64_t count, float *keys, float *values) {
    const CausalAttention *c = task.call;
    int64_t size = c->head_size, head = task.head / (c->num_query_heads / c->num_key_heads);
    for (int64_t position = 0; position < count; position++) {
        memcpy(keys + position * size, row_of(c->key, task, head, position), 4 * size);
        memcpy(values + position * size, row_of(c->value, task, head, position), 4 * size);
    }
}

// A block's rows times `factor`, both as (QUERIES, head size) and transposed. Those after the sequence's end are zero.
static void load_block(Task task, Heads heads, int64_t first, float factor, float *rows, float *columns) {
    int64_t size = task.call->head_size, count = MIN(QUERIES, task.length - first);
    memset(rows + count * size, 0, 4 * (QUERIES - count) * size);
    for (int64_t query = 0; query < count; query++) {
        const float *row = row_of(heads, task, task.head, first + query);
        for (int64_t i = 0; i < size; i++) rows[query * size + i] = factor * row[i];
    }
    for (int64_t i = 0; i < size; i++)
        for (int query = 0; query < QUERIES; query++) columns[i * QUERIES + query] = rows[query * size + i];
}

static void store_block(Task task, Heads heads, int64_t first, const float *columns, const float *factors) {
    for (int64_t query = 0; query < MIN(QUERIES, task.length - first); query++) {
        float *row = row_of(heads, task, task.head, first + query);
        for (int64_t i = 0; i < task.call->head_size; i++) row[i] = factors[query] * columns[i * QUERIES + query];
    }
}

// `scores` has `count` keys from `first_key` on, for the queries from `first_query` on.
static void hide_later_keys(float *scores, int64_t first_key, int64_t count, int64_t first_query) {
    for (int64_t key = MAX(first_key, first_query + 1); key < first_key + count; key++)
        for (int64_t query = 0; query < key - first_query; query++) scores[(key - first_key) * QUERIES + query] = -INFINITY;
}

static void forward_block(Task task, int64_t first, const float *keys, const float *values, float *room) {
    int64_t size = task.call->head_size, num_keys = MIN(first + QUERIES, task.length);
    float *query_rows = room, *query_columns = query_rows + QUERIES * size;
    float *output = query_columns + QUERIES * size, *scores = output + QUERIES * size;
    load_block(task, task.call->query, first, task.call->scale, query_rows, query_columns);
    multiply(scores, by_rows(keys, size), query_columns, num_keys, QUERIES, size, 0);
    hide_later_keys(scores, 0, num_keys, first);

    float largest[QUERIES], sums[QUERIES] = {0}, inverses[QUERIES];
    memcpy(largest, scores, sizeof largest);
    for (int64_t key = 1; key < num_keys; key++)
        for (int lane = 0; lane < QUERIES; lane += LANES) AT(largest + lane) = larger(AT(largest + lane), AT(scores + key * QUERIES + lane));
    for (int64_t start = 0; start < num_keys; start += KEYS) {
        int64_t count = MIN(KEYS, num_keys - start);
        float *weights = scores + start * QUERIES;
        for (int lane = 0; lane < QUERIES; lane += LANES) {
            floats sum = {0}, shift = AT(largest + lane);
            for (int64_t at = lane; at < count * QUERIES; at += QUERIES) {
                AT(weights + at) = exp_of(AT(weights + at) - shift);
                sum += AT(weights + at);
            }
            AT(sums + lane) += sum;
        }
        multiply(output, transposed(values + start * size, size), weights, size, QUERIES, count, start > 0);
    }
    for (int64_t query = 0; query < num_keys - first; query++) {
        inverses[query] = 1 / sums[query];
        log_sums_of(task)[first + query] = largest[query] + logf(sums[query]);
    }
    store_block(task, task.call->output, first, output, inverses);
}

static void backward_block(Task task, int64_t first, const float *keys, const float *values, float *d_keys, float *d_values, float *room) {
    const CausalAttention *c = task.call;
    int64_t size = c->head_size, block = QUERIES * size, num_keys = MIN(first + QUERIES, task.length);
    float *query_rows = room, *query_columns = room + block;
    float *d_output_rows = room + 2 * block, *d_output_columns = room + 3 * block, *d_queries = room + 4 * block;
    load_block(task, c->query, first, c->scale, query_rows, query_columns);
    load_block(task, c->d_output, first, 1, d_output_rows, d_output_columns);

    float log_sums[QUERIES] = {0}, mean_d_weights[QUERIES] = {0}, scales[QUERIES];
    for (int64_t query = 0; query < num_keys - first; query++) {
        log_sums[query] = log_sums_of(task)[first + query];
        mean_d_weights[query] = dot(d_output_rows + query * size, row_of(c->output, task, task.head, first + query), size);
        scales[query] = c->scale;
    }
    for (int64_t start = 0; start < num_keys; start += KEYS) {
        int64_t count = MIN(KEYS, num_keys - start);
        _Alignas(64) float weights[KEYS * QUERIES], d_scores[KEYS * QUERIES];
        multiply(weights, by_rows(keys + start * size, size), query_columns, count, QUERIES, size, 0);
        hide_later_keys(weights, start, count, first);
        multiply(d_scores, by_rows(values + start * size, size), d_output_columns, count, QUERIES, size, 0);
        for (int lane = 0; lane < QUERIES; lane += LANES) {
            floats log_sum = AT(log_sums + lane), mean = AT(mean_d_weights + lane);
            for (int64_t at = lane; at < count * QUERIES; at += QUERIES) {
                AT(weights + at) = exp_of(AT(weights + at) - log_sum);
                AT(d_scores + at) = AT(weights + at) * (AT(d_scores + at) - mean);
            }
        }
        multiply(d_queries, transposed(keys + start * size, size), d_scores, size, QUERIES, count, start > 0);
        multiply(d_keys + start * size, by_rows(d_scores, QUERIES), query_rows, count, size, QUERIES, 1);
        multiply(d_values + start * size, by_rows(weights, QUERIES), d_output_rows, count, size, QUERIES, 1);
    }
    store_block(task, c->d_query, first, d_queries, scales);
}

static void forward_task(Task task, int64_t first, int64_t end, float *room) {
    int64_t values_per_head = end * task.call->head_size;
    float *keys = room, *values = keys + values_per_head;
    copy_keys_and_values(task, end, keys, values);
    for (; first < end; first += QUERIES) forward_block(task, first, keys, values, values + values_per_head);
}

static void backward_task(Task task, int64_t first, int64_t end, float *room) {
    const CausalAttention *c = task.call;
    int64_t size = c->head_size, values_per_head = end * size;
    float *keys = room, *values = keys + values_per_head, *d_keys = values + values_per_head, *d_values = d_keys + values_per_head;
    copy_keys_and_values(task, end, keys, values);
    memset(d_keys, 0, 2 * 4 * values_per_head);
    for (; first < end; first += QUERIES) backward_block(task, first, keys, values, d_keys, d_values, d_values + values_per_head);
    for (int64_t position = 0; position < end; position++) {
        memcpy(row_of(c->d_key, task, task.head, position), d_keys + position * size, 4 * size);
        memcpy(row_of(c->d_value, task, task.head, position), d_values + position * size, 4 * size);
    }
}

typedef struct {
    const CausalAttention *call;
    void (*run_task)(Task task, int64_t first_query, int64_t end_query, float *room);
    int64_t task_queries, room_words;
    float *rooms;
} Pass;

// Each thread takes the next task that is free. No two write to one place, so the result does not depend on the threads.
static void run_tasks(Thread me, const void *given) {
    const Pass pass = *(const Pass *)given;
    int64_t index = 0, own = me.team->tickets++;
    Task task = {pass.call};
    for (int64_t sequence = 0; sequence < pass.call->num_sequences; sequence++, task.first_token += task.length) {
        task.length = pass.call->lengths[sequence];
        for (int64_t first = 0; first < task.length; first += pass.task_queries)
            for (task.head = 0; task.head < pass.call->num_query_heads; task.head++, index++) {
                if (index != own) continue;
                pass.run_task(task, first, MIN(first + pass.task_queries, task.length), pass.rooms + me.rank * pass.room_words);
                own = me.team->tickets++;
            }
    }
}

// 0 if memory ran out.
static int run_pass(Pass pass, int64_t threads) {
    pass.rooms = aligned_alloc(64, 4 * threads * pass.room_words);
    if (!pass.rooms) return 0;
    run_team(threads, run_tasks, &pass);
    free(pass.rooms);
    return 1;
}

int forward(const CausalAttention *c, int64_t threads) {
    int64_t room_words = c->longest * (2 * c->head_size + QUERIES) + 3 * QUERIES * c->head_size;
    return run_pass((Pass){c, forward_task, FORWARD_TASK_QUERIES, room_words}, threads);
}

// All queries of a head add to the gradients of its keys, so they make one task.
int backward(const CausalAttention *c, int64_t threads) {
    int64_t room_words = (4 * c->longest + 5 * QUERIES) * c->head_size;
    return run_pass((Pass){c, backward_task, c->longest, room_words}, MIN(threads, c->num_sequences * c->num_query_heads));
}
