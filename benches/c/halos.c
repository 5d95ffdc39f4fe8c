/* The solver of am-c/examples/jacobi.c, with puts of the rows at each band's edges in place of shared pages. */
#include <math.h>

#include "../../am-c/examples/workers.h"

static void relax(long size, double *restrict to, const double *restrict from) {
    for (long column = 1; column < size - 1; column++) {
        to[column] = (from[column - size] + from[column + size] + from[column - 1] + from[column + 1]) / 4;
    }
}

static void work(int me, int workers, char **arguments) {
    long size = atol(arguments[0]), steps = atol(arguments[1]), rows = size / workers, first = me * rows;
    require(rows * workers == size, "the bands are equal");
    /* Row 0 and the one after the band are the neighbours'. */
    double *old = shmem_malloc((rows + 2) * size * sizeof *old), *new = shmem_malloc((rows + 2) * size * sizeof *new);
    double angle = 7 * M_PI / (size - 1);
    for (long cell = 0; cell < (rows + 2) * size; cell++) {
        old[cell] = new[cell] = sin(angle * (first + cell / size - 1)) * sin(angle * (cell % size));
    }
    barrier();

    double start = seconds();
    for (long step = 0; step < steps; step++) {
        for (long row = me ? 1 : 2; row <= rows - (me == workers - 1); row++) relax(size, new + row * size, old + row * size);
        if (me > 0) shmem_double_put(new + (rows + 1) * size, new + size, size, me - 1);
        if (me < workers - 1) shmem_double_put(new, new + rows * size, size, me + 1);
        barrier();
        double *spare = old;
        old = new, new = spare;
    }
    double time = seconds() - start, scale = pow(cos(angle), steps);

    for (long cell = size; cell < (rows + 1) * size; cell++) {
        double right = scale * sin(angle * (first + cell / size - 1)) * sin(angle * (cell % size));
        require(fabs(old[cell] - right) < 1e-12, "each cell has its value");
    }
    barrier();
    if (me == 0) printf("ok on %d workers, with %.3f ms a step\n", workers, time * 1e3 / steps);
}
