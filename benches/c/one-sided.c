/* Times in OpenSHMEM the one-sided rows of benches/mpi/collectives.c, in the same way, for two PEs. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 11 };
enum work { PUT, GET, FETCH_ADD };
static const char *const NAMES[] = {"mapped-write", "mapped-read", "mapped-fetch-add"};
static uint64_t *words;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double round_of(enum work work, long calls) {
    static double time;
    shmem_barrier_all();
    time = now();
    for (long done = shmem_my_pe() ? calls : 0; done < calls; done++) {
        if (work == PUT) shmem_uint64_p(words, 1, 1), shmem_quiet();
        else if (work == GET) shmem_uint64_g(words, 1);
        else shmem_uint64_atomic_fetch_add(words + 1, 1, 1);
    }
    time = now() - time;
    shmem_double_max_reduce(SHMEM_TEAM_WORLD, &time, &time, 1);
    return time;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(void) {
    shmem_init();
    words = shmem_calloc(2, sizeof *words);
    for (enum work work = PUT; work <= FETCH_ADD; work++) {
        long calls = 2;
        while (round_of(work, calls) < 0.01 || round_of(work, calls) < 0.01) calls *= 2;
        double times[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) times[round] = round_of(work, calls);
        qsort(times, ROUNDS, sizeof *times, by_value);
        double nanos = times[ROUNDS / 2] * 1e9 / calls;
        if (shmem_my_pe() == 0) printf("{\"name\": \"%s\", \"size\": 8, \"p50_ns\": %.1f}\n", NAMES[work], nanos);
    }
    shmem_finalize();
}
