// A few rows times a large weight, which is read from memory once while the arithmetic goes on.

#include "vectors.h"

enum { MOST_ROWS = 128 };

const long tile_width = TILE;

typedef struct {
    Call call;
    long rows, inputs, outputs;
    const value *given;  // [rows, inputs]
    const word *panels;  // [outputs / TILE, inputs / PER_WORD, TILE]
    const value *bias;   // or none
    value *result;       // [rows, outputs]
} Linear;

// A thread's panels are neighbours, so that it can fetch the next while it multiplies by one.
static void multiply_panels(const void *untyped, long number) {
    const Linear *job = untyped;
    long count = pieces(job->outputs, TILE), steps = job->inputs / PER_WORD;
    long first = count * number / job->call.threads, end = count * (number + 1) / job->call.threads;
    _Alignas(64) floats sums[MOST_ROWS][2];
    for (long panel = first; panel < end; panel++)
        for (long start = 0; start < job->rows; start += MOST_ROWS) {
            const word *weights = job->panels + panel * steps * TILE;
            long rows = MIN(MOST_ROWS, job->rows - start);
            long ahead_step = pieces(TILE * sizeof(word), pieces(rows, ROWS));
            if (ahead_step <= 0) __builtin_unreachable();
            multiply((Product){(float *)sums, TILE, false, (const word *)job->given + start * steps,
                               steps, 1, weights, TILE, rows, steps,
                               (const char *)(weights + steps * TILE), ahead_step},
                     2);
            for (long v = 0, column = panel * TILE; v < 2 && column < job->outputs;
                 v++, column += LANES) {
                long left = job->outputs - column;
                floats bias = job->bias ? load(job->bias + column, left) : all(0);
                for (long row = 0; row < rows; row++)
                    store(job->result + (start + row) * job->outputs + column, left,
                          sums[row][v] + bias);
            }
        }
}

void linear(const Linear *job) { run_tasks(&job->call, multiply_panels, job->call.threads); }
