/* Each PE prints a line, and the last then crashes, with a large block of which it has used one word. */
#include <unistd.h>

#include "check.h"

enum { WORDS = 25 << 20 };
long *block;

int main(int argc, char **argv) {
    start();
    block = shmem_malloc(WORDS * sizeof *block);
    block[WORDS - 1] = 4200 + me;
    printf("PE %d was here\n", me);
    shmem_barrier_all();
    if (me == pes - 1 && !strcmp(argv[argc - 1], "abort")) abort();
    if (me == pes - 1 && !strcmp(argv[argc - 1], "fault")) *(volatile char *)16 = 0;
    shmem_barrier_all();
    shmem_finalize();
}
