/* The standard asks for this header, which is for extensions. There are none. */
#include "shmem.h"
