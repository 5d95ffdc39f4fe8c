/* Jacobi's method on a square grid, each worker with a band of rows:  jacobi [SIZE [STEPS]]
 *
 * The grid starts as a sine wave, which each step only scales. So every cell's right value is known. */
#include <math.h>

#include "workers.h"

static void relax(long size, double *restrict to, const double *restrict from) {
    for (long column = 1; column < size - 1; column++) {
        to[column] = (from[column - size] + from[column + size] + from[column - 1] + from[column + 1]) / 4;
    }
}

static void work(int me, int workers, char **arguments) {
    long size = arguments[0] ? atol(arguments[0]) : 500, steps = arguments[0] && arguments[1] ? atol(arguments[1]) : 50;
    require(size > 2 && size < 1 << 20 && steps > 0, "the size is from 3 to a million, and there are steps");
    long first = size * me / workers, end = size * (me + 1) / workers;
    double *old = allocate(size * size * sizeof *old), *new = allocate(size * size * sizeof *new);
    double angle = 7 * M_PI / (size - 1), *wave = malloc(size * sizeof *wave);
    require(wave != NULL, "there is memory");
    for (long index = 0; index < size; index++) wave[index] = sin(angle * index);
    for (long cell = first * size; cell < end * size; cell++) old[cell] = new[cell] = wave[cell / size] * wave[cell % size];
    barrier();

    double start = seconds();
    for (long step = 0; step < steps; step++) {
        for (long row = first ? first : 1; row < end && row < size - 1; row++) relax(size, new + row * size, old + row * size);
        barrier();
        double *spare = old;
        old = new, new = spare;
    }
    double time = seconds() - start, scale = pow(cos(angle), steps);

    for (long cell = first * size; cell < end * size; cell++) {
        require(fabs(old[cell] - scale * wave[cell / size] * wave[cell % size]) < 1e-12, "each cell has its value");
    }
    barrier();
    if (me == 0) printf("ok on %d workers, with %.3f ms a step\n", workers, time * 1e3 / steps);
    free(wave);
}
