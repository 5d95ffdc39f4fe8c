/* Times in OpenSHMEM some rows of benches/mpi/collectives.c, in the same way, for two PEs. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

#include "timing.h"

enum { ROUNDS = 11 };
enum work { PUT, GET, FETCH_ADD, BARRIER, BROADCAST, ALL_REDUCE };
static const char *const NAMES[] = {"mapped-write", "mapped-read", "mapped-fetch-add", "barrier", "broadcast", "all-reduce"};
static uint64_t *words;
static double *values;

static double round_of(enum work work, size_t bytes, long calls) {
    static double time;
    shmem_barrier_all();
    time = now();
    const size_t count = bytes / sizeof *values;
    for (long done = shmem_my_pe() && work < BARRIER ? calls : 0; done < calls; done++) {
        if (work == PUT) shmem_uint64_p(words, 1, 1), shmem_quiet();
        else if (work == GET) shmem_uint64_g(words, 1);
        else if (work == FETCH_ADD) shmem_uint64_atomic_fetch_add(words + 1, 1, 1);
        else if (work == BARRIER) shmem_barrier_all();
        else if (work == BROADCAST) shmem_double_broadcast(SHMEM_TEAM_WORLD, values, values, count, 0);
        else shmem_double_sum_reduce(SHMEM_TEAM_WORLD, values, values, count);
    }
    time = now() - time;
    shmem_double_max_reduce(SHMEM_TEAM_WORLD, &time, &time, 1);
    return time;
}

static void measure(enum work work, size_t bytes) {
    long calls = 2;
    while (round_of(work, bytes, calls) < 0.01 || round_of(work, bytes, calls) < 0.01) calls *= 2;
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) times[round] = round_of(work, bytes, calls);
    qsort(times, ROUNDS, sizeof *times, by_value);
    double nanos = times[ROUNDS / 2] * 1e9 / calls;
    if (shmem_my_pe() == 0) printf("{\"name\": \"%s\", \"size\": %zu, \"p50_ns\": %.1f}\n", NAMES[work], bytes, nanos);
}

int main(void) {
    shmem_init();
    words = shmem_calloc(2, sizeof *words);
    values = shmem_calloc(1 << 20, 1);
    for (enum work work = PUT; work <= FETCH_ADD; work++) measure(work, 8);
    measure(BARRIER, 0);
    for (enum work work = BROADCAST; work <= ALL_REDUCE; work++) measure(work, 8), measure(work, 1 << 20);
    shmem_finalize();
}
