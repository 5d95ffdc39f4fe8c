/* The profiling interface. A program can define any function of shmem.h itself, and reach the library's as p.... */
#ifndef AMCELL_PSHMEM_H
#define AMCELL_PSHMEM_H

#include "shmem.h"

#define AMCELL_NAME(name) p##name
#include "shmem-functions.h"

#endif
