/* The functions of shmem.h, each made from one of the few untyped ones in src/shmem.
 *
 * Each is defined as pshmem_..., and shmem_... is a weak name for it, which a profiler can replace. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "pshmem.h"
#include "shmemx.h"

/* These mirror the Rust types of the same names. */
struct shape {
    size_t count, size;
    ptrdiff_t dest_stride, source_stride;
    size_t block;
};
enum { FETCH, SWAP, COMPARE_SWAP, ADD, AND, OR, XOR };
struct atomic {
    uint32_t operation, width;
    unsigned char value[8], condition[8];
};
enum { ALL, ANY, SOME };
struct watch {
    const void *variables;
    size_t count, width;
    bool is_signed;
    const int *status;
    int comparison;
    const void *values;
    bool has_value_each;
    int kind;
    size_t *indices;
    uint64_t *found;
};
struct group {
    bool is_team;
    shmem_team_t team;
    int start, log_stride, size;
    const long *sync;
};
enum { EVERY_MEMBER, THOSE_UP_TO_IT, THOSE_BEFORE_IT };
struct facts {
    int my_pe, n_pes, num_contexts;
};
typedef const char *name_t;
typedef void combine_t(void *ours, const void *theirs, size_t count, bool is_theirs_first);

void amcell_shmem_init(name_t);
void amcell_shmem_finalize(name_t);
void amcell_shmem_at_exit(name_t, int status);
bool amcell_shmem_is_initialized(void);
_Noreturn void amcell_shmem_global_exit(name_t, int status);
size_t amcell_shmem_heap_bytes(name_t);
void *amcell_shmem_allocate(name_t, size_t count, size_t size, size_t alignment, bool is_zeroed);
void *amcell_shmem_resize(name_t, void *block, size_t bytes);
void *amcell_shmem_allocate_pages(name_t, size_t);
void amcell_shmem_free_pages(name_t, void *);
void amcell_shmem_prepare_pages(name_t, const void *, size_t, bool is_written);
bool amcell_shmem_is_same_build(name_t, int pe);
bool amcell_shmem_is_symmetric(name_t, const void *, int pe);
void *amcell_shmem_pointer(name_t, const void *, int pe);
void amcell_shmem_put(name_t, shmem_ctx_t, void *, const void *, const struct shape *, int pe);
void amcell_shmem_get(name_t, shmem_ctx_t, void *, const void *, const struct shape *, int pe, bool is_blocking);
void amcell_shmem_put_signal(name_t, shmem_ctx_t, void *, const void *, const struct shape *, uint64_t *signal,
                             uint64_t value, int operation, int pe);
void amcell_shmem_atomic(name_t, shmem_ctx_t, const void *, const struct atomic *, void *into, int pe, bool is_blocking);
void amcell_shmem_quiet(name_t);
void amcell_shmem_pe_quiet(name_t, shmem_ctx_t, const int *pes, size_t count);
void amcell_shmem_set_batching(name_t, bool);
void amcell_shmem_fence(name_t);
size_t amcell_shmem_watch(name_t, const struct watch *, bool is_blocking);
void amcell_shmem_set_lock(name_t, long *);
bool amcell_shmem_try_lock(name_t, long *);
void amcell_shmem_clear_lock(name_t, long *);
struct facts amcell_shmem_team_facts(name_t, shmem_team_t);
int amcell_shmem_translate(name_t, shmem_team_t from, int pe, shmem_team_t to);
int amcell_shmem_split(name_t, shmem_team_t, int start, int stride, int size, int contexts, shmem_team_t *part);
void amcell_shmem_team_destroy(name_t, shmem_team_t);
shmem_ctx_t amcell_shmem_context_create(name_t, shmem_team_t);
shmem_team_t amcell_shmem_context_team(shmem_ctx_t);
void amcell_shmem_context_destroy(name_t, shmem_ctx_t);
int amcell_shmem_sync(name_t, const struct group *);
int amcell_shmem_broadcast(name_t, const struct group *, void *, const void *, const struct shape *, int root);
int amcell_shmem_collect(name_t, const struct group *, void *, const void *, const struct shape *, bool is_fixed);
int amcell_shmem_all_to_all(name_t, const struct group *, void *, const void *, const struct shape *);
int amcell_shmem_reduce(name_t, const struct group *, void *, const void *, const struct shape *, combine_t *,
                        int extent);

