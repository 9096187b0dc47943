// What sampling and the head compute from logits: [tokens, width], dense.

#include "vectors.h"

enum { BLOCKS = 256 };  // a draw first finds one of these many parts of the vocabulary

typedef struct {
    Call call;                     // its number is the temperature
    long tokens, width, together;  // the last is a task's tokens
    const value *logits;
} Logits;

#define EACH_TOKEN(token, job, number)                                                             \
    for (long token = number * (job)->together, end = MIN((job)->tokens, token + (job)->together); \
         token < end; token++)

INLINE void run_on_tokens(const Logits *job, Task *task) {
    run_tasks(&job->call, task, pieces(job->tokens, job->together));
}

// Past the row's end they are minus infinity.
INLINE floats logits_at(const Logits *job, long token, long n) {
    long left = job->width - n;
    floats some = load(job->logits + token * job->width + n, left);
    return left >= LANES ? some : where(lane_numbers() < (int)left, some, all(-INFINITY));
}

// Finite even if none of them is.
INLINE float largest_of(const Logits *job, long token) {
    floats top = all(-FLT_MAX);
    for (long n = 0; n < job->width; n += LANES) top = larger(logits_at(job, token, n), top);
    float largest = top[0];
    for (int lane = 1; lane < LANES; lane++) largest = MAX(largest, top[lane]);
    return largest;
}

INLINE floats tempered(const Logits *job, long token, long n, float largest) {
    return (logits_at(job, token, n) - largest) * (1 / (float)job->call.number);
}

typedef struct {
    Logits logits;
    float *result;
} LogSumExp;

static void sum_tokens(const void *untyped, long number) {
    const LogSumExp *job = untyped;
    const Logits logits = job->logits;
    EACH_TOKEN (token, &logits, number) {
        float largest = largest_of(&logits, token);
        floats total = {0};
        for (long n = 0; n < logits.width; n += LANES)
            total += exponential(tempered(&logits, token, n, largest));
        job->result[token] = largest / logits.call.number + logf(sum_of(total));
    }
}

void logsumexp(const LogSumExp *job) { run_on_tokens(&job->logits, sum_tokens); }

typedef struct {
    Logits logits;
    const float *logsumexp, *factor;
    const long *columns;
    value *result;
} Gradient;

static void differentiate_tokens(const void *untyped, long number) {
    const Gradient *job = untyped;
    const Logits logits = job->logits;
    EACH_TOKEN (token, &logits, number) {
        float logsumexp = job->logsumexp[token], factor = job->factor[token];
        int column = job->columns[token];
        value *result = job->result + token * logits.width;
        for (long n = 0; n < logits.width; n += LANES) {
            floats hot = where(lane_numbers() + (int)n == column, all(1), all(0));
            floats share = exponential(tempered(&logits, token, n, 0) - logsumexp);
            store(result + n, logits.width - n, (hot - share) * factor);
        }
    }
}

void logits_gradient(const Gradient *job) { run_on_tokens(&job->logits, differentiate_tokens); }

typedef struct {
    Logits logits;
    const float *uniforms;
    long *token_ids;
    float *logprobs, *entropies;
} Draw;

// From `start` to before `end`, the token at which the weights add up to more than `point`. If
// rounding leaves them short, the last one that has any weight.
static long token_at(const Logits *logits, long token, float largest, long start, long end,
                     double point) {
    long found = start;
    for (long n = start; n < end; n += LANES) {
        floats weights = exponential(tempered(logits, token, n, largest));
        for (int lane = 0; lane < LANES; lane++) {
            if (weights[lane] > 0) found = n + lane;
            if ((point -= weights[lane]) < 0) return found;
        }
    }
    return found;
}

static long likeliest(const Logits *logits, long token, float largest) {
    for (long n = 0; n < logits->width; n += LANES) {
        floats some = logits_at(logits, token, n);
        for (int lane = 0; lane < LANES; lane++)
            if (some[lane] == largest) return n + lane;
    }
    return 0;
}

static void draw_tokens(const void *untyped, long number) {
    const Draw *job = untyped;
    const Logits logits = job->logits;
    long size = pieces(logits.width, BLOCKS * LANES) * LANES, blocks = pieces(logits.width, size);
    EACH_TOKEN (token, &logits, number) {
        float largest = largest_of(&logits, token);
        double before[BLOCKS + 1] = {0}, moment = 0;  // the weight before each block
        for (long block = 0; block < blocks; block++) {
            floats mass = {0}, weighted = {0};
            for (long n = block * size; n < MIN(logits.width, (block + 1) * size); n += LANES) {
                floats some = tempered(&logits, token, n, largest), weights = exponential(some);
                mass += weights;
                weighted += weights * larger(some, all(-100));  // or 0 * -inf
            }
            before[block + 1] = before[block] + sum_of(mass);
            moment += sum_of(weighted);
        }
        double total = before[blocks], point = MIN(job->uniforms[token], 1 - 0x1p-24) * total;
        long block = 0;
        while (block < blocks - 1 && before[block + 1] <= point) block++;
        long id = point < 0
                      ? likeliest(&logits, token, largest)
                      : token_at(&logits, token, largest, block * size,
                                 MIN(logits.width, (block + 1) * size), point - before[block]);
        job->token_ids[token] = id;
        job->logprobs[token] = tempered(&logits, token, id, largest)[0] - log(total);
        job->entropies[token] = log(total) - moment / total;
    }
}

void draw(const Draw *job) { run_on_tokens(&job->logits, draw_tokens); }
