/* amcell's extensions to OpenSHMEM. */
#ifndef AMCELL_SHMEMX_H
#define AMCELL_SHMEMX_H

#include "shmem.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates shared pages: zeroed memory with one address at every PE, any byte of which any PE reads and writes
 * directly. Barriers, syncs and locks order those accesses as they would those of threads. All PEs call this
 * together, with the same size. It returns NULL at all of them if the size is 0 or the memory cannot be had.
 * A PE that lacks something else, such as a descriptor, says what and ends the job. */
void *shmemx_shared_malloc(size_t size);

/* Frees them. All PEs call this together. NULL is ignored. */
void shmemx_shared_free(void *pages);

/* Lets a system call read a range of shared pages, and write it unless `is_written` is 0. Without this, the call may
 * fail with EFAULT. It holds until this PE's next collective or lock, and does nothing for other memory. */
void shmemx_shared_prepare(const void *start, size_t size, int is_written);

#ifdef __cplusplus
}
#endif

#endif
