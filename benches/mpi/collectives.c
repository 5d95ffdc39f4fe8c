/* Times in MPI what `amcell bench collectives --size 8,1M` does, in the same way, for two ranks.
 * It prints a JSON object for each row. Given a number, it only prints the mean microseconds of so many
 * short all-reduces, as a median would hide the losses. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "../c/timing.h"

enum { ROUNDS = 11, LONG_COUNT = 1 << 17 };
enum work { BARRIER, ALL_REDUCE, ALL_TO_ALL, SEND, PUT, GET, FETCH_ADD };
static const char *const NAMES[] = {"barrier",      "all-reduce",  "all-to-all",      "send",
                                    "mapped-write", "mapped-read", "mapped-fetch-add"};

static int rank;
static double from[2 * LONG_COUNT], into[2 * LONG_COUNT];
static MPI_Win window;

static void call(enum work work, int count) {
    uint64_t one = 1, old;
    switch (work) {
    case BARRIER:
        MPI_Barrier(MPI_COMM_WORLD);
        return;
    case ALL_REDUCE:
        MPI_Allreduce(MPI_IN_PLACE, into, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        return;
    case ALL_TO_ALL:
        MPI_Alltoall(from, count, MPI_DOUBLE, into, count, MPI_DOUBLE, MPI_COMM_WORLD);
        return;
    case SEND:
        for (int sender = 0; sender < 2; sender++) {
            if (rank == sender) MPI_Send(from, count, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD);
            else MPI_Recv(into, count, MPI_DOUBLE, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        return;
    default:
        if (rank > 0) return;
        if (work == PUT) MPI_Put(&one, 1, MPI_UINT64_T, 1, 0, 1, MPI_UINT64_T, window);
        else if (work == GET) MPI_Get(&old, 1, MPI_UINT64_T, 1, 0, 1, MPI_UINT64_T, window);
        else MPI_Fetch_and_op(&one, &old, MPI_UINT64_T, 1, 1, MPI_SUM, window);
        MPI_Win_flush(1, window);
    }
}

static double round_of(enum work work, int count, long calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double time = MPI_Wtime();
    for (long done = 0; done < calls; done++) call(work, count);
    time = MPI_Wtime() - time;
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return time;
}

static void row(enum work work, int count) {
    long calls = 2;
    while (round_of(work, count, calls) < 0.01 || round_of(work, count, calls) < 0.01) calls *= 2;
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) times[round] = round_of(work, count, calls);
    qsort(times, ROUNDS, sizeof *times, by_value);
    double nanos = times[ROUNDS / 2] * 1e9 / calls / (work == SEND ? 2 : 1);
    if (rank == 0) printf("{\"name\": \"%s\", \"size\": %d, \"p50_ns\": %.1f}\n", NAMES[work], 8 * count, nanos);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int index = 0; index < 2 * LONG_COUNT; index++) from[index] = rank;
    if (argc > 1) {
        long calls = atol(argv[1]);
        double time = round_of(ALL_REDUCE, 1, calls);
        if (rank == 0) printf("%.2f\n", time * 1e6 / calls);
        return MPI_Finalize();
    }
    row(BARRIER, 0);
    row(ALL_REDUCE, 1);
    row(ALL_REDUCE, LONG_COUNT);
    row(ALL_TO_ALL, LONG_COUNT);
    row(SEND, 1);
    row(SEND, LONG_COUNT);
    uint64_t *words;
    MPI_Win_allocate(16, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &words, &window);
    MPI_Win_lock_all(0, window);
    for (enum work work = PUT; work <= FETCH_ADD; work++) row(work, 1);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
