/* The last PE ends the job in the way that the argument names, while the others compute or wait. */
#include <stdbool.h>
#include <unistd.h>

#include "check.h"

static void *block;
static const void *const constant = &block;

static void clean_up(void) {
    shmem_free(block);
    shmem_finalize();
}

int main(int argc, char **argv) {
    static long word, sum;
    long local = 0;
    const char *how = argv[argc - 1];
    if (!strcmp(how, "early")) shmem_barrier_all();
    if (strcmp(how, "return")) atexit(clean_up);
    start();
    block = shmem_malloc(1);
    fprintf(fdopen(dup(1), "w"), "PE %d was here\n", me);
    if (!strcmp(how, "together")) return 0;
    shmem_barrier_all();
    const bool is_last = me == pes - 1;
    static double real;
    if (!strcmp(how, "type")) is_last ? shmem_double_sum_reduce(SHMEM_TEAM_WORLD, &real, &real, 1) : shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &sum, &word, 1);
    if (!strcmp(how, "operation")) (is_last ? shmem_long_max_reduce : shmem_long_sum_reduce)(SHMEM_TEAM_WORLD, &sum, &word, 1);
    if (!strcmp(how, "root")) shmem_long_broadcast(SHMEM_TEAM_WORLD, &sum, &word, 1, is_last ? me : 0);
    if (!strcmp(how, "skip")) is_last ? shmem_barrier_all() : (void)shmem_long_broadcast(SHMEM_TEAM_WORLD, &sum, &word, 1, 0);
    if (!strcmp(how, "deadlock")) shmem_set_lock(&word), shmem_barrier_all();
    if (!strcmp(how, "hang")) is_last ? shmem_long_wait_until(&word, SHMEM_CMP_EQ, 1) : shmem_barrier_all();
    if (is_last) {
        if (!strcmp(how, "stack")) shmem_long_p(&local, 1, 0);
        if (!strcmp(how, "constant")) shmem_putmem((void *)&constant, &local, sizeof local, 0);
        if (!strcmp(how, "overrun")) shmem_long_get(&local, &word, 1L << 40, 0);
        if (!strcmp(how, "rank")) shmem_long_atomic_inc(&word, pes);
        if (!strcmp(how, "free")) shmem_free(&word);
        if (!strcmp(how, "unlock")) shmem_clear_lock(&word);
        if (!strcmp(how, "garbage")) word = 1L << 40, shmem_set_lock(&word);
        if (!strcmp(how, "mismatch")) shmem_long_broadcast(SHMEM_TEAM_WORLD, &sum, &word, 1, 0);
        if (!strcmp(how, "return")) return 3;
        shmem_global_exit(atoi(how));
    }
    if (me == 0) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &sum, &word, 1);
    sleep(100);
    return 99;
}
