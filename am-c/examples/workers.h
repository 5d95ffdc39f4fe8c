/* All that differs between the two builds of each example: set-up and synchronisation.
 *
 *   oshcc -O2 -o jacobi jacobi.c -lm && oshrun -n 2 ./jacobi
 *   cc -O2 -DTHREADS=2 -pthread -o jacobi jacobi.c -lm && ./jacobi
 *
 * Each worker runs `work`. All of them call `allocate` together, and get the same zeroed memory. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { LOCKS = 64 };
static void work(int me, int workers, char **arguments);

static inline double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static inline void require(int is_so, const char *what) {
    if (!is_so) fprintf(stderr, "not so: %s\n", what), exit(1);
}

#ifdef THREADS
#include <pthread.h>

static pthread_barrier_t meeting;
static pthread_mutex_t locks[LOCKS];
static char **all_arguments;

static inline void barrier(void) { pthread_barrier_wait(&meeting); }
static inline void lock(int number) { pthread_mutex_lock(locks + number); }
static inline void unlock(int number) { pthread_mutex_unlock(locks + number); }

static inline void *allocate(size_t bytes) {
    static void *block;
    if (pthread_barrier_wait(&meeting) == PTHREAD_BARRIER_SERIAL_THREAD) block = calloc(1, bytes);
    barrier();
    require(block != NULL, "there is memory");
    return block;
}

static void *start(void *me) {
    work((long)me, THREADS, all_arguments);
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t threads[THREADS];
    all_arguments = arguments + (count > 0);
    pthread_barrier_init(&meeting, NULL, THREADS);
    for (int number = 0; number < LOCKS; number++) pthread_mutex_init(locks + number, NULL);
    for (long me = 0; me < THREADS; me++) require(!pthread_create(threads + me, NULL, start, (void *)me), "a thread starts");
    for (int me = 0; me < THREADS; me++) pthread_join(threads[me], NULL);
}

#else
#include <shmemx.h>

static long locks[LOCKS];

static inline void barrier(void) { shmem_barrier_all(); }
static inline void lock(int number) { shmem_set_lock(locks + number); }
static inline void unlock(int number) { shmem_clear_lock(locks + number); }

static inline void *allocate(size_t bytes) {
    void *block = shmemx_shared_malloc(bytes);
    require(block != NULL, "there is memory");
    return block;
}

int main(int count, char **arguments) {
    shmem_init();
    work(shmem_my_pe(), shmem_n_pes(), arguments + (count > 0));
    shmem_finalize();
}
#endif
