/* Initializing more than once, and what a heap costs. */
#include "check.h"

static int is_initialized(void) {
    int answer = -1;
    shmem_query_initialized(&answer);
    return answer;
}

/* This process's memory in MiB: field 0 is its address space, and field 1 what is resident. */
static long mebibytes(int field) {
    long pages[2];
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%ld %ld", &pages[0], &pages[1]) == 2);
    fclose(file);
    return pages[field] / 256;
}

int main(void) {
    enum { BYTES = 64 << 20 };
    static long sum;
    long first_size = 0;
    for (int round = 1; round <= 3; round++) {
        int provided;
        shmem_team_t team;
        CHECK(!is_initialized());
        start();
        CHECK(shmem_init_thread(SHMEM_THREAD_SINGLE, &provided) == 0 && is_initialized());
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team) == 0);

        const long before = mebibytes(1);
        char *block = shmem_calloc(BYTES, 1);
        CHECK(mebibytes(1) < before + 16);
        memset(block, 1, BYTES);
        shmem_free(block);
        CHECK((block = shmem_calloc(BYTES - 7, 1)) != NULL);
        for (long index = 0; index < BYTES - 7; index += 4093) CHECK(block[index] == 0 && block[BYTES - 8] == 0);
        memset(block, me, BYTES - 7);

        /* A call that is not the last is a barrier, and releases nothing. */
        shmem_long_atomic_inc(&sum, next);
        shmem_finalize();
        CHECK(is_initialized() && sum == round && shmem_team_n_pes(team) == pes);
        CHECK(shmem_char_g(&block[BYTES - 8], next) == next);
        shmem_finalize();
        CHECK(mebibytes(1) < before + 16 && shmem_my_pe() == me);
        if (round == 1) first_size = mebibytes(0);
        CHECK(mebibytes(0) < first_size + 900);
    }
    /* The exit finalizes, however deep the calls are. */
    shmem_init();
    shmem_init();
}
