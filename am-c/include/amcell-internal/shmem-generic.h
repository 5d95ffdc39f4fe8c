/* The forms that find the type for themselves, such as shmem_put: macros in C11, and overloads in C++. Programs
 * include shmem.h, not this. */
#if defined(__cplusplus)

extern "C++" {
#define AMCELL_PLAIN(R, N, NAME, BODY, T, PARAMETERS, ARGUMENTS) \
    inline R shmem##NAME PARAMETERS { return shmem##N##NAME ARGUMENTS; }
#define AMCELL_WITH_CTX(R, N, NAME, BODY, T, PARAMETERS, ARGUMENTS) \
    AMCELL_PLAIN(R, N, NAME, BODY, T, PARAMETERS, ARGUMENTS) \
    inline R shmem##NAME(shmem_ctx_t ctx, AMCELL_UNPACK PARAMETERS) { \
        return shmem_ctx##N##NAME(ctx, AMCELL_UNPACK ARGUMENTS); \
    }
#define AMCELL_REDUCTION(N, OP, T) AMCELL_ON_TEAM(AMCELL_PLAIN, N, OP##_reduce, , T)
#define AMCELL_SCANS(N, T) AMCELL_ON_TEAM(AMCELL_PLAIN, N, _sum_inscan, , T) AMCELL_ON_TEAM(AMCELL_PLAIN, N, _sum_exscan, , T)
AMCELL_DISTINCT_FUNCTIONS
#undef AMCELL_PLAIN
#undef AMCELL_WITH_CTX
#undef AMCELL_REDUCTION
#undef AMCELL_SCANS
inline int shmem_sync(shmem_team_t team) { return shmem_team_sync(team); }
inline void shmem_signal_set(shmem_ctx_t ctx, uint64_t *at, uint64_t signal, int pe) { shmem_ctx_signal_set(ctx, at, signal, pe); }
inline void shmem_signal_add(shmem_ctx_t ctx, uint64_t *at, uint64_t signal, int pe) { shmem_ctx_signal_add(ctx, at, signal, pe); }
}

#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L

/* It is chosen for a type that a call does not take, and the compiler then refuses the arguments. */
void amcell_shmem_has_no_form_for_this_type(void);

/* P and NAME are what comes before and after the TYPENAME. */
#define AMCELL_CASE(P, N, NAME, T) \
    T * : P##N##NAME, const T * : P##N##NAME, volatile T * : P##N##NAME, const volatile T * : P##N##NAME,
#define AMCELL_UNSIGNED_CASES(P, NAME) \
    AMCELL_CASE(P, _uint, NAME, unsigned) AMCELL_CASE(P, _ulong, NAME, unsigned long) \
    AMCELL_CASE(P, _ulonglong, NAME, unsigned long long)
#define AMCELL_FLOAT_CASES(P, NAME) AMCELL_CASE(P, _float, NAME, float) AMCELL_CASE(P, _double, NAME, double)
#define AMCELL_AMO_CASES(P, NAME) \
    AMCELL_CASE(P, _int, NAME, int) AMCELL_CASE(P, _long, NAME, long) AMCELL_CASE(P, _longlong, NAME, long long) \
    AMCELL_UNSIGNED_CASES(P, NAME)
#define AMCELL_EXTENDED_CASES(P, NAME) AMCELL_AMO_CASES(P, NAME) AMCELL_FLOAT_CASES(P, NAME)
#define AMCELL_BITWISE_CASES(P, NAME) \
    AMCELL_UNSIGNED_CASES(P, NAME) AMCELL_CASE(P, _int32, NAME, int32_t) AMCELL_CASE(P, _int64, NAME, int64_t)
#define AMCELL_WAIT_CASES(P, NAME) \
    AMCELL_AMO_CASES(P, NAME) AMCELL_CASE(P, _short, NAME, short) AMCELL_CASE(P, _ushort, NAME, unsigned short)
#define AMCELL_INTEGER_CASES(P, NAME) \
    AMCELL_WAIT_CASES(P, NAME) AMCELL_CASE(P, _char, NAME, char) AMCELL_CASE(P, _schar, NAME, signed char) \
    AMCELL_CASE(P, _uchar, NAME, unsigned char)
#define AMCELL_RMA_CASES(P, NAME) \
    AMCELL_INTEGER_CASES(P, NAME) AMCELL_FLOAT_CASES(P, NAME) AMCELL_CASE(P, _longdouble, NAME, long double)
#define AMCELL_NUMBER_CASES(P, NAME) \
    AMCELL_RMA_CASES(P, NAME) AMCELL_CASE(P, _complexf, NAME, float _Complex) \
    AMCELL_CASE(P, _complexd, NAME, double _Complex)

