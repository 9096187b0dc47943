// What all kernels share: vectors, one matrix product, and torch's threads.
//
// The library is built once for each dtype. A `value` is a number as tensors store it. A `word`
// is 32 bits of them: one fp32 value, or two bf16 neighbours. Sums are always fp32.

#pragma once
#include <float.h>
#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define VECTOR(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(2), may_alias))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// A product's innermost loop holds ROWS x TILE sums in registers.
#ifdef __AVX512F__
enum { LANES = 16, ROWS = 8 };
#else
enum { LANES = 8, ROWS = 4 };
#endif
enum { TILE = 2 * LANES };

typedef uint32_t __attribute__((may_alias)) word;
typedef VECTOR(float) floats;
typedef VECTOR(int32_t) ints;
typedef VECTOR(uint32_t) words;

INLINE floats all(float number) { return number - (floats){0}; }

INLINE floats where(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats larger(floats a, floats b) { return where(a > b, a, b); }

INLINE ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

INLINE float sum_of(floats numbers) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += numbers[lane];
    return sum;
}

// For x up to 88, within 3e-7 relative. It is exactly 0 below -87, and NaN for NaN.
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    floats shifted = x * 1.44269504f + rounder, twos = shifted - rounder;
    floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    floats series = rest * (1.f / 720) + 1.f / 120;
    series = ((((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest + 1) * rest + 1;
    return where(x < -87, all(0), series * (floats)(((words)shifted + 127) << 23));
}

#ifdef BFLOAT16
enum { PER_WORD = 2 };
typedef uint16_t value;
typedef VECTOR(uint16_t) values;

#ifdef __AVX512F__  // left to itself, gcc converts in halves
INLINE words bits_of(values some) { return (words)_mm512_cvtepu16_epi32((__m256i)some); }
#else
INLINE words bits_of(values some) { return (words)_mm256_cvtepu16_epi32((__m128i)some); }
#endif

INLINE floats widened(values some) { return (floats)(bits_of(some) << 16); }

#ifdef __AVX512BF16__
INLINE values rounded(floats some) { return (values)_mm512_cvtneps_pbh((__m512)some); }

INLINE floats add_product(floats sum, word left, words right) {
    return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)_mm512_set1_epi32(left),
                                    (__m512bh)right);
}
#else
INLINE values rounded(floats some) {
    words bits = (words)where(some == some, some, all(NAN));
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, values);
}

INLINE floats add_product(floats sum, word left, words right) {
    words both = left + (words){0};
    sum += (floats)(both << 16) * (floats)(right << 16);
    return sum + (floats)(both & 0xffff0000) * (floats)(right & 0xffff0000);
}
#endif

// A word for each lane, from PER_WORD vectors.
INLINE words joined(const values *parts) { return bits_of(parts[0]) | bits_of(parts[1]) << 16; }
#else
enum { PER_WORD = 1 };
typedef float value;
typedef floats values;

INLINE floats widened(values some) { return some; }
INLINE values rounded(floats some) { return some; }
INLINE words joined(const values *parts) { return (words)parts[0]; }

INLINE floats add_product(floats sum, word left, words right) {
    return sum + (floats)(left + (words){0}) * (floats)right;
}
#endif

// These two touch no more than `count` values. Lanes beyond them are read as zeros.
INLINE values read_values(const value *at, long count) {
    if (count >= LANES) return *(const values *)at;
    values some = {0};
    memcpy(&some, at, count * sizeof(value));
    return some;
}

INLINE void store(value *at, long count, floats numbers) {
    values some = rounded(numbers);
    if (count >= LANES) *(values *)at = some;
    else memcpy(at, &some, count * sizeof(value));
}

INLINE floats load(const value *at, long count) { return widened(read_values(at, count)); }

// out[row][lane] is, or grows by, the sum over steps of left[row][step] * right[step][lane].
typedef struct {
    float *out;
    long out_row;  // this and the other distances count floats or words
    bool adds;
    const word *left;
    long left_row, left_step;
    const word *right;
    long right_step, rows, steps;
    const char *ahead;  // memory to fetch meanwhile, if any
    long ahead_step;
} Product;

// `vectors` is 1 or 2, and must be a constant.
INLINE void multiply(Product p, int vectors) {
    for (long first = 0; first < p.rows; first += ROWS) {
        floats sums[ROWS][2] = {0};
        const word *lefts[ROWS];
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++) {
            long row = MIN(first + r, p.rows - 1);  // spare registers repeat the last row
            lefts[r] = p.left + row * p.left_row;
            for (int v = 0; v < vectors && p.adds; v++)
                sums[r][v] = ((floats *)(p.out + row * p.out_row))[v];
        }
        for (long step = 0; step < p.steps; step++) {
            const words *right = (const words *)(p.right + step * p.right_step);
            if (p.ahead_step) {
                __builtin_prefetch(p.ahead, 0, 2);
                __builtin_prefetch(p.ahead + p.ahead_step / 2, 0, 2);
                p.ahead += p.ahead_step;
            }
#pragma GCC unroll 8
            for (int r = 0; r < ROWS; r++)
                for (int v = 0; v < vectors; v++)
                    sums[r][v] = add_product(sums[r][v], lefts[r][step * p.left_step], right[v]);
        }
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < vectors; v++)
                ((floats *)(p.out + MIN(first + r, p.rows - 1) * p.out_row))[v] = sums[r][v];
    }
}

// Every kernel's argument starts with this. All its fields take 8 bytes, as library.py packs them.
typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);  // torch's GOMP_parallel
    long threads;
    double number;  // whichever fraction the kernel needs
} Call;

typedef void Task(const void *job, long number);

typedef struct {
    Task *task;
    const void *job;
    long count, next;
} Queue;

static void take_tasks(void *shared) {
    Queue *queue = shared;
    for (long n; (n = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->count;)
        queue->task(queue->job, n);
}

// No two tasks write to one place, so the result does not depend on which thread takes which.
static void run_tasks(const Call *job, Task *task, long count) {
    Queue queue = {task, job, count, 0};
    if (count > 1 && job->threads > 1) job->parallel(take_tasks, &queue, job->threads, 0);
    else take_tasks(&queue);
}

INLINE long pieces(long total, long size) { return (total + size - 1) / size; }
