/* The profiling interface. A program can define any function of shmem.h itself, and reach the library's own
 * version under the same name with a p before it. */
#ifndef AMCELL_PSHMEM_H
#define AMCELL_PSHMEM_H

#include "shmem.h"

#define AMCELL_NAME(name) p##name
#include "amcell-internal/shmem-functions.h"

#endif
