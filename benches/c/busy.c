/* Mean times of OpenSHMEM's waits, for a host that has more to run than cores. The argument names the work. */
#include <shmem.h>
#include <stdio.h>
#include <string.h>

#include "timing.h"

/* An atomic on a static variable goes by message, and one on the heap does not. */
static long counter, *token;

static void step(const char *work, long number) {
    const int me = shmem_my_pe(), next = (me + 1) % shmem_n_pes();
    if (strcmp(work, "barrier") == 0) {
        shmem_long_atomic_fetch_add(&counter, 1, next);
        shmem_barrier_all();
        return;
    }
    /* A token goes round all PEs. */
    if (me == 0) shmem_long_atomic_set(token, number, next);
    if (strcmp(work, "wait") == 0) shmem_long_wait_until(token, SHMEM_CMP_EQ, number);
    else while (shmem_long_atomic_fetch(token, me) != number) {}
    if (me != 0) shmem_long_atomic_set(token, number, next);
}

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: busy barrier|wait|fetch\n", stderr), 2;
    shmem_init();
    token = shmem_calloc(1, sizeof *token);
    static double time;
    const double start = now();
    long steps = 0;
    while (time < 1) {
        for (long end = steps + 1 + steps / 4; steps < end;) step(argv[1], ++steps);
        time = now() - start;
        shmem_double_max_reduce(SHMEM_TEAM_WORLD, &time, &time, 1);
    }
    if (shmem_my_pe() == 0) printf("%.2f\n", time * 1e6 / steps);
    shmem_finalize();
}
