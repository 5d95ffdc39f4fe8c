/* What OpenSHMEM 1.6 has added, besides repeated initialization. */
#include <complex.h>

#include "check.h"

static void blocks(void *memory) {
    int *ours = memory, source[15], back[15] = {0};
    for (int index = 0; index < 15; index++) source[index] = 100 * me + index + 1;
    shmem_ibput(ours, source, 4, 5, 2, 3, next);
    shmem_ctx_ibput32(SHMEM_CTX_DEFAULT, ours + 20, source, 3, 3, 3, 2, next);
    shmem_int_ibput(ours + 30, source, 1, 1, 0, 9, next);
    shmem_int_ibput(NULL, NULL, 1, 1, 9, 0, next);
    shmem_barrier_all();
    for (int index = 0; index < 40; index++) {
        int sent = index < 12 && index % 4 < 2 ? index / 4 * 5 + index % 4 : index >= 20 && index < 26 ? index - 20 : -1;
        CHECK(ours[index] == (sent < 0 ? 0 : 100 * previous + sent + 1));
    }
    shmem_ibget(SHMEM_CTX_DEFAULT, back, ours, 5, 4, 2, 3, next);
    for (int index = 0; index < 15; index++) CHECK(back[index] == (index % 5 < 2 ? source[index] : 0));
}

static void signals(void *memory) {
    uint64_t *words = memory;
    shmem_signal_set(&words[0], me + 1, next);
    shmem_signal_set(SHMEM_CTX_DEFAULT, &words[1], 7, next);
    shmem_signal_add(&words[2], 2, 0);
    shmem_signal_add(SHMEM_CTX_DEFAULT, &words[2], 3, 0);
    const uint64_t expected[] = {previous + 1, 7};
    shmem_wait_until_all_vector(words, 2, NULL, SHMEM_CMP_EQ, expected);
    if (me == 0) CHECK(shmem_signal_wait_until(&words[2], SHMEM_CMP_GE, 5 * pes) == 5u * pes);
}

static void scans(void *memory) {
    long *source = memory, *dest = source + 2;
    double complex *both = (double complex *)memory + 4;
    source[0] = me + 1, source[1] = 10, *both = 1 + me * I;
    shmem_sync_all();
    CHECK(shmem_sum_inscan(SHMEM_TEAM_WORLD, dest, source, 2) == 0);
    CHECK(dest[0] == (me + 1) * (me + 2) / 2 && dest[1] == 10 * (me + 1));
    CHECK(shmem_long_sum_exscan(SHMEM_TEAM_WORLD, dest, source, 2) == 0);
    CHECK(dest[0] == me * (me + 1) / 2 && dest[1] == 10 * me);
    CHECK(shmem_sum_exscan(SHMEM_TEAM_WORLD, both, both, 1) == 0 && *both == me + me * (me - 1) / 2 * I);
    CHECK(shmem_long_sum_inscan(SHMEM_TEAM_INVALID, dest, source, 2) != 0);
}

static void sessions(void *memory) {
    long *words = memory;
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_create(0, &ctx) == 0);
    shmem_ctx_session_start(SHMEM_CTX_INVALID, 0, NULL, 0);
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, &(shmem_ctx_session_config_t){100}, SHMEM_CTX_SESSION_TOTAL_OPS);
    for (int count = 0; count < 100; count++) shmem_atomic_inc(ctx, words, next);
    shmem_ctx_session_stop(ctx);
    shmem_ctx_session_stop(ctx);
    shmem_wait_until(words, SHMEM_CMP_EQ, 100);
    shmem_barrier_all();

    long fetched[2] = {0};
    shmem_get_nbi(&fetched[0], words, 1, next);
    shmem_pe_quiet(NULL, 0);
    shmem_pe_quiet(&next, 1);
    CHECK(fetched[0] == 100);
    shmem_get_nbi(ctx, &fetched[1], words, 1, previous);
    shmem_ctx_pe_quiet(ctx, (int[]){me, previous}, 2);
    CHECK(fetched[1] == 100);
    shmem_ctx_destroy(ctx);
}

static void pointers(void *memory) {
    shmem_team_t backwards;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards) == 0);
    for (int pe = 0; pe < pes; pe++) CHECK(shmem_team_ptr(backwards, memory, pe) == shmem_ptr(memory, pes - 1 - pe));
    CHECK(shmem_team_ptr(SHMEM_TEAM_WORLD, memory, me) == memory);
    CHECK(!shmem_team_ptr(SHMEM_TEAM_INVALID, memory, 0) && !shmem_team_ptr(backwards, memory, pes));
    shmem_team_destroy(backwards);
}

int main(void) {
    start();
    void (*const tests[])(void *) = {blocks, signals, scans, sessions, pointers};
    for (size_t index = 0; index < sizeof tests / sizeof *tests; index++) in_both_segments(tests[index]);
    shmem_finalize();
}
