/* Waits and tests. */
#include "check.h"

#define TYPED(N, T) \
    static void waits##N(void *memory) { \
        T *at = memory, values[4] = {1, 2, 0, 4}; \
        int none[4] = {1, 1, 1, 1}, not_third[4] = {0, 0, 7, 0}, seen = 0; \
        size_t indices[4]; \
        CHECK(!shmem_test(at, SHMEM_CMP_NE, 0) && shmem_test_any(at, 4, NULL, SHMEM_CMP_GT, 0) == SIZE_MAX); \
        CHECK(shmem_wait_until_any(at, 4, none, SHMEM_CMP_GT, 0) == SIZE_MAX); \
        CHECK(!shmem_wait_until_some(at, 0, indices, NULL, SHMEM_CMP_GT, 0) && shmem_test_all(at, 0, NULL, SHMEM_CMP_GT, 0)); \
        shmem_sync_all(); \
        for (int index = 0; index < 4; index++) shmem_p(at + index, values[index], next); \
        shmem_p(at + 4, (T)-1, next); \
        shmem##N##_wait_until_all(at, 4, not_third, SHMEM_CMP_GE, 1); \
        shmem_wait_until_all_vector(at, 4, NULL, SHMEM_CMP_EQ, values); \
        shmem_wait_until(at + 4, (T)-1 < 1 ? SHMEM_CMP_LT : SHMEM_CMP_GT, 0); \
        CHECK(shmem_wait_until_some(at, 4, indices, NULL, SHMEM_CMP_GT, 1) == 2 && indices[0] + indices[1] == 4); \
        CHECK(shmem_test_some_vector(at, 4, indices, not_third, SHMEM_CMP_LE, values) == 3); \
        CHECK(!shmem_test_all(at, 4, NULL, SHMEM_CMP_NE, 0) && shmem_test_all_vector(at, 4, NULL, SHMEM_CMP_GE, values)); \
        for (int round = 0; round < 200; round++) seen |= 1 << shmem_wait_until_any_vector(at, 4, not_third, SHMEM_CMP_EQ, values); \
        CHECK(seen == 11); \
    }
#define TYPES(X) AMCELL_AMO_TYPES(X) AMCELL_AMO_ALIASES(X) AMCELL_SHORT_TYPES(X)
TYPES(TYPED)
#define RUN(N, T) in_both_segments(waits##N);

int main(void) {
    start();
    TYPES(RUN)
    shmem_finalize();
}
