/* PEs 0 and 1 run one build of this, and PE 2 runs another, in which `first` and `second` have changed places.
 * The argument names an access that PE 0 must not be able to make, or is "none". */
#include "check.h"

#ifdef OTHER_BUILD
static struct { long second, first; } variables;
#else
static struct { long first, second; } variables;
#endif
static long work[SHMEM_BARRIER_SYNC_SIZE];
static uint64_t flag;

int main(int argc, char **argv) {
    const char *how = argv[argc - 1];
    start();
    long *word = shmem_calloc(1, sizeof *word);
    if (me == 0) {
        if (!strcmp(how, "put")) shmem_long_p(&variables.first, 1, 2);
        if (!strcmp(how, "get")) shmem_long_g(&variables.first, 2);
        if (!strcmp(how, "atomic")) shmem_long_atomic_inc(&variables.first, 2);
        if (!strcmp(how, "signal")) shmem_long_put_signal(word, word, 1, &flag, 1, SHMEM_SIGNAL_SET, 2);
    }
    if (!strcmp(how, "set")) shmem_barrier(0, 0, pes, work);
    shmem_barrier_all();
    if (strcmp(how, "none")) return 0;

    for (int pe = 0; pe < pes; pe++) {
        int is_same_build = (pe == 2) == (me == 2);
        CHECK(shmem_pe_accessible(pe) == is_same_build);
        CHECK(shmem_addr_accessible(&variables.first, pe) == is_same_build);
        CHECK(shmem_addr_accessible(word, pe) == 1);
        if (is_same_build) shmem_long_atomic_inc(&variables.first, pe);
        shmem_long_atomic_inc(word, pe);
    }
    CHECK(!shmem_pe_accessible(pes) && !shmem_addr_accessible(word, pes) && !shmem_addr_accessible(word, -1));
    shmem_barrier_all();
    CHECK(*word == pes && variables.first == (me == 2 ? 1 : 2) && variables.second == 0);
    shmem_finalize();
}
