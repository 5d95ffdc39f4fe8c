/* Puts and gets of every kind, signals, and their ordering. */
#include "check.h"

#define TYPED(N, T) \
    static void access##N(void *memory) { \
        T *at = memory, out[6] = {1, 2, 3, 4, 5, (T)(me + 6)}, in[12] = {0}; \
        static uint64_t signal; \
        shmem##N##_put(at, out, 6, next); \
        shmem_put_nbi(SHMEM_CTX_DEFAULT, at + 6, out, 2, next); \
        shmem_p(at + 8, 9, next); \
        shmem_iput(at + 10, out, 3, 2, 3, next); \
        shmem_put_signal(at + 20, out + 5, 1, &signal, 3, SHMEM_SIGNAL_ADD, next); \
        CHECK(shmem_signal_wait_until(&signal, SHMEM_CMP_GT, 0) == 3 && at[20] == previous + 6); \
        signal = 0; \
        shmem_barrier_all(); \
        CHECK(at[5] == previous + 6 && at[7] == 2 && at[8] == 9 && at[13] == 3 && at[16] == 5 && at[11] == 0); \
        shmem_get(in, at + 4, 2, next); \
        shmem_ctx##N##_get_nbi(SHMEM_CTX_DEFAULT, in + 2, at, 1, next); \
        shmem_iget(in + 4, at + 10, 2, 3, 3, next); \
        shmem_quiet(); \
        CHECK(in[0] == 5 && in[1] == me + 6 && in[2] == 1 && in[6] == 3 && in[8] == 5 && in[5] == 0); \
        CHECK(shmem_g((const T *)at + 8, next) == 9); \
    }
#define TYPES(X) AMCELL_INTEGER_TYPES(X) AMCELL_REAL_TYPES(X) AMCELL_INTEGER_ALIASES(X)
#pragma GCC diagnostic ignored "-Wsign-compare"
TYPES(TYPED)
#define RUN(N, T) in_both_segments(access##N);

static void sized(void *memory) {
    unsigned char *at = memory, out[64], in[64] = {0};
    for (int index = 0; index < 64; index++) out[index] = index + 1;
    shmem_put128(at, out, 2, next);
    shmem_put16_nbi(at + 41, out, 3, next);
    shmem_iput32(at + 64, out, 2, 1, 2, next);
    shmem_putmem(NULL, NULL, 0, next);
    shmem_barrier_all();
    CHECK(at[31] == 32 && at[32] == 0 && at[46] == 6 && at[47] == 0 && at[68] == 0 && at[72] == 5);
    shmem_iget8(in, at + 31, 1, -1, 32, next);
    CHECK(in[0] == 32 && in[31] == 1);
}

static void bulk(void) {
    size_t count = 700001;
    long *at = shmem_malloc(count * sizeof(long)), *own = malloc(count * sizeof(long));
    for (size_t index = 0; index < count; index++) own[index] = index * pes + me;
    shmem_long_put(at, own, count, next);
    memset(own, 0, count * sizeof(long));
    shmem_fence();
    shmem_quiet();
    shmem_getmem(own, at, count * sizeof(long), next);
    for (size_t index = 0; index < count; index++) CHECK(own[index] == (long)index * pes + me);
    shmem_free(at), free(own);
}

/* On one host a variable is reached by message and the heap directly, and a fence must order the two. */
static void ordering(void) {
    static long data, signalled;
    uint64_t *flags = shmem_calloc(2, sizeof *flags);
    for (long round = 1; round <= 200; round++) {
        shmem_long_p(&data, round, next);
        shmem_fence();
        shmem_uint64_atomic_set(flags, round, next);
        shmem_long_put_signal_nbi(&signalled, &round, 1, flags + 1, round, SHMEM_SIGNAL_SET, next);
        shmem_wait_until(flags, SHMEM_CMP_GE, round);
        CHECK(data == round);
        while (shmem_signal_fetch(flags + 1) != (uint64_t)round) {}
        CHECK(signalled == round);
        shmem_sync_all();
    }
    shmem_free(flags);
}

int main(void) {
    static const int constant = 7;
    start();
    TYPES(RUN)
    in_both_segments(sized);
    bulk();
    ordering();
    CHECK(shmem_int_g(&constant, next) == 7);
    shmem_finalize();
}
