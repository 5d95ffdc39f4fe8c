/* A program of the old kind, which never finalizes, with a profiler's own version of one function. */
#include <mpp/pshmem.h>

#include "check.h"

static long sync_array[_SHMEM_BCAST_SYNC_SIZE], flag, word;
static int work[_SHMEM_REDUCE_MIN_WRKDATA_SIZE], barriers;

void shmem_barrier_all(void) {
    barriers++;
    pshmem_barrier_all();
}

int main(void) {
    start_pes(0);
    start();
    CHECK(_my_pe() == me && _num_pes() == pes);
    int *source = shrealloc(shmalloc(4), 400), *dest = shmemalign(64, 400), size = (pes + 1) / 2, own = me / 2;
    for (int index = 0; index < 100; index++) source[index] = 10 * index + own, dest[index] = -1;
    CHECK(shmem_long_fadd(&word, 2, next) == 0 && shmem_finc(&word, next) == 2 && shmem_cswap(&word, 3, 9, next) == 3);
    shmem_long_inc(&word, next), shmem_add(&word, 5, next), shmem_quiet();
    CHECK((shmem_swap)(&word, 1, next) == 15 && shmem_fetch(&word, next) == 1);
    shmem_long_set(&flag, 1, next), shmem_wait(&flag, 0), (shmem_wait_until)(&flag, _SHMEM_CMP_EQ, 1);
    shmem_udcflush(), shmem_pcontrol(1), shmem_barrier_all();
    if (me % 2 == 0) {
        shmem_broadcast32(dest, source, 2, size - 1, 0, 1, size, sync_array);
        CHECK(dest[1] == (own == size - 1 ? -1 : 9 + size));
        shmem_int_sum_to_all(dest, source, 2, 0, 1, size, work, sync_array);
        CHECK(dest[1] == 10 * size + size * (size - 1) / 2);
        shmem_fcollect64(dest, source, 1, 0, 1, size, sync_array);
        CHECK(dest[2 * size - 1] == 9 + size);
        shmem_collect32(dest, source + 2, 1, 0, 1, size, sync_array);
        CHECK(dest[size - 1] == 19 + size);
        shmem_alltoall32(dest, source, 1, 0, 1, size, sync_array);
        CHECK(dest[size - 1] == 10 * own + size - 1);
        shmem_alltoalls32(dest, source, 2, 3, 1, 0, 1, size, sync_array);
        CHECK(dest[2 * size - 2] == 30 * own + size - 1);
        shmem_barrier(0, 1, size, sync_array), shmem_sync(0, 1, size, sync_array);
    }
    shfree(source), shfree(dest);
    CHECK(barriers == 1 && sync_array[0] == _SHMEM_SYNC_VALUE);
}
