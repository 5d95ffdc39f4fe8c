/* Declares every function under the name that AMCELL_NAME gives: as it is for shmem.h, and with a p before it for
 * pshmem.h. Programs include those, not this. */
#ifdef __cplusplus
extern "C" {
#endif

void AMCELL_NAME(shmem_init)(void);
int AMCELL_NAME(shmem_init_thread)(int requested, int *provided);
void AMCELL_NAME(shmem_query_thread)(int *provided);
void AMCELL_NAME(shmem_query_initialized)(int *initialized);
void AMCELL_NAME(shmem_finalize)(void);
__attribute__((__noreturn__)) void AMCELL_NAME(shmem_global_exit)(int status);
int AMCELL_NAME(shmem_my_pe)(void);
int AMCELL_NAME(shmem_n_pes)(void);
int AMCELL_NAME(shmem_pe_accessible)(int pe);
int AMCELL_NAME(shmem_addr_accessible)(const void *addr, int pe);
void *AMCELL_NAME(shmem_ptr)(const void *dest, int pe);
void *AMCELL_NAME(shmem_team_ptr)(shmem_team_t team, const void *dest, int pe);
void AMCELL_NAME(shmem_info_get_version)(int *major, int *minor);
void AMCELL_NAME(shmem_info_get_name)(char *name);
void AMCELL_NAME(shmem_pcontrol)(int level, ...);

void *AMCELL_NAME(shmem_malloc)(size_t size);
void *AMCELL_NAME(shmem_malloc_with_hints)(size_t size, long hints);
void *AMCELL_NAME(shmem_calloc)(size_t count, size_t size);
void *AMCELL_NAME(shmem_align)(size_t alignment, size_t size);
void *AMCELL_NAME(shmem_realloc)(void *ptr, size_t size);
void AMCELL_NAME(shmem_free)(void *ptr);

int AMCELL_NAME(shmem_team_my_pe)(shmem_team_t team);
int AMCELL_NAME(shmem_team_n_pes)(shmem_team_t team);
int AMCELL_NAME(shmem_team_get_config)(shmem_team_t team, long config_mask, shmem_team_config_t *config);
int AMCELL_NAME(shmem_team_translate_pe)(shmem_team_t src_team, int src_pe, shmem_team_t dest_team);
int AMCELL_NAME(shmem_team_split_strided)(shmem_team_t parent_team, int start, int stride, int size,
                                          const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team);
int AMCELL_NAME(shmem_team_split_2d)(shmem_team_t parent_team, int xrange, const shmem_team_config_t *xaxis_config,
                                     long xaxis_mask, shmem_team_t *xaxis_team, const shmem_team_config_t *yaxis_config,
                                     long yaxis_mask, shmem_team_t *yaxis_team);
void AMCELL_NAME(shmem_team_destroy)(shmem_team_t team);
int AMCELL_NAME(shmem_ctx_create)(long options, shmem_ctx_t *ctx);
int AMCELL_NAME(shmem_team_create_ctx)(shmem_team_t team, long options, shmem_ctx_t *ctx);
int AMCELL_NAME(shmem_ctx_get_team)(shmem_ctx_t ctx, shmem_team_t *team);
void AMCELL_NAME(shmem_ctx_destroy)(shmem_ctx_t ctx);
void AMCELL_NAME(shmem_ctx_session_start)(shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t *config,
                                          long config_mask);
void AMCELL_NAME(shmem_ctx_session_stop)(shmem_ctx_t ctx);

void AMCELL_NAME(shmem_fence)(void);
void AMCELL_NAME(shmem_ctx_fence)(shmem_ctx_t ctx);
void AMCELL_NAME(shmem_quiet)(void);
void AMCELL_NAME(shmem_ctx_quiet)(shmem_ctx_t ctx);
void AMCELL_NAME(shmem_pe_quiet)(const int *target_pes, size_t npes);
void AMCELL_NAME(shmem_ctx_pe_quiet)(shmem_ctx_t ctx, const int *target_pes, size_t npes);
void AMCELL_NAME(shmem_barrier_all)(void);
void AMCELL_NAME(shmem_sync_all)(void);
int AMCELL_NAME(shmem_team_sync)(shmem_team_t team);
void(AMCELL_NAME(shmem_signal_set))(uint64_t *sig_addr, uint64_t signal, int pe);
void(AMCELL_NAME(shmem_signal_add))(uint64_t *sig_addr, uint64_t signal, int pe);
void AMCELL_NAME(shmem_ctx_signal_set)(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe);
void AMCELL_NAME(shmem_ctx_signal_add)(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe);
uint64_t AMCELL_NAME(shmem_signal_fetch)(const uint64_t *sig_addr);
uint64_t AMCELL_NAME(shmem_signal_wait_until)(uint64_t *sig_addr, int cmp, uint64_t cmp_value);
void AMCELL_NAME(shmem_set_lock)(long *lock);
int AMCELL_NAME(shmem_test_lock)(long *lock);
void AMCELL_NAME(shmem_clear_lock)(long *lock);

#define AMCELL_PLAIN(R, N, NAME, BODY, T, PARAMETERS, ARGUMENTS) R AMCELL_NAME(shmem##N##NAME) PARAMETERS;
#define AMCELL_WITH_CTX(R, N, NAME, BODY, T, PARAMETERS, ARGUMENTS) \
    R AMCELL_NAME(shmem##N##NAME) PARAMETERS; \
    R AMCELL_NAME(shmem_ctx##N##NAME)(shmem_ctx_t ctx, AMCELL_UNPACK PARAMETERS);
#define AMCELL_REDUCTION(N, OP, T) AMCELL_ON_TEAM(AMCELL_PLAIN, N, OP##_reduce, , T) AMCELL_TO_ALL(AMCELL_PLAIN, N, OP, T)
#define AMCELL_SCANS(N, T) AMCELL_ON_TEAM(AMCELL_PLAIN, N, _sum_inscan, , T) AMCELL_ON_TEAM(AMCELL_PLAIN, N, _sum_exscan, , T)
AMCELL_DISTINCT_FUNCTIONS AMCELL_ALIAS_FUNCTIONS
AMCELL_FUNCTIONS_mem AMCELL_FUNCTIONS_8 AMCELL_FUNCTIONS_16 AMCELL_FUNCTIONS_32 AMCELL_FUNCTIONS_64 AMCELL_FUNCTIONS_128
#undef AMCELL_PLAIN
#undef AMCELL_WITH_CTX
#undef AMCELL_REDUCTION
#undef AMCELL_SCANS

/* The rest is deprecated. */
void AMCELL_NAME(start_pes)(int npes);
int AMCELL_NAME(_my_pe)(void);
int AMCELL_NAME(_num_pes)(void);
void *AMCELL_NAME(shmalloc)(size_t size);
void *AMCELL_NAME(shmemalign)(size_t alignment, size_t size);
void *AMCELL_NAME(shrealloc)(void *ptr, size_t size);
void AMCELL_NAME(shfree)(void *ptr);
void AMCELL_NAME(shmem_barrier)(AMCELL_ACTIVE_SET, long *pSync);
void(AMCELL_NAME(shmem_sync))(AMCELL_ACTIVE_SET, long *pSync);
void AMCELL_NAME(shmem_clear_cache_inv)(void);
void AMCELL_NAME(shmem_set_cache_inv)(void);
void AMCELL_NAME(shmem_clear_cache_line_inv)(void *dest);
void AMCELL_NAME(shmem_set_cache_line_inv)(void *dest);
void AMCELL_NAME(shmem_udcflush)(void);
void AMCELL_NAME(shmem_udcflush_line)(void *dest);
#ifdef __cplusplus
}
#else
/* C++ has overloads in place of these. */
void(AMCELL_NAME(shmem_wait))(long *ivar, long value);
void(AMCELL_NAME(shmem_wait_until))(long *ivar, int cmp, long value);
long(AMCELL_NAME(shmem_swap))(long *dest, long value, int pe);
#endif
#undef AMCELL_NAME
