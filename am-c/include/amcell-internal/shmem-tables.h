/* The typed functions of OpenSHMEM 1.6 as tables, from which shmem.h makes its declarations and the library its
 * definitions. Programs include shmem.h, not this.
 *
 * A list of types calls X(TYPENAME, TYPE). A table calls F for each function of one type:
 *     F(result, TYPENAME, rest of the name, body, TYPE, (parameters), (arguments))
 * Parts of names start with an underscore, so that no macro of a program's changes them. */
#ifndef AMCELL_SHMEM_TABLES_H
#define AMCELL_SHMEM_TABLES_H

/* Types that differ from each other come first. Generic calls choose among those. */
#define AMCELL_UNSIGNED_TYPES(X) X(_uint, unsigned) X(_ulong, unsigned long) X(_ulonglong, unsigned long long)
#define AMCELL_AMO_TYPES(X) X(_int, int) X(_long, long) X(_longlong, long long) AMCELL_UNSIGNED_TYPES(X)
#define AMCELL_BITWISE_TYPES(X) AMCELL_UNSIGNED_TYPES(X) X(_int32, int32_t) X(_int64, int64_t)
#define AMCELL_SHORT_TYPES(X) X(_short, short) X(_ushort, unsigned short)
#define AMCELL_INTEGER_TYPES(X) \
    AMCELL_AMO_TYPES(X) AMCELL_SHORT_TYPES(X) X(_char, char) X(_schar, signed char) X(_uchar, unsigned char)
#define AMCELL_FLOAT_TYPES(X) X(_float, float) X(_double, double)
#define AMCELL_REAL_TYPES(X) AMCELL_FLOAT_TYPES(X) X(_longdouble, long double)
#define AMCELL_COMPLEX_TYPES(X) X(_complexf, float _Complex) X(_complexd, double _Complex)

/* Other names for some of those. */
#define AMCELL_BITWISE_ALIASES(X) X(_uint32, uint32_t) X(_uint64, uint64_t)
#define AMCELL_AMO_ALIASES(X) \
    AMCELL_BITWISE_ALIASES(X) X(_int32, int32_t) X(_int64, int64_t) X(_size, size_t) X(_ptrdiff, ptrdiff_t)
#define AMCELL_INTEGER_ALIASES(X) \
    AMCELL_AMO_ALIASES(X) X(_int8, int8_t) X(_int16, int16_t) X(_uint8, uint8_t) X(_uint16, uint16_t)

/* Each function in the tables down to AMCELL_BITWISE_AMO also has a form shmem_ctx_..., with a context first.
 * S is the size that ends a name, as in shmem_put32 and shmem_putmem. */
