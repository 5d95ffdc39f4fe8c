// Both headers work in C++, where the generic calls are overloads.
#include <amcell.h>

#include "check.h"

int main() {
    static double value;
    static long count;
    amcell_endpoint endpoint;
    start();
    shmem_p(&value, me, next);
    shmem_atomic_inc(SHMEM_CTX_DEFAULT, &count, next);
    shmem_wait_until_all(&count, 1, NULL, SHMEM_CMP_EQ, 1);
    shmem_barrier_all();
    CHECK(value == previous && !shmem_max_reduce(SHMEM_TEAM_WORLD, &value, &value, 1) && value == pes - 1);
    CHECK(!shmem_sync(SHMEM_TEAM_WORLD) && !amcell_create(&endpoint) && !amcell_destroy(endpoint));
    shmem_finalize();
}
