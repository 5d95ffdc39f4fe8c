/* Teams, contexts, the heap and the queries. */
#include "check.h"

static void teams(void) {
    static int got = -1;
    shmem_team_config_t config = {3};
    shmem_team_t even, team;
    shmem_ctx_t ctx, kept;
    int size = (pes + 1) / 2;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 2, size + 1, NULL, 0, &even) && even == SHMEM_TEAM_INVALID);
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 2, size, &config, SHMEM_TEAM_NUM_CONTEXTS, &even));
    if (me % 2) {
        CHECK(even == SHMEM_TEAM_INVALID && shmem_team_my_pe(even) == -1 && shmem_team_n_pes(even) == -1);
        CHECK(shmem_team_create_ctx(even, 0, &ctx) && ctx == SHMEM_CTX_INVALID && shmem_ctx_get_team(ctx, &team));
    } else {
        config.num_contexts = 0;
        CHECK(!shmem_team_get_config(even, SHMEM_TEAM_NUM_CONTEXTS, &config) && config.num_contexts == 3);
        CHECK(shmem_team_translate_pe(even, me / 2, SHMEM_TEAM_WORLD) == me);
        CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, 1, even) == -1 && shmem_team_translate_pe(even, -1, even) == -1);
        CHECK(!shmem_team_create_ctx(even, SHMEM_CTX_PRIVATE, &ctx) && !shmem_team_create_ctx(even, 0, &kept));
        CHECK(!shmem_ctx_get_team(ctx, &team) && team == even);
        shmem_ctx_int_p(ctx, &got, me / 2, (me / 2 + 1) % size);
        shmem_ctx_fence(ctx), shmem_ctx_quiet(ctx), shmem_team_sync(even);
        CHECK(got == (me / 2 + size - 1) % size);
    }
    shmem_ctx_destroy(ctx), shmem_team_destroy(even);
    CHECK(!shmem_ctx_create(0, &ctx) && !shmem_ctx_get_team(ctx, &team) && team == SHMEM_TEAM_WORLD);
    shmem_ctx_destroy(ctx);
}

static void heap(void) {
    char *first = shmem_malloc_with_hints(100, SHMEM_MALLOC_ATOMICS_REMOTE), *aligned = shmem_align(1 << 20, 1);
    char *second = shmem_malloc(1);
    CHECK(first && (uintptr_t)aligned % (1 << 20) == 0 && (uintptr_t)second % 16 == 0);
    CHECK(!shmem_malloc(0) && !shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX, 2) && !shmem_malloc(65 << 20));
    shmem_char_p(first + 99, 'x', next);
    CHECK((first = shmem_realloc(first, 40 << 20)) && first[99] == 'x' && !shmem_realloc(first, 65 << 20));
    shmem_free(first), shmem_free(NULL);
    CHECK((first = shmem_calloc(40, 1 << 20)) && first[99] == 0);

    int local, is_direct = !getenv("AMCELL_TRANSPORT") || pes == 1;
    char *theirs = shmem_ptr(second, next);
    CHECK(!theirs == !is_direct && shmem_team_n_pes(SHMEM_TEAM_SHARED) == (is_direct ? pes : 1));
    if (theirs) *theirs = 1 + me;
    shmem_barrier_all();
    CHECK(!theirs || *second == 1 + previous);
    CHECK(shmem_ptr(&me, me) == &me && !shmem_ptr(&local, me) && !shmem_ptr(second, pes));
    CHECK(shmem_addr_accessible(&me, next) && !shmem_addr_accessible(&local, next) && !shmem_addr_accessible(first, pes));
}

int main(void) {
    char name[SHMEM_MAX_NAME_LEN];
    int major, minor;
    setenv("SHMEM_SYMMETRIC_SIZE", "64M", 1);
    start();
    shmem_info_get_name(name), shmem_info_get_version(&major, &minor);
    CHECK(!strcmp(name, SHMEM_VENDOR_STRING) && major == 1 && minor == 6);
    CHECK(shmem_pe_accessible(pes - 1) && !shmem_pe_accessible(pes) && !shmem_pe_accessible(-1));
    teams();
    heap();
    shmem_finalize();
}