#define DEFINE(RESULT, NAME, PARAMETERS) \
    extern __typeof__(p##NAME) NAME __attribute__((weak, alias("p" #NAME))); \
    RESULT p##NAME PARAMETERS
/* The name that the program has called, for errors. */
#define CALL (__func__ + 1)
#define TEAM(team) (&(struct group){true, team, 0, 0, 0, NULL})
#define SET (&(struct group){false, NULL, PE_start, logPE_stride, PE_size, pSync})

/* The body of each kind of function in the tables. BYTES(T) is the size of an element. */
#define SHAPE(T, count, dst, sst) (&(struct shape){count, BYTES(T), dst, sst, 1})
#define BLOCKS(T) (&(struct shape){nblocks, BYTES(T), dst, sst, bsize})
#define ROW(T) SHAPE(T, nelems, 1, 1)
#define BODY_put(T) amcell_shmem_put(CALL, ctx, dest, source, ROW(T), pe)
#define BODY_iput(T) amcell_shmem_put(CALL, ctx, dest, source, SHAPE(T, nelems, dst, sst), pe)
#define BODY_ibput(T) amcell_shmem_put(CALL, ctx, dest, source, BLOCKS(T), pe)
#define BODY_p(T) amcell_shmem_put(CALL, ctx, dest, &value, SHAPE(T, 1, 1, 1), pe)
#define BODY_put_signal(T) amcell_shmem_put_signal(CALL, ctx, dest, source, ROW(T), sig_addr, signal, sig_op, pe)
#define BODY_get(T) amcell_shmem_get(CALL, ctx, dest, source, ROW(T), pe, true)
#define BODY_get_nbi(T) amcell_shmem_get(CALL, ctx, dest, source, ROW(T), pe, false)
#define BODY_iget(T) amcell_shmem_get(CALL, ctx, dest, source, SHAPE(T, nelems, dst, sst), pe, true)
#define BODY_ibget(T) amcell_shmem_get(CALL, ctx, dest, source, BLOCKS(T), pe, true)
#define BODY_g(T) \
    T value; \
    amcell_shmem_get(CALL, ctx, &value, source, SHAPE(T, 1, 1, 1), pe, true); \
    return value

#define ATOMIC(T, OPERATION, at, new_value, old_value, into, is_blocking) \
    struct atomic atomic = {OPERATION, sizeof(T), {0}, {0}}; \
    memcpy(atomic.value, &(T){new_value}, sizeof(T)); \
    memcpy(atomic.condition, &(T){old_value}, sizeof(T)); \
    amcell_shmem_atomic(CALL, ctx, at, &atomic, into, pe, is_blocking)
#define UPDATE(T, OPERATION, value) ATOMIC(T, OPERATION, dest, value, 0, NULL, false)
#define LATER(T, OPERATION, at, value, cond) ATOMIC(T, OPERATION, at, value, cond, fetch, false)
#define NOW(T, OPERATION, at, value, cond) \
    T old; \
    ATOMIC(T, OPERATION, at, value, cond, &old, true); \
    return old
#define BODY_set(T) UPDATE(T, SWAP, value)
#define BODY_inc(T) UPDATE(T, ADD, 1)
#define BODY_add(T) UPDATE(T, ADD, value)
#define BODY_and(T) UPDATE(T, AND, value)
#define BODY_or(T) UPDATE(T, OR, value)
#define BODY_xor(T) UPDATE(T, XOR, value)
#define BODY_fetch(T) NOW(T, FETCH, source, 0, 0)
#define BODY_fetch_nbi(T) LATER(T, FETCH, source, 0, 0)
#define BODY_swap(T) NOW(T, SWAP, dest, value, 0)
#define BODY_swap_nbi(T) LATER(T, SWAP, dest, value, 0)
#define BODY_compare_swap(T) NOW(T, COMPARE_SWAP, dest, value, cond)
#define BODY_compare_swap_nbi(T) LATER(T, COMPARE_SWAP, dest, value, cond)
#define BODY_fetch_inc(T) NOW(T, ADD, dest, 1, 0)
#define BODY_fetch_inc_nbi(T) LATER(T, ADD, dest, 1, 0)
#define BODY_fetch_add(T) NOW(T, ADD, dest, value, 0)
#define BODY_fetch_add_nbi(T) LATER(T, ADD, dest, value, 0)
#define BODY_fetch_and(T) NOW(T, AND, dest, value, 0)
#define BODY_fetch_and_nbi(T) LATER(T, AND, dest, value, 0)
#define BODY_fetch_or(T) NOW(T, OR, dest, value, 0)
#define BODY_fetch_or_nbi(T) LATER(T, OR, dest, value, 0)
#define BODY_fetch_xor(T) NOW(T, XOR, dest, value, 0)
#define BODY_fetch_xor_nbi(T) LATER(T, XOR, dest, value, 0)

#define WATCH(T, is_blocking, variables, count, status, cmp, values, each, kind, indices) \
    amcell_shmem_watch( \
        CALL, &(struct watch){variables, count, sizeof(T), (T)-1 < 1, status, cmp, values, each, kind, indices, NULL}, \
        is_blocking)
#define ONE(T, is_blocking, cmp) WATCH(T, is_blocking, ivar, 1, NULL, cmp, &value, false, ALL, NULL)
#define MANY(T, is_blocking, ...) WATCH(T, is_blocking, ivars, nelems, status, cmp, &value, false, __VA_ARGS__)
#define VECTOR(T, is_blocking, ...) WATCH(T, is_blocking, ivars, nelems, status, cmp, value, true, __VA_ARGS__)
#define BODY_wait(T) ONE(T, true, SHMEM_CMP_NE)
#define BODY_wait_until(T) ONE(T, true, cmp)
#define BODY_test(T) return ONE(T, false, cmp)
#define BODY_wait_until_all(T) MANY(T, true, ALL, NULL)
#define BODY_wait_until_any(T) return MANY(T, true, ANY, NULL)
#define BODY_wait_until_some(T) return MANY(T, true, SOME, indices)
#define BODY_wait_until_all_vector(T) VECTOR(T, true, ALL, NULL)
#define BODY_wait_until_any_vector(T) return VECTOR(T, true, ANY, NULL)
#define BODY_wait_until_some_vector(T) return VECTOR(T, true, SOME, indices)
#define BODY_test_all(T) return MANY(T, false, ALL, NULL)
#define BODY_test_any(T) return MANY(T, false, ANY, NULL)
#define BODY_test_some(T) return MANY(T, false, SOME, indices)
#define BODY_test_all_vector(T) return VECTOR(T, false, ALL, NULL)
#define BODY_test_any_vector(T) return VECTOR(T, false, ANY, NULL)
#define BODY_test_some_vector(T) return VECTOR(T, false, SOME, indices)

#define BODY_broadcast(T) return amcell_shmem_broadcast(CALL, TEAM(team), dest, source, ROW(T), PE_root)
#define BODY_collect(T) return amcell_shmem_collect(CALL, TEAM(team), dest, source, ROW(T), false)
#define BODY_fcollect(T) return amcell_shmem_collect(CALL, TEAM(team), dest, source, ROW(T), true)
#define BODY_alltoall(T) return amcell_shmem_all_to_all(CALL, TEAM(team), dest, source, ROW(T))
#define BODY_alltoalls(T) return amcell_shmem_all_to_all(CALL, TEAM(team), dest, source, SHAPE(T, nelems, dst, sst))
#define BODY_old_broadcast(T) amcell_shmem_broadcast(CALL, SET, dest, source, ROW(T), PE_root)
#define BODY_old_collect(T) amcell_shmem_collect(CALL, SET, dest, source, ROW(T), false)
#define BODY_old_fcollect(T) amcell_shmem_collect(CALL, SET, dest, source, ROW(T), true)
#define BODY_old_alltoall(T) amcell_shmem_all_to_all(CALL, SET, dest, source, ROW(T))
#define BODY_old_alltoalls(T) amcell_shmem_all_to_all(CALL, SET, dest, source, SHAPE(T, nelems, dst, sst))

/* A NaN wins max and min, wherever it is. Sums and products of integers wrap, as this is built with -fwrapv. */
#define COMBINE_sum(a, b) (a + b)
#define COMBINE_prod(a, b) (a * b)
#define COMBINE_max(a, b) (a > b || a != a ? a : b)
#define COMBINE_min(a, b) (a < b || a != a ? a : b)
#define COMBINE_and(a, b) (a & b)
#define COMBINE_or(a, b) (a | b)
#define COMBINE_xor(a, b) (a ^ b)

#define AMCELL_PLAIN(R, N, NAME, KIND, T, PARAMETERS, ARGUMENTS) \
    DEFINE(R, shmem##N##NAME, PARAMETERS) { \
        __attribute__((unused)) const shmem_ctx_t ctx = SHMEM_CTX_DEFAULT; \
        BODY##KIND(T); \
    }
#define AMCELL_WITH_CTX(R, N, NAME, KIND, T, PARAMETERS, ARGUMENTS) \
    AMCELL_PLAIN(R, N, NAME, KIND, T, PARAMETERS, ARGUMENTS) \
    DEFINE(R, shmem_ctx##N##NAME, (shmem_ctx_t ctx, AMCELL_UNPACK PARAMETERS)) { BODY##KIND(T); }
#define AMCELL_REDUCTION(N, OP, T) \
    static void combine##N##OP(void *restrict ours, const void *restrict theirs, size_t count, bool is_theirs_first) { \
        typedef T __attribute__((aligned(1))) element; \
        for (size_t index = 0; index < count; index++) { \
            T a = ((element *)ours)[index], b = ((const element *)theirs)[index]; \
            ((element *)ours)[index] = is_theirs_first ? COMBINE##OP(b, a) : COMBINE##OP(a, b); \
        } \
    } \
    DEFINE(int, shmem##N##OP##_reduce, (shmem_team_t team, T *dest, const T *source, size_t nelems)) { \
        return amcell_shmem_reduce(CALL, TEAM(team), dest, source, ROW(T), combine##N##OP, EVERY_MEMBER); \
    } \
    DEFINE(void, shmem##N##OP##_to_all, (T *dest, const T *source, int nelems, AMCELL_ACTIVE_SET, T *pWrk, long *pSync)) { \
        amcell_shmem_reduce(CALL, SET, dest, source, ROW(T), combine##N##OP, EVERY_MEMBER); \
    }
#define SCAN(N, NAME, T, extent) \
    DEFINE(int, shmem##N##NAME, (shmem_team_t team, T *dest, const T *source, size_t nelems)) { \
        return amcell_shmem_reduce(CALL, TEAM(team), dest, source, ROW(T), combine##N##_sum, extent); \
    }
#define AMCELL_SCANS(N, T) SCAN(N, _sum_inscan, T, THOSE_UP_TO_IT) SCAN(N, _sum_exscan, T, THOSE_BEFORE_IT)

#define BYTES(T) sizeof(T)
AMCELL_DISTINCT_FUNCTIONS AMCELL_ALIAS_FUNCTIONS
#undef BYTES
#define BYTES(T) 1
AMCELL_FUNCTIONS_mem AMCELL_FUNCTIONS_8
#undef BYTES
#define BYTES(T) 2
AMCELL_FUNCTIONS_16
#undef BYTES
#define BYTES(T) 4
AMCELL_FUNCTIONS_32
#undef BYTES
#define BYTES(T) 8
AMCELL_FUNCTIONS_64
#undef BYTES
#define BYTES(T) 16
AMCELL_FUNCTIONS_128

/* The standard's variables each have an older name too. */
static bool is_set(const char *name, const char *old_name) { return getenv(name) || getenv(old_name); }

static void init(name_t call) {
    static bool has_spoken;
    amcell_shmem_init(call);
    if (pshmem_my_pe() != 0 || __atomic_exchange_n(&has_spoken, true, __ATOMIC_RELAXED)) return;
    bool wants_info = is_set("SHMEM_INFO", "SMA_INFO"), wants_debug = is_set("SHMEM_DEBUG", "SMA_DEBUG");
    if (wants_info || is_set("SHMEM_VERSION", "SMA_VERSION")) printf("%s, OpenSHMEM 1.6\n", SHMEM_VENDOR_STRING);
    if (wants_info)
        puts("SHMEM_SYMMETRIC_SIZE  each PE's heap, such as 512M; 1G by default\n"
             "SHMEM_VERSION         print the version\n"
             "SHMEM_INFO            print this\n"
             "SHMEM_DEBUG           print how the job is laid out\n"
             "AMCELL_TRANSPORT      auto, or udp for no shared memory");
    if (wants_debug)
        fprintf(stderr, "%d PEs, of which %d share memory with PE 0; each heap has %zu bytes\n", pshmem_n_pes(),
                pshmem_team_n_pes(SHMEM_TEAM_SHARED), amcell_shmem_heap_bytes(call));
    fflush(stdout);
}

static void at_exit(int status, void *unused) { amcell_shmem_at_exit("exit", status); }

__attribute__((constructor(101))) static void at_start(void) {
    /* Exit handlers run in the reverse order, so this one follows all of the program's, which may use the library. */
    on_exit(at_exit, NULL);
    /* MPICH's and Slurm's launchers give a pipe even if their own output is a terminal. Lines must not wait in a
     * buffer then, to be lost at a crash. */
    struct stat output;
    bool is_launched = getenv("MPI_LOCALNRANKS") || getenv("SLURM_STEP_NUM_TASKS");
    if (is_launched && fstat(1, &output) == 0 && !S_ISREG(output.st_mode)) setvbuf(stdout, NULL, _IOLBF, 0);
}

DEFINE(void, shmem_init, (void)) { init(CALL); }
DEFINE(void, start_pes, (int npes)) {
    if (!amcell_shmem_is_initialized()) init(CALL);
}
DEFINE(void, shmem_query_initialized, (int *initialized)) { *initialized = amcell_shmem_is_initialized(); }
DEFINE(void, shmem_query_thread, (int *provided)) { *provided = SHMEM_THREAD_MULTIPLE; }
DEFINE(int, shmem_init_thread, (int requested, int *provided)) {
    init(CALL);
    if (provided) pshmem_query_thread(provided);
    return 0;
}
DEFINE(void, shmem_finalize, (void)) { amcell_shmem_finalize(CALL); }
extern __typeof__(pshmem_global_exit) shmem_global_exit __attribute__((weak, noreturn, alias("pshmem_global_exit")));
void pshmem_global_exit(int status) { amcell_shmem_global_exit(CALL, status); }
DEFINE(int, shmem_my_pe, (void)) { return amcell_shmem_team_facts(CALL, SHMEM_TEAM_WORLD).my_pe; }
DEFINE(int, _my_pe, (void)) { return amcell_shmem_team_facts(CALL, SHMEM_TEAM_WORLD).my_pe; }
DEFINE(int, shmem_n_pes, (void)) { return amcell_shmem_team_facts(CALL, SHMEM_TEAM_WORLD).n_pes; }
DEFINE(int, _num_pes, (void)) { return amcell_shmem_team_facts(CALL, SHMEM_TEAM_WORLD).n_pes; }
DEFINE(int, shmem_pe_accessible, (int pe)) { return amcell_shmem_is_same_build(CALL, pe); }
DEFINE(int, shmem_addr_accessible, (const void *addr, int pe)) { return amcell_shmem_is_symmetric(CALL, addr, pe); }
DEFINE(void *, shmem_ptr, (const void *dest, int pe)) { return amcell_shmem_pointer(CALL, dest, pe); }
DEFINE(void *, shmem_team_ptr, (shmem_team_t team, const void *dest, int pe)) {
    return amcell_shmem_pointer(CALL, dest, amcell_shmem_translate(CALL, team, pe, SHMEM_TEAM_WORLD));
}
DEFINE(void, shmem_info_get_version, (int *major, int *minor)) { *major = SHMEM_MAJOR_VERSION, *minor = SHMEM_MINOR_VERSION; }
DEFINE(void, shmem_info_get_name, (char *name)) { strcpy(name, SHMEM_VENDOR_STRING); }
/* It is for a profiler to define. */
DEFINE(void, shmem_pcontrol, (int level, ...)) {}

DEFINE(void *, shmem_malloc, (size_t size)) { return amcell_shmem_allocate(CALL, 1, size, 1, false); }
DEFINE(void *, shmalloc, (size_t size)) { return amcell_shmem_allocate(CALL, 1, size, 1, false); }
DEFINE(void *, shmem_malloc_with_hints, (size_t size, long hints)) { return amcell_shmem_allocate(CALL, 1, size, 1, false); }
DEFINE(void *, shmem_calloc, (size_t count, size_t size)) { return amcell_shmem_allocate(CALL, count, size, 1, true); }
DEFINE(void *, shmem_align, (size_t alignment, size_t size)) { return amcell_shmem_allocate(CALL, 1, size, alignment, false); }
DEFINE(void *, shmemalign, (size_t alignment, size_t size)) { return amcell_shmem_allocate(CALL, 1, size, alignment, false); }
DEFINE(void *, shmem_realloc, (void *ptr, size_t size)) { return amcell_shmem_resize(CALL, ptr, size); }
DEFINE(void *, shrealloc, (void *ptr, size_t size)) { return amcell_shmem_resize(CALL, ptr, size); }
DEFINE(void, shmem_free, (void *ptr)) { amcell_shmem_resize(CALL, ptr, 0); }
DEFINE(void, shfree, (void *ptr)) { amcell_shmem_resize(CALL, ptr, 0); }

/* The number of contexts that is asked for, or -1 if the request makes no sense. */
static int contexts(const shmem_team_config_t *config, long mask) {
    return mask == 0 ? 0 : mask == SHMEM_TEAM_NUM_CONTEXTS && config ? config->num_contexts : -1;
}

DEFINE(int, shmem_team_my_pe, (shmem_team_t team)) { return amcell_shmem_team_facts(CALL, team).my_pe; }
DEFINE(int, shmem_team_n_pes, (shmem_team_t team)) { return amcell_shmem_team_facts(CALL, team).n_pes; }
DEFINE(int, shmem_team_get_config, (shmem_team_t team, long config_mask, shmem_team_config_t *config)) {
    if (team == SHMEM_TEAM_INVALID || (config_mask & ~SHMEM_TEAM_NUM_CONTEXTS) || (config_mask && !config)) return -1;
    if (config_mask) config->num_contexts = amcell_shmem_team_facts(CALL, team).num_contexts;
    return 0;
}
DEFINE(int, shmem_team_translate_pe, (shmem_team_t src_team, int src_pe, shmem_team_t dest_team)) {
    return amcell_shmem_translate(CALL, src_team, src_pe, dest_team);
}
DEFINE(int, shmem_team_split_strided, (shmem_team_t parent_team, int start, int stride, int size,
                                       const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)) {
    return amcell_shmem_split(CALL, parent_team, start, stride, size, contexts(config, config_mask), new_team);
}
DEFINE(int, shmem_team_split_2d, (shmem_team_t parent_team, int xrange, const shmem_team_config_t *xaxis_config,
                                  long xaxis_mask, shmem_team_t *xaxis_team, const shmem_team_config_t *yaxis_config,
                                  long yaxis_mask, shmem_team_t *yaxis_team)) {
    struct facts parent = amcell_shmem_team_facts(CALL, parent_team);
    int in_row = contexts(xaxis_config, xaxis_mask), in_column = contexts(yaxis_config, yaxis_mask);
    *xaxis_team = *yaxis_team = SHMEM_TEAM_INVALID;
    if (parent.n_pes < 1 || xrange < 1 || in_row < 0 || in_column < 0) return -1;
    int x = parent.my_pe % xrange, first = parent.my_pe - x, rest = parent.n_pes - first;
    return amcell_shmem_split(CALL, parent_team, first, 1, rest < xrange ? rest : xrange, in_row, xaxis_team) ||
           amcell_shmem_split(CALL, parent_team, x, xrange, (parent.n_pes - x - 1) / xrange + 1, in_column, yaxis_team);
}
DEFINE(void, shmem_team_destroy, (shmem_team_t team)) { amcell_shmem_team_destroy(CALL, team); }
DEFINE(int, shmem_ctx_create, (long options, shmem_ctx_t *ctx)) {
    return !(*ctx = amcell_shmem_context_create(CALL, SHMEM_TEAM_WORLD));
}
DEFINE(int, shmem_team_create_ctx, (shmem_team_t team, long options, shmem_ctx_t *ctx)) {
    return !(*ctx = amcell_shmem_context_create(CALL, team));
}
DEFINE(int, shmem_ctx_get_team, (shmem_ctx_t ctx, shmem_team_t *team)) { return !(*team = amcell_shmem_context_team(ctx)); }
DEFINE(void, shmem_ctx_destroy, (shmem_ctx_t ctx)) { amcell_shmem_context_destroy(CALL, ctx); }

DEFINE(void, shmem_fence, (void)) { amcell_shmem_fence(CALL); }
DEFINE(void, shmem_ctx_fence, (shmem_ctx_t ctx)) { amcell_shmem_fence(CALL); }
DEFINE(void, shmem_quiet, (void)) { amcell_shmem_quiet(CALL); }
DEFINE(void, shmem_ctx_quiet, (shmem_ctx_t ctx)) { amcell_shmem_quiet(CALL); }
DEFINE(void, shmem_pe_quiet, (const int *target_pes, size_t npes)) {
    amcell_shmem_pe_quiet(CALL, SHMEM_CTX_DEFAULT, target_pes, npes);
}
DEFINE(void, shmem_ctx_pe_quiet, (shmem_ctx_t ctx, const int *target_pes, size_t npes)) {
    amcell_shmem_pe_quiet(CALL, ctx, target_pes, npes);
}
DEFINE(void, shmem_ctx_session_start,
       (shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t *config, long config_mask)) {
    if (ctx != SHMEM_CTX_INVALID && (options & SHMEM_CTX_SESSION_BATCH)) amcell_shmem_set_batching(CALL, true);
}
DEFINE(void, shmem_ctx_session_stop, (shmem_ctx_t ctx)) {
    if (ctx != SHMEM_CTX_INVALID) amcell_shmem_set_batching(CALL, false);
}
DEFINE(int, shmem_team_sync, (shmem_team_t team)) { return amcell_shmem_sync(CALL, TEAM(team)); }
DEFINE(void, shmem_sync_all, (void)) { amcell_shmem_sync(CALL, TEAM(SHMEM_TEAM_WORLD)); }
DEFINE(void, shmem_sync, (AMCELL_ACTIVE_SET, long *pSync)) { amcell_shmem_sync(CALL, SET); }
DEFINE(void, shmem_barrier_all, (void)) {
    amcell_shmem_quiet(CALL);
    amcell_shmem_sync(CALL, TEAM(SHMEM_TEAM_WORLD));
}
DEFINE(void, shmem_barrier, (AMCELL_ACTIVE_SET, long *pSync)) {
    amcell_shmem_quiet(CALL);
    amcell_shmem_sync(CALL, SET);
}

AMCELL_WITH_CTX(void, , _signal_set, _set, uint64_t, (uint64_t *dest, uint64_t value, int pe), )
AMCELL_WITH_CTX(void, , _signal_add, _add, uint64_t, (uint64_t *dest, uint64_t value, int pe), )
DEFINE(uint64_t, shmem_signal_wait_until, (uint64_t *sig_addr, int cmp, uint64_t cmp_value)) {
    uint64_t found;
    amcell_shmem_watch(CALL, &(struct watch){sig_addr, 1, 8, false, NULL, cmp, &cmp_value, false, ALL, NULL, &found}, true);
    return found;
}
DEFINE(uint64_t, shmem_signal_fetch, (const uint64_t *sig_addr)) {
    /* A program may call this in a loop, so it is a test that never holds, which polls. */
    uint64_t found, zero = 0;
    amcell_shmem_watch(CALL, &(struct watch){sig_addr, 1, 8, false, NULL, SHMEM_CMP_LT, &zero, false, ALL, NULL, &found}, false);
    return found;
}
DEFINE(void, shmem_wait, (long *ivar, long value)) { BODY_wait(long); }
DEFINE(void, shmem_wait_until, (long *ivar, int cmp, long value)) { BODY_wait_until(long); }
AMCELL_PLAIN(long, , _swap, _swap, long, (long *dest, long value, int pe), )

DEFINE(void, shmem_set_lock, (long *lock)) { amcell_shmem_set_lock(CALL, lock); }
DEFINE(int, shmem_test_lock, (long *lock)) { return !amcell_shmem_try_lock(CALL, lock); }
DEFINE(void, shmem_clear_lock, (long *lock)) { amcell_shmem_clear_lock(CALL, lock); }

/* These are for machines whose caches were not coherent. */
DEFINE(void, shmem_clear_cache_inv, (void)) {}
DEFINE(void, shmem_set_cache_inv, (void)) {}
DEFINE(void, shmem_clear_cache_line_inv, (void *dest)) {}
DEFINE(void, shmem_set_cache_line_inv, (void *dest)) {}
DEFINE(void, shmem_udcflush, (void)) {}
DEFINE(void, shmem_udcflush_line, (void *dest)) {}

void *shmemx_shared_malloc(size_t size) { return amcell_shmem_allocate_pages(__func__, size); }
void shmemx_shared_free(void *pages) { amcell_shmem_free_pages(__func__, pages); }
void shmemx_shared_prepare(const void *start, size_t size, int is_written) {
    amcell_shmem_prepare_pages(__func__, start, size, is_written);
}
