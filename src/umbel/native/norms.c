// Root-mean-square norms. Tensors are [tokens, width], and dense.

#include "vectors.h"

typedef struct {
    Call call;                     // its number is epsilon
    long tokens, width, together;  // the last is a task's tokens
    const value *inputs, *weight;
    value *result;       // the output, or the inputs' gradient
    const value *grad;   // going backward
    float *grad_weight;  // [tasks, width rounded up to TILE], zeros at first; or none
} Norm;

INLINE float factor_of(const Norm *job, const value *inputs) {
    floats squares = {0};
    for (long n = 0; n < job->width; n += LANES) {
        floats some = load(inputs + n, job->width - n);
        squares += some * some;
    }
    return 1 / sqrtf(sum_of(squares) / job->width + (float)job->call.number);
}

static void forward_tokens(const void *untyped, long number) {
    const Norm *job = untyped;
    long width = job->width, end = MIN(job->tokens, (number + 1) * job->together);
    for (long token = number * job->together; token < end; token++) {
        const value *inputs = job->inputs + token * width;
        float factor = factor_of(job, inputs);
        for (long n = 0; n < width; n += LANES) {
            floats normal = widened(rounded(load(inputs + n, width - n) * factor));
            store(job->result + token * width + n, width - n,
                  normal * load(job->weight + n, width - n));
        }
    }
}

static void backward_tokens(const void *untyped, long number) {
    const Norm *job = untyped;
    long width = job->width, end = MIN(job->tokens, (number + 1) * job->together);
    long sums = number * pieces(width, TILE) * TILE;
    for (long token = number * job->together; token < end; token++) {
        const value *inputs = job->inputs + token * width, *grad = job->grad + token * width;
        float factor = factor_of(job, inputs);
        floats along = {0};
        for (long n = 0; n < width; n += LANES) {
            floats both = load(grad + n, width - n) * load(inputs + n, width - n) * factor;
            along += both * load(job->weight + n, width - n);
            if (job->grad_weight) *(floats *)(job->grad_weight + sums + n) += both;
        }
        float share = sum_of(along) / width * factor;
        for (long n = 0; n < width; n += LANES) {
            floats direct = load(grad + n, width - n) * load(job->weight + n, width - n);
            floats through_factor = load(inputs + n, width - n) * share;
            store(job->result + token * width + n, width - n, (direct - through_factor) * factor);
        }
    }
}

void normalize(const Norm *job) {
    Task *task = job->grad ? backward_tokens : forward_tokens;
    run_tasks(&job->call, task, pieces(job->tokens, job->together));
}
