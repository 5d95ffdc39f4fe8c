/* What the tests of OpenSHMEM share. Each is a program that exits with 0, on any number of PEs. */
#include <shmem.h>

#include "assertion.h"

static int me, pes, next, previous;

static inline void start(void) {
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes();
    next = (me + 1) % pes, previous = (me + pes - 1) % pes;
}

/* Runs `test` on zeroed memory in the heap, and then in a variable. */
static inline void in_both_segments(void (*test)(void *)) {
    static long double variable[4096];
    void *heap = shmem_calloc(1, sizeof variable);
    test(heap);
    shmem_free(heap);
    memset(variable, 0, sizeof variable);
    shmem_barrier_all();
    test(variable);
    shmem_barrier_all();
}