#define AMCELL_CONTIGUOUS(F, N, S, T) \
    F(void, N, _put##S, _put, T, (T *dest, const T *source, size_t nelems, int pe), (dest, source, nelems, pe)) \
    F(void, N, _put##S##_nbi, _put, T, (T *dest, const T *source, size_t nelems, int pe), (dest, source, nelems, pe)) \
    F(void, N, _get##S, _get, T, (T *dest, const T *source, size_t nelems, int pe), (dest, source, nelems, pe)) \
    F(void, N, _get##S##_nbi, _get_nbi, T, (T *dest, const T *source, size_t nelems, int pe), \
      (dest, source, nelems, pe)) \
    AMCELL_SIGNALLING(F, N, _put##S##_signal, T) AMCELL_SIGNALLING(F, N, _put##S##_signal_nbi, T)
#define AMCELL_SIGNALLING(F, N, NAME, T) \
    F(void, N, NAME, _put_signal, T, \
      (T *dest, const T *source, size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe), \
      (dest, source, nelems, sig_addr, signal, sig_op, pe))
#define AMCELL_STRIDED(F, N, S, T) \
    F(void, N, _iput##S, _iput, T, (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe), \
      (dest, source, dst, sst, nelems, pe)) \
    F(void, N, _iget##S, _iget, T, (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe), \
      (dest, source, dst, sst, nelems, pe)) \
    AMCELL_BLOCKS(F, N, _ibput##S, _ibput, T) AMCELL_BLOCKS(F, N, _ibget##S, _ibget, T)
#define AMCELL_BLOCKS(F, N, NAME, BODY, T) \
    F(void, N, NAME, BODY, T, \
      (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t bsize, size_t nblocks, int pe), \
      (dest, source, dst, sst, bsize, nblocks, pe))
#define AMCELL_SIZED(F, S) AMCELL_CONTIGUOUS(F, , S, void) AMCELL_STRIDED(F, , S, void)
#define AMCELL_RMA(F, N, T) \
    AMCELL_CONTIGUOUS(F, N, , T) AMCELL_STRIDED(F, N, , T) \
    F(void, N, _p, _p, T, (T *dest, T value, int pe), (dest, value, pe)) \
    F(T, N, _g, _g, T, (const T *source, int pe), (source, pe))

#define AMCELL_UPDATE(F, N, OP, T) \
    F(void, N, _atomic##OP, OP, T, (T *dest, T value, int pe), (dest, value, pe)) \
    AMCELL_FETCHING(F, N, _fetch##OP, T)
#define AMCELL_FETCHING(F, N, OP, T) \
    F(T, N, _atomic##OP, OP, T, (T *dest, T value, int pe), (dest, value, pe)) \
    F(void, N, _atomic##OP##_nbi, OP##_nbi, T, (T *fetch, T *dest, T value, int pe), (fetch, dest, value, pe))
#define AMCELL_EXTENDED_AMO(F, N, T) \
    F(T, N, _atomic_fetch, _fetch, T, (const T *source, int pe), (source, pe)) \
    F(void, N, _atomic_fetch_nbi, _fetch_nbi, T, (T *fetch, const T *source, int pe), (fetch, source, pe)) \
    F(void, N, _atomic_set, _set, T, (T *dest, T value, int pe), (dest, value, pe)) \
    AMCELL_FETCHING(F, N, _swap, T)
#define AMCELL_AMO(F, N, T) \
    AMCELL_EXTENDED_AMO(F, N, T) AMCELL_UPDATE(F, N, _add, T) \
    F(void, N, _atomic_inc, _inc, T, (T *dest, int pe), (dest, pe)) \
    F(T, N, _atomic_fetch_inc, _fetch_inc, T, (T *dest, int pe), (dest, pe)) \
    F(void, N, _atomic_fetch_inc_nbi, _fetch_inc_nbi, T, (T *fetch, T *dest, int pe), (fetch, dest, pe)) \
    F(T, N, _atomic_compare_swap, _compare_swap, T, (T *dest, T cond, T value, int pe), (dest, cond, value, pe)) \
    F(void, N, _atomic_compare_swap_nbi, _compare_swap_nbi, T, (T *fetch, T *dest, T cond, T value, int pe), \
      (fetch, dest, cond, value, pe))
#define AMCELL_BITWISE_AMO(F, N, T) AMCELL_UPDATE(F, N, _and, T) AMCELL_UPDATE(F, N, _or, T) AMCELL_UPDATE(F, N, _xor, T)

/* OP is _wait_until or _test, and V is _vector or nothing. */
#define AMCELL_WATCH_MANY(F, N, T, RESULT, OP, V, VALUE) \
    F(RESULT, N, OP##_all##V, OP##_all##V, T, (T *ivars, size_t nelems, const int *status, int cmp, VALUE value), \
      (ivars, nelems, status, cmp, value)) \
    F(size_t, N, OP##_any##V, OP##_any##V, T, (T *ivars, size_t nelems, const int *status, int cmp, VALUE value), \
      (ivars, nelems, status, cmp, value)) \
    F(size_t, N, OP##_some##V, OP##_some##V, T, \
      (T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, VALUE value), \
      (ivars, nelems, indices, status, cmp, value))
#define AMCELL_WATCH(F, N, T, RESULT, OP) \
    F(RESULT, N, OP, OP, T, (T *ivar, int cmp, T value), (ivar, cmp, value)) \
    AMCELL_WATCH_MANY(F, N, T, RESULT, OP, , T) AMCELL_WATCH_MANY(F, N, T, RESULT, OP, _vector, const T *)
#define AMCELL_WAITS(F, N, T) \
    AMCELL_WATCH(F, N, T, void, _wait_until) AMCELL_WATCH(F, N, T, int, _test) \
    F(void, N, _wait, _wait, T, (T *ivar, T value), (ivar, value))

#define AMCELL_ON_TEAM(F, N, NAME, BODY, T) \
    F(int, N, NAME, BODY, T, (shmem_team_t team, T *dest, const T *source, size_t nelems), (team, dest, source, nelems))
#define AMCELL_COLLECTIVES(F, N, S, T) \
    AMCELL_ON_TEAM(F, N, _collect##S, _collect, T) AMCELL_ON_TEAM(F, N, _fcollect##S, _fcollect, T) \
    AMCELL_ON_TEAM(F, N, _alltoall##S, _alltoall, T) \
    F(int, N, _broadcast##S, _broadcast, T, (shmem_team_t team, T *dest, const T *source, size_t nelems, int PE_root), \
      (team, dest, source, nelems, PE_root)) \
    F(int, N, _alltoalls##S, _alltoalls, T, \
      (shmem_team_t team, T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems), \
      (team, dest, source, dst, sst, nelems))

/* These call R(TYPENAME, operation, TYPE), for shmem_TYPENAME_sum_reduce, shmem_TYPENAME_sum_to_all and so on. */
#define AMCELL_COMPLEX_REDUCTIONS(R, N, T) R(N, _sum, T) R(N, _prod, T) AMCELL_SCANS(N, T)
#define AMCELL_REAL_REDUCTIONS(R, N, T) AMCELL_COMPLEX_REDUCTIONS(R, N, T) R(N, _max, T) R(N, _min, T)
#define AMCELL_INTEGER_REDUCTIONS(R, N, T) AMCELL_REAL_REDUCTIONS(R, N, T) R(N, _and, T) R(N, _or, T) R(N, _xor, T)

/* What follows is deprecated, as is _wait above. */
#define AMCELL_ACTIVE_SET int PE_start, int logPE_stride, int PE_size
#define AMCELL_TO_ALL(F, N, OP, T) \
    F(void, N, OP##_to_all, _to_all, T, (T *dest, const T *source, int nelems, AMCELL_ACTIVE_SET, T *pWrk, long *pSync), )
#define AMCELL_ON_SET(F, NAME, BODY, ...) \
    F(void, , NAME, BODY, void, (void *dest, const void *source, __VA_ARGS__, AMCELL_ACTIVE_SET, long *pSync), )
#define AMCELL_OLD_COLLECTIVES(F, S) \
    AMCELL_ON_SET(F, _broadcast##S, _old_broadcast, size_t nelems, int PE_root) \
    AMCELL_ON_SET(F, _collect##S, _old_collect, size_t nelems) \
    AMCELL_ON_SET(F, _fcollect##S, _old_fcollect, size_t nelems) \
    AMCELL_ON_SET(F, _alltoall##S, _old_alltoall, size_t nelems) \
    AMCELL_ON_SET(F, _alltoalls##S, _old_alltoalls, ptrdiff_t dst, ptrdiff_t sst, size_t nelems)
#define AMCELL_OLD_EXTENDED_AMO(F, N, T) \
    F(T, N, _fetch, _fetch, T, (const T *source, int pe), (source, pe)) \
    F(void, N, _set, _set, T, (T *dest, T value, int pe), (dest, value, pe)) \
    F(T, N, _swap, _swap, T, (T *dest, T value, int pe), (dest, value, pe))
#define AMCELL_OLD_AMO(F, N, T) \
    AMCELL_OLD_EXTENDED_AMO(F, N, T) \
    F(void, N, _add, _add, T, (T *dest, T value, int pe), (dest, value, pe)) \
    F(T, N, _fadd, _fetch_add, T, (T *dest, T value, int pe), (dest, value, pe)) \
    F(void, N, _inc, _inc, T, (T *dest, int pe), (dest, pe)) \
    F(T, N, _finc, _fetch_inc, T, (T *dest, int pe), (dest, pe)) \
    F(T, N, _cswap, _compare_swap, T, (T *dest, T cond, T value, int pe), (dest, cond, value, pe))

/* Which types have which tables. Whoever uses these defines what is done with a function that has a context form
 * (AMCELL_WITH_CTX), with one that has none (AMCELL_PLAIN), with a reduction (AMCELL_REDUCTION), and with
 * the two scans (AMCELL_SCANS). */
#define AMCELL_FOR_RMA(N, T) AMCELL_RMA(AMCELL_WITH_CTX, N, T) AMCELL_COLLECTIVES(AMCELL_PLAIN, N, , T)
#define AMCELL_FOR_INTEGER(N, T) AMCELL_FOR_RMA(N, T) AMCELL_INTEGER_REDUCTIONS(AMCELL_REDUCTION, N, T)
#define AMCELL_FOR_REAL(N, T) AMCELL_FOR_RMA(N, T) AMCELL_REAL_REDUCTIONS(AMCELL_REDUCTION, N, T)
#define AMCELL_FOR_COMPLEX(N, T) AMCELL_COMPLEX_REDUCTIONS(AMCELL_REDUCTION, N, T)
#define AMCELL_FOR_SHORT(N, T) AMCELL_WAITS(AMCELL_PLAIN, N, T)
#define AMCELL_FOR_AMO(N, T) \
    AMCELL_AMO(AMCELL_WITH_CTX, N, T) AMCELL_OLD_AMO(AMCELL_PLAIN, N, T) AMCELL_WAITS(AMCELL_PLAIN, N, T)
#define AMCELL_FOR_FLOAT(N, T) AMCELL_EXTENDED_AMO(AMCELL_WITH_CTX, N, T) AMCELL_OLD_EXTENDED_AMO(AMCELL_PLAIN, N, T)
#define AMCELL_FOR_BITWISE(N, T) AMCELL_BITWISE_AMO(AMCELL_WITH_CTX, N, T)

#define AMCELL_DISTINCT_FUNCTIONS \
    AMCELL_INTEGER_TYPES(AMCELL_FOR_INTEGER) AMCELL_REAL_TYPES(AMCELL_FOR_REAL) \
    AMCELL_COMPLEX_TYPES(AMCELL_FOR_COMPLEX) AMCELL_SHORT_TYPES(AMCELL_FOR_SHORT) AMCELL_AMO_TYPES(AMCELL_FOR_AMO) \
    AMCELL_FLOAT_TYPES(AMCELL_FOR_FLOAT) AMCELL_BITWISE_TYPES(AMCELL_FOR_BITWISE)
#define AMCELL_ALIAS_FUNCTIONS \
    AMCELL_INTEGER_ALIASES(AMCELL_FOR_INTEGER) AMCELL_AMO_ALIASES(AMCELL_FOR_AMO) \
    AMCELL_BITWISE_ALIASES(AMCELL_FOR_BITWISE)

/* The functions on untyped elements of each size. */
#define AMCELL_FUNCTIONS_mem AMCELL_CONTIGUOUS(AMCELL_WITH_CTX, , mem, void) AMCELL_COLLECTIVES(AMCELL_PLAIN, , mem, void)
#define AMCELL_FUNCTIONS_8 AMCELL_SIZED(AMCELL_WITH_CTX, 8)
#define AMCELL_FUNCTIONS_16 AMCELL_SIZED(AMCELL_WITH_CTX, 16)
#define AMCELL_FUNCTIONS_32 AMCELL_SIZED(AMCELL_WITH_CTX, 32) AMCELL_OLD_COLLECTIVES(AMCELL_PLAIN, 32)
#define AMCELL_FUNCTIONS_64 AMCELL_SIZED(AMCELL_WITH_CTX, 64) AMCELL_OLD_COLLECTIVES(AMCELL_PLAIN, 64)
#define AMCELL_FUNCTIONS_128 AMCELL_SIZED(AMCELL_WITH_CTX, 128)

#define AMCELL_UNPACK(...) __VA_ARGS__

#endif
