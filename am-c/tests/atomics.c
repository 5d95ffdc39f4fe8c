/* Atomics from all PEs on one word, and locks. */
#include "check.h"

#define STANDARD(N, T) \
    static void standard##N(void *memory) { \
        T *at = memory, old[3]; \
        for (int round = 0; round < 20; round++) { \
            shmem_atomic_inc(at, 0); \
            shmem##N##_atomic_add(at, 2, 0); \
            shmem_atomic_fetch_add_nbi(SHMEM_CTX_DEFAULT, old, at, 3, 0); \
            shmem_atomic_fetch_inc_nbi(old + 1, at, 0); \
            T later = shmem_atomic_fetch_inc(at, 0); \
            shmem_quiet(); \
            CHECK(old[0] >= 3 && later >= 3); \
            for (T seen = 0, found; (found = shmem_atomic_compare_swap(at + 1, seen, seen + 1, 0)) != seen;) seen = found; \
        } \
        shmem_atomic_set(at + 2, (T)-1, next); \
        shmem_quiet(); \
        shmem_atomic_compare_swap_nbi(old, at + 2, (T)-1, 5, next); \
        shmem_barrier_all(); \
        CHECK(old[0] == (T)-1 && at[2] == 5 && at[3] == 0); \
        CHECK(shmem_atomic_fetch(at, 0) == (T)(160 * pes) && shmem_atomic_fetch_add(at + 1, 0, 0) == (T)(20 * pes)); \
    }
#define BITWISE(N, T) \
    static void bitwise##N(void *memory) { \
        T *at = memory, bit = (T)1 << me, old; \
        CHECK(!(shmem_atomic_fetch_or(at, bit, 0) & bit)); \
        shmem##N##_atomic_xor(at + 1, bit, 0), shmem_atomic_or(at + 2, bit, 0); \
        shmem_barrier_all(); \
        CHECK(shmem_g(at + 1, 0) == ((T)1 << pes) - 1 && (shmem_atomic_fetch_and(at, ~bit, 0) & bit)); \
        shmem_atomic_fetch_xor_nbi(&old, at + 2, bit, 0); \
        shmem_barrier_all(); \
        CHECK((old & bit) && shmem_g(at, 0) == 0 && shmem_g(at + 2, 0) == 0); \
    }
#define EXTENDED(N, T) \
    static void extended##N(void *memory) { \
        T *at = memory, old[2]; \
        CHECK(shmem_atomic_swap(at, 1.5, next) == 0 && shmem##N##_atomic_fetch(at, next) == 1.5); \
        shmem_atomic_swap_nbi(old, at, -2.5, next); \
        shmem_quiet(); \
        shmem_atomic_fetch_nbi(old + 1, at, next); \
        shmem_quiet(); \
        CHECK(old[0] == 1.5 && old[1] == -2.5); \
    }
AMCELL_AMO_TYPES(STANDARD) AMCELL_AMO_ALIASES(STANDARD) AMCELL_BITWISE_TYPES(BITWISE) AMCELL_FLOAT_TYPES(EXTENDED)
#define RUN_STANDARD(N, T) in_both_segments(standard##N);
#define RUN_BITWISE(N, T) in_both_segments(bitwise##N);
#define RUN_EXTENDED(N, T) in_both_segments(extended##N);

static void locks(void *memory) {
    long *lock = memory, *count = lock + 1;
    for (int round = 0; round < 50; round++) {
        if (round % 2) shmem_set_lock(lock);
        else while (shmem_test_lock(lock)) {}
        shmem_long_p(count, shmem_long_g(count, pes - 1) + 1, pes - 1);
        CHECK(shmem_test_lock(lock) == 1);
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(count, pes - 1) == 50 * pes);
}

int main(void) {
    start();
    AMCELL_AMO_TYPES(RUN_STANDARD) AMCELL_AMO_ALIASES(RUN_STANDARD)
    AMCELL_BITWISE_TYPES(RUN_BITWISE) AMCELL_FLOAT_TYPES(RUN_EXTENDED)
    in_both_segments(locks);
    shmem_finalize();
}
