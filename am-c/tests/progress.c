/* Accesses complete whatever the target does, and threads do not hold each other up. */
#include <pthread.h>

#include "check.h"

enum { THREADS = 3, ROUNDS = 100 };
static long counts[THREADS], total, lock, guarded;
static shmem_team_t teams[THREADS];

/* A token goes round, and nobody calls the library while waiting for it. */
static void spin(void *memory) {
    volatile long *token = memory;
    for (long round = 1; round <= 10; round++) {
        if (me > 0) while (*token < round) {}
        shmem_long_p(memory, round, next);
        if (me == 0) while (*token < round) {}
    }
    /* The last of a stream of puts must leave too. */
    for (long step = 1; step <= 1000; step++) shmem_long_p((long *)memory + 1, step, next);
    while (token[1] < 1000) {}
}

static void *work(void *argument) {
    long thread = (long)argument;
    static long sums[THREADS];
    for (long round = 1; round <= ROUNDS; round++) {
        shmem_long_atomic_fetch_inc(&total, 0);
        shmem_set_lock(&lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_clear_lock(&lock);
        shmem_long_atomic_set(&counts[thread], round, next);
        /* Each waits for what another thread of the previous PE sends. */
        shmem_long_wait_until(&counts[(thread + 1) % THREADS], SHMEM_CMP_GE, round);
        sums[thread] = thread;
        CHECK(!shmem_long_sum_reduce(teams[thread], sums + thread, sums + thread, 1) && sums[thread] == thread * pes);
    }
    return NULL;
}

int main(void) {
    int provided;
    pthread_t threads[THREADS];
    CHECK(!shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided) && provided == SHMEM_THREAD_MULTIPLE);
    start();
    in_both_segments(spin);
    for (long thread = 0; thread < THREADS; thread++) {
        shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, teams + thread);
    }
    for (long thread = 0; thread < THREADS; thread++) pthread_create(threads + thread, NULL, work, (void *)thread);
    for (int thread = 0; thread < THREADS; thread++) pthread_join(threads[thread], NULL);
    shmem_barrier_all();
    CHECK(shmem_long_g(&total, 0) == THREADS * ROUNDS * pes);
    CHECK(shmem_long_g(&guarded, 0) == THREADS * ROUNDS * pes && lock == 0);
    shmem_finalize();
}