#define AMCELL_FIRST(first, ...) (first)
#define AMCELL_SECOND(first, second, ...) (second)
#define AMCELL_CHOOSE(pointer, ...) _Generic(pointer, __VA_ARGS__ default : amcell_shmem_has_no_form_for_this_type)
#define AMCELL_BY_FIRST(CASES, NAME, ...) AMCELL_CHOOSE(AMCELL_FIRST(__VA_ARGS__, ), CASES(shmem, NAME))(__VA_ARGS__)
#define AMCELL_BY_SECOND(CASES, NAME, ...) AMCELL_CHOOSE(AMCELL_SECOND(__VA_ARGS__, ), CASES(shmem, NAME))(__VA_ARGS__)
#define AMCELL_ANY_CTX(CASES, NAME, ...) \
    AMCELL_CHOOSE(AMCELL_FIRST(__VA_ARGS__, ), CASES(shmem, NAME) shmem_ctx_t \
                  : AMCELL_CHOOSE(AMCELL_SECOND(__VA_ARGS__, ), CASES(shmem_ctx, NAME)), )(__VA_ARGS__)

#define shmem_p(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _p, __VA_ARGS__)
#define shmem_g(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _g, __VA_ARGS__)
#define shmem_put(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _put, __VA_ARGS__)
#define shmem_put_nbi(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _put_nbi, __VA_ARGS__)
#define shmem_get(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _get, __VA_ARGS__)
#define shmem_get_nbi(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _get_nbi, __VA_ARGS__)
#define shmem_put_signal(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _put_signal, __VA_ARGS__)
#define shmem_put_signal_nbi(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _put_signal_nbi, __VA_ARGS__)
#define shmem_iput(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _iput, __VA_ARGS__)
#define shmem_iget(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _iget, __VA_ARGS__)
#define shmem_ibput(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _ibput, __VA_ARGS__)
#define shmem_ibget(...) AMCELL_ANY_CTX(AMCELL_RMA_CASES, _ibget, __VA_ARGS__)
#define AMCELL_SIGNAL(NAME, ...) \
    _Generic(AMCELL_FIRST(__VA_ARGS__, ), shmem_ctx_t : shmem_ctx##NAME, default : (shmem##NAME))(__VA_ARGS__)
#define shmem_signal_set(...) AMCELL_SIGNAL(_signal_set, __VA_ARGS__)
#define shmem_signal_add(...) AMCELL_SIGNAL(_signal_add, __VA_ARGS__)
#define shmem_atomic_fetch(...) AMCELL_ANY_CTX(AMCELL_EXTENDED_CASES, _atomic_fetch, __VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) AMCELL_ANY_CTX(AMCELL_EXTENDED_CASES, _atomic_fetch_nbi, __VA_ARGS__)
#define shmem_atomic_swap(...) AMCELL_ANY_CTX(AMCELL_EXTENDED_CASES, _atomic_swap, __VA_ARGS__)
#define shmem_atomic_swap_nbi(...) AMCELL_ANY_CTX(AMCELL_EXTENDED_CASES, _atomic_swap_nbi, __VA_ARGS__)
#define shmem_atomic_set(...) AMCELL_ANY_CTX(AMCELL_EXTENDED_CASES, _atomic_set, __VA_ARGS__)
#define shmem_atomic_add(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_add, __VA_ARGS__)
#define shmem_atomic_inc(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_inc, __VA_ARGS__)
#define shmem_atomic_fetch_add(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_fetch_add, __VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_fetch_add_nbi, __VA_ARGS__)
#define shmem_atomic_fetch_inc(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_fetch_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_fetch_inc_nbi, __VA_ARGS__)
#define shmem_atomic_compare_swap(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_compare_swap, __VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) AMCELL_ANY_CTX(AMCELL_AMO_CASES, _atomic_compare_swap_nbi, __VA_ARGS__)
#define shmem_atomic_and(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_and, __VA_ARGS__)
#define shmem_atomic_or(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_or, __VA_ARGS__)
#define shmem_atomic_xor(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_xor, __VA_ARGS__)
#define shmem_atomic_fetch_and(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_fetch_and, __VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_fetch_and_nbi, __VA_ARGS__)
#define shmem_atomic_fetch_or(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_fetch_or, __VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_fetch_or_nbi, __VA_ARGS__)
#define shmem_atomic_fetch_xor(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_fetch_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) AMCELL_ANY_CTX(AMCELL_BITWISE_CASES, _atomic_fetch_xor_nbi, __VA_ARGS__)
#define shmem_wait_until(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait_until, __VA_ARGS__)
#define shmem_wait_until_all(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait_until_all, __VA_ARGS__)
#define shmem_wait_until_all_vector(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait_until_all_vector, __VA_ARGS__)
#define shmem_wait_until_any(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait_until_any, __VA_ARGS__)
#define shmem_wait_until_any_vector(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait_until_any_vector, __VA_ARGS__)
#define shmem_wait_until_some(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait_until_some, __VA_ARGS__)
#define shmem_wait_until_some_vector(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait_until_some_vector, __VA_ARGS__)
#define shmem_test(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _test, __VA_ARGS__)
#define shmem_test_all(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _test_all, __VA_ARGS__)
#define shmem_test_all_vector(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _test_all_vector, __VA_ARGS__)
#define shmem_test_any(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _test_any, __VA_ARGS__)
#define shmem_test_any_vector(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _test_any_vector, __VA_ARGS__)
#define shmem_test_some(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _test_some, __VA_ARGS__)
#define shmem_test_some_vector(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _test_some_vector, __VA_ARGS__)
#define shmem_wait(...) AMCELL_BY_FIRST(AMCELL_WAIT_CASES, _wait, __VA_ARGS__)
#define shmem_broadcast(...) AMCELL_BY_SECOND(AMCELL_RMA_CASES, _broadcast, __VA_ARGS__)
#define shmem_collect(...) AMCELL_BY_SECOND(AMCELL_RMA_CASES, _collect, __VA_ARGS__)
#define shmem_fcollect(...) AMCELL_BY_SECOND(AMCELL_RMA_CASES, _fcollect, __VA_ARGS__)
#define shmem_alltoall(...) AMCELL_BY_SECOND(AMCELL_RMA_CASES, _alltoall, __VA_ARGS__)
#define shmem_alltoalls(...) AMCELL_BY_SECOND(AMCELL_RMA_CASES, _alltoalls, __VA_ARGS__)
#define shmem_max_reduce(...) AMCELL_BY_SECOND(AMCELL_RMA_CASES, _max_reduce, __VA_ARGS__)
#define shmem_min_reduce(...) AMCELL_BY_SECOND(AMCELL_RMA_CASES, _min_reduce, __VA_ARGS__)
#define shmem_sum_reduce(...) AMCELL_BY_SECOND(AMCELL_NUMBER_CASES, _sum_reduce, __VA_ARGS__)
#define shmem_sum_inscan(...) AMCELL_BY_SECOND(AMCELL_NUMBER_CASES, _sum_inscan, __VA_ARGS__)
#define shmem_sum_exscan(...) AMCELL_BY_SECOND(AMCELL_NUMBER_CASES, _sum_exscan, __VA_ARGS__)
#define shmem_prod_reduce(...) AMCELL_BY_SECOND(AMCELL_NUMBER_CASES, _prod_reduce, __VA_ARGS__)
#define shmem_and_reduce(...) AMCELL_BY_SECOND(AMCELL_INTEGER_CASES, _and_reduce, __VA_ARGS__)
#define shmem_or_reduce(...) AMCELL_BY_SECOND(AMCELL_INTEGER_CASES, _or_reduce, __VA_ARGS__)
#define shmem_xor_reduce(...) AMCELL_BY_SECOND(AMCELL_INTEGER_CASES, _xor_reduce, __VA_ARGS__)
#define shmem_fetch(...) AMCELL_BY_FIRST(AMCELL_EXTENDED_CASES, _fetch, __VA_ARGS__)
#define shmem_set(...) AMCELL_BY_FIRST(AMCELL_EXTENDED_CASES, _set, __VA_ARGS__)
#define shmem_swap(...) AMCELL_BY_FIRST(AMCELL_EXTENDED_CASES, _swap, __VA_ARGS__)
#define shmem_add(...) AMCELL_BY_FIRST(AMCELL_AMO_CASES, _add, __VA_ARGS__)
#define shmem_fadd(...) AMCELL_BY_FIRST(AMCELL_AMO_CASES, _fadd, __VA_ARGS__)
#define shmem_inc(...) AMCELL_BY_FIRST(AMCELL_AMO_CASES, _inc, __VA_ARGS__)
#define shmem_finc(...) AMCELL_BY_FIRST(AMCELL_AMO_CASES, _finc, __VA_ARGS__)
#define shmem_cswap(...) AMCELL_BY_FIRST(AMCELL_AMO_CASES, _cswap, __VA_ARGS__)
#define shmem_sync(...) _Generic(AMCELL_FIRST(__VA_ARGS__, ), shmem_team_t : shmem_team_sync, default : (shmem_sync))(__VA_ARGS__)

#endif
