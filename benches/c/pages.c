/* Times PE 0's use of PE 1's shared pages beside gets of the same bytes, while PE 1 waits in a barrier. Each line
 * has a name, a figure, and the one that it is compared with. */
#include <string.h>

#include "../../am-c/examples/workers.h"
#include "timing.h"

enum { PAGE = 4096, READS = 5000, SCAN = 256 << 20 };

/* Returns PE 1's half of new shared pages, which it has filled. */
static char *filled(int me, size_t bytes) {
    char *theirs = (char *)allocate(2 * bytes) + bytes;
    if (me == 1) memset(theirs, 1, bytes);
    barrier();
    return theirs;
}

/* The median microseconds of a first read of every other page, or else of a get of as much. */
static double median_read(volatile char *pages, const char *symmetric) {
    static double times[READS];
    static char into[PAGE];
    for (long index = 0; index < READS; index++) {
        double start = seconds();
        if (pages) into[0] = pages[2 * index * PAGE];
        else shmem_getmem(into, symmetric + 2 * index * PAGE, PAGE, 1);
        times[index] = seconds() - start;
        require(into[0] == 1, "the page has come");
    }
    qsort(times, READS, sizeof *times, by_value);
    return times[READS / 2] * 1e6;
}

/* The seconds for PE 0 to change a byte in each page, in order or by a large stride, and for a barrier. */
static double touch(int me, long pages, long stride) {
    char *theirs = filled(me, pages * PAGE);
    double start = seconds();
    for (long index = 0; me == 0 && index < pages; index++) theirs[index * stride % pages * PAGE]++;
    barrier();
    double time = seconds() - start;
    for (long index = 0; me == 1 && index < pages; index++) require(theirs[index * PAGE] == 2, "each change has come");
    shmemx_shared_free(theirs - pages * PAGE);
    return time;
}

static void work(int me, int workers, char **arguments) {
    require(workers == 2 && !arguments[0], "there are two PEs and no arguments");
    char *symmetric = shmem_malloc(SCAN), *theirs = filled(me, 2 * READS * PAGE);
    memset(symmetric, me, SCAN);
    barrier();
    if (me == 0) printf("first-read-us %.2f ", median_read(theirs, NULL)), printf("%.2f\n", median_read(NULL, symmetric));

    theirs = filled(me, SCAN);
    if (me == 0) {
        char *fresh = malloc(SCAN);
        double start = seconds();
        long sum = 0;
        for (long at = 0; at < SCAN; at += 64) sum += theirs[at];
        double scanned = seconds();
        shmem_getmem(symmetric, symmetric, SCAN, 1);
        double got = seconds();
        shmem_getmem(fresh, symmetric, SCAN, 1);
        printf("scan/get-to-new-memory-MB/s %.0f %.0f\n", SCAN / 1e6 / (scanned - start), SCAN / 1e6 / (seconds() - got));
        printf("scan/get-MB/s %.0f %.0f\n", SCAN / 1e6 / (scanned - start), SCAN / 1e6 / (got - scanned));
        require(sum == SCAN / 64 && symmetric[SCAN - 1] == 1 && fresh[SCAN - 1] == 1, "all has come");
        free(fresh);
    }
    shmemx_shared_free(theirs - SCAN);

    for (long stride = 1; stride < 10000; stride *= 7919) {
        /* A virtual machine can be far slower with memory that it has not used lately. */
        touch(me, 120000, 1);
        double large = touch(me, 120000, stride), small = touch(me, 12000, stride);
        if (me == 0) printf("ten-times-%s-s %.3f %.3f\n", stride == 1 ? "in-order" : "scattered", large, small);
    }
}
