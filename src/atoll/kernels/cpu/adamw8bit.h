// 8-bit AdamW in one pass over memory. reference/adamw8bit.py describes the format.

enum { ROOT_BITS = 9, ADAMW_SHARE_VALUES = 4096 };

typedef struct {
    float offset;
    int32_t offset_bits, stride, max_code;
} LogScale;

typedef struct {
    float lr, gradient_scale;
    LogScale root, ratio;
} AdamW8bitStep;

typedef struct {
    float *weights;
    const float *gradients;
    int16_t *codes;
    int64_t count;
    const float *coefficients;
    const AdamW8bitStep *step;
} AdamW8bitCall;

typedef union {
    float value;
    int32_t bits;
} FloatBits;

INLINE float decode_log(LogScale scale, int32_t code) { return (FloatBits){.bits = scale.offset_bits + code * scale.stride}.value; }

INLINE int32_t encode_log(LogScale scale, float with_offset, float dither) {
    int32_t code = (float)((FloatBits){.value = with_offset}.bits - scale.offset_bits) * (1.0f / scale.stride) + dither;
    return MIN(code, scale.max_code);
}

// The compiler vectorizes this loop.
static void adamw8bit_span(float *restrict weights, const float *restrict gradients, int16_t *restrict codes, int64_t count,
                           const float *coefficients, AdamW8bitStep step) {
    float first_share = coefficients[0], second_share = coefficients[1];
    float ratio_dither = coefficients[2], root_dither = coefficients[3];
    for (int64_t i = 0; i < count; i++) {
        int32_t ratio_code = codes[i] >> ROOT_BITS;
        float denominator = decode_log(step.root, codes[i] & ((1 << ROOT_BITS) - 1));
        float magnitude = decode_log(step.ratio, abs(ratio_code)) - step.ratio.offset;
        float first = copysignf(magnitude, ratio_code) * denominator;
        float root = denominator - step.root.offset;
        float gradient = gradients[i] * step.gradient_scale;

        first = (1 - first_share) * first + first_share * gradient;
        float second = (1 - second_share) * (root * root) + second_share * (gradient * gradient);
        denominator = sqrtf(second) + step.root.offset;
        float ratio = first / denominator;
        weights[i] -= step.lr * ratio;

        int32_t magnitude_code = encode_log(step.ratio, fabsf(ratio) + step.ratio.offset, ratio_dither);
        ratio_code = (FloatBits){.value = ratio}.bits < 0 ? -magnitude_code : magnitude_code;
        codes[i] = ratio_code * (1 << ROOT_BITS) + encode_log(step.root, denominator, root_dither);
    }
}

static void adamw8bit_part(Thread me, const void *given) {
    const AdamW8bitCall c = *(const AdamW8bitCall *)given;
    int64_t num_shares = parts(c.count, ADAMW_SHARE_VALUES);
    int64_t first = FIRST_OF(me, num_shares) * ADAMW_SHARE_VALUES;
    int64_t end = MIN(END_OF(me, num_shares) * ADAMW_SHARE_VALUES, c.count);
    if (first < end) adamw8bit_span(c.weights + first, c.gradients + first, c.codes + first, end - first, c.coefficients, *c.step);
}

int adamw8bit(float *weights, const float *gradients, int16_t *codes, int64_t count, const float *coefficients,
              const AdamW8bitStep *step, int64_t threads) {
    run_team(count > ADAMW_SHARE_VALUES ? threads : 1, adamw8bit_part, &(AdamW8bitCall){weights, gradients, codes, count, coefficients, step});
    return 1;
}
