/* Collectives and reductions, on teams whose order is not the job's. */
#include <complex.h>
#include <math.h>

#include "check.h"

#define REDUCTIONS(N, T) \
    static void reduce##N(shmem_team_t team, int own, int size) { \
        static T values[2], result[2]; \
        T product = 1; \
        values[0] = own + 1, values[1] = own < 2 ? 3 : 1; \
        for (int other = 0; other < size && other < 2; other++) product *= 3; \
        CHECK(!shmem_sum_reduce(team, result, values, 1) && result[0] == (T)(size * (size + 1) / 2)); \
        CHECK(!shmem##N##_prod_reduce(team, result, values + 1, 1) && result[0] == product); \
        CHECK(!shmem_max_reduce(team, result, values, 2) && result[0] == (T)size && result[1] == 3); \
        CHECK(!shmem_min_reduce(team, values, values, 1) && values[0] == 1); \
    }
#define TYPES(X) AMCELL_INTEGER_TYPES(X) AMCELL_REAL_TYPES(X) AMCELL_INTEGER_ALIASES(X)
TYPES(REDUCTIONS)
#define RUN(N, T) reduce##N(team, own, size);

enum { LONG = 70001 };
static int *source, *dest;

static void on(shmem_team_t team) {
    int own = shmem_team_my_pe(team), size = shmem_team_n_pes(team);
    TYPES(RUN)
    static unsigned bits[3];
    static double complex number;
    static double maybe;
    bits[0] = bits[1] = bits[2] = 1u << own | 256, number = own * I + 1, maybe = own == size / 2 ? (double)NAN : own;
    shmem_and_reduce(team, bits, bits, 1), shmem_or_reduce(team, bits + 1, bits + 1, 1), shmem_xor_reduce(team, bits + 2, bits + 2, 1);
    CHECK(bits[0] == (size > 1 ? 256 : 257) && bits[1] == (1u << size) + 255 && bits[2] == (1u << size) - 1 + size % 2 * 256);
    CHECK(!shmem_sum_reduce(team, &number, &number, 1) && number == size + size * (size - 1) / 2 * I);
    CHECK(!shmem_min_reduce(team, &maybe, &maybe, 1) && isnan(maybe));

    for (int index = 0; index < LONG; index++) source[index] = 100 * index + own;
    shmem_sum_reduce(team, dest, source, LONG);
    for (int index = 0; index < LONG; index++) CHECK(dest[index] == 100 * index * size + size * (size - 1) / 2);
    for (int root = 0; root < size; root++) {
        CHECK(!shmem_broadcast(team, dest, source, LONG, root) && dest[0] == root && dest[LONG - 1] == 7000000 + root);
    }
    shmem_fcollect(team, dest, source, 2);
    for (int other = 0; other < size; other++) CHECK(dest[2 * other + 1] == 100 + other);
    shmem_collectmem(team, dest, source, own * sizeof(int));
    for (int other = 1; other < size; other++) CHECK(dest[other * (other - 1) / 2] == other);
    shmem_alltoall(team, dest, source, 3);
    for (int other = 0; other < size; other++) CHECK(dest[3 * other + 2] == 100 * (3 * own + 2) + other);
    shmem_alltoalls(team, dest, source, 2, 3, 2);
    for (int other = 0; other < size; other++) CHECK(dest[2 * (2 * other + 1)] == 300 * (2 * own + 1) + other);
    CHECK(!shmem_sync(team) && !shmem_int_sum_reduce(team, NULL, NULL, 0) && !shmem_broadcastmem(team, NULL, NULL, 0, 0));
}

int main(void) {
    shmem_team_t backwards, row, column;
    start();
    source = shmem_malloc(LONG * sizeof(int)), dest = shmem_malloc(LONG * sizeof(int));
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards));
    CHECK(!shmem_team_split_2d(backwards, 2, NULL, 0, &row, NULL, 0, &column));
    shmem_team_t all[] = {SHMEM_TEAM_WORLD, SHMEM_TEAM_SHARED, backwards, row, column};
    for (int index = 0; index < 5; index++) {
        on(all[index]);
        shmem_barrier_all();
    }
    CHECK(shmem_team_sync(SHMEM_TEAM_INVALID) != 0);
    for (int index = 2; index < 5; index++) shmem_team_destroy(all[index]);
    shmem_finalize();
}
