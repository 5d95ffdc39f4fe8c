/* Shared pages. With an argument, it ends in the way that this names. */
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <shmemx.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { EACH = 1 << 18, THREADS = 3, TURNS = 10 };

struct node {
    struct node *next;
    long value;
};

static void pointers_lead_to_the_same_place_everywhere(void) {
    struct node *nodes = shmemx_shared_malloc(pes * sizeof *nodes);
    CHECK(!nodes[me].next && !nodes[me].value);
    nodes[me] = (struct node){me ? nodes + previous : NULL, me + 1};
    shmem_sync_all();
    long sum = 0;
    for (struct node *node = nodes + pes - 1; node; node = node->next) sum += node->value;
    CHECK(sum == pes * (pes + 1) / 2);
    shmemx_shared_free(nodes);
    shmemx_shared_free(NULL);
    CHECK(!shmemx_shared_malloc(0) && !shmemx_shared_malloc((size_t)1 << 55));
}

static char *bytes;

/* Neighbouring bytes belong to different threads and PEs. The last ones are a count under a lock. */
static void *write_and_count(void *number) {
    static long lock;
    static pthread_mutex_t own = PTHREAD_MUTEX_INITIALIZER;
    long writer = (long)number * pes + me, *count = (long *)(bytes + EACH * pes);
    for (long turn = 0; turn < TURNS; turn++) {
        for (long at = writer + turn * THREADS * pes; at < EACH * pes; at += TURNS * THREADS * pes) bytes[at] = at % 101;
        pthread_mutex_lock(&own);
        if (turn % 2) shmem_set_lock(&lock);
        else while (shmem_test_lock(&lock)) {}
        ++*count;
        shmem_clear_lock(&lock);
        pthread_mutex_unlock(&own);
    }
    return NULL;
}

static void threads_lose_no_byte(void) {
    pthread_t threads[THREADS];
    for (long number = 0; number < THREADS; number++) CHECK(!pthread_create(threads + number, NULL, write_and_count, (void *)number));
    for (int number = 0; number < THREADS; number++) CHECK(!pthread_join(threads[number], NULL));
    shmem_barrier_all();
    for (long at = 0; at < EACH * pes; at++) CHECK(bytes[at] == at % 101);
    CHECK(*(long *)(bytes + EACH * pes) == TURNS * THREADS * pes);
    shmem_barrier_all();
}

/* Each PE uses the next one's part, whose pages it must first fetch. */
static void the_librarys_calls_take_them(void) {
    char *symmetric = shmem_malloc(EACH), *theirs = bytes + next * EACH;
    memset(bytes + me * EACH, me + 1, EACH);
    shmem_barrier_all();
    shmem_putmem(symmetric, theirs, EACH, next);
    shmem_barrier_all();
    CHECK(symmetric[0] == me + 1 && symmetric[EACH - 1] == me + 1);
    shmem_barrier_all();
    shmem_getmem_nbi(theirs, symmetric, EACH, previous);
    shmem_barrier_all();
    CHECK(bytes[me * EACH] == (me + 2 * pes - 2) % pes + 1 && !memcmp(bytes + me * EACH, bytes + me * EACH + 1, EACH - 1));
    shmem_broadcastmem(SHMEM_TEAM_WORLD, symmetric, bytes + (pes - 1) * EACH, EACH, 0);
    CHECK(!memcmp(symmetric, bytes + (pes - 1) * EACH, EACH));
    shmem_free(symmetric);
}

static void system_calls_never_see_stale_bytes(void) {
    enum { SIZE = 20000 };
    char *theirs = bytes + next * EACH + 5, *ours = bytes + me * EACH + 5, copy[SIZE];
    int ends[2];
    CHECK(!pipe(ends));
    memcpy(copy, theirs, SIZE);
    shmem_barrier_all();
    memset(ours, 77, SIZE);
    shmem_barrier_all();
    ssize_t count = write(ends[1], theirs, SIZE);
    CHECK(count > 0 ? read(ends[0], copy, count) == count && copy[0] == 77 && copy[count - 1] == 77 : errno == EFAULT);
    shmemx_shared_prepare(copy, SIZE, 1);
    shmemx_shared_prepare(theirs, SIZE, 0);
    CHECK(write(ends[1], theirs, SIZE) == SIZE);
    shmemx_shared_prepare(theirs + SIZE, SIZE, 1);
    CHECK(read(ends[0], theirs + SIZE, SIZE) == SIZE);
    shmem_barrier_all();
    CHECK(ours[SIZE] == 77 && ours[2 * SIZE - 1] == 77);

    /* Another PE fetches a home page between the preparation and the call. */
    static int step;
    static long fetched;
    shmemx_shared_prepare(ours + 3 * SIZE, 1, 1);
    shmem_int_atomic_inc(&step, previous);
    shmem_int_wait_until(&step, SHMEM_CMP_GE, 1);
    copy[0] = *(volatile char *)(theirs + 3 * SIZE + 1);
    shmem_long_atomic_inc(&fetched, next);
    shmem_long_wait_until(&fetched, SHMEM_CMP_GE, 1);
    CHECK(write(ends[1], "x", 1) == 1 && read(ends[0], ours + 3 * SIZE, 1) == 1);
    shmem_barrier_all();
    CHECK(theirs[3 * SIZE] == 'x');
}

/* The home makes no call until the other PE has read its page. */
static void a_home_serves_while_it_computes(void) {
    static volatile long is_read;
    bytes[me * EACH + EACH / 2] = 9;
    shmem_barrier_all();
    CHECK(bytes[next * EACH + EACH / 2] == 9);
    shmem_long_atomic_set((long *)&is_read, 1, next);
    while (!is_read) {}
    shmem_barrier_all();
}

static sigjmp_buf recovery;

static void recover(int signal, siginfo_t *info, void *context) {
    (void)context;
    siglongjmp(recovery, signal == SIGSEGV && info->si_addr == (void *)8 ? 1 : 2);
}

static void fault(void) {
    char *volatile nowhere = (char *)8;
    *nowhere = 1;
}

static struct sigaction earlier;
static volatile int passes;

static void pass_on(int signal, siginfo_t *info, void *context) {
    passes++;
    earlier.sa_sigaction(signal, info, context);
}

/* Both handlers are installed after the pages have been allocated, and the second calls the one before it. */
static void the_programs_handlers_get_only_true_faults(void) {
    CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = recover, .sa_flags = SA_SIGINFO}, NULL));
    shmem_barrier_all();
    CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = pass_on, .sa_flags = SA_SIGINFO}, &earlier));
    shmem_barrier_all();
    for (volatile int round = 0; round < 2; round++) {
        switch (sigsetjmp(recovery, 1)) {
        case 0: fault(), abort();
        case 1: break;
        default: abort();
        }
        bytes[next * EACH + 100000 + round * 70000] = 1;
    }
    CHECK(passes == 2);
    signal(SIGSEGV, SIG_DFL);
    shmem_barrier_all();
}

static void *cancel_and_load(void *has_loaded) {
    pthread_cancel(pthread_self());
    *(int *)has_loaded = *(volatile char *)(bytes + next * EACH + 50000) == 5;
    pthread_testcancel();
    return NULL;
}

static void a_load_is_no_point_of_cancellation(void) {
    int has_loaded = 0;
    void *result;
    pthread_t thread;
    bytes[me * EACH + 50000] = 5;
    shmem_barrier_all();
    CHECK(!pthread_create(&thread, NULL, cancel_and_load, &has_loaded) && !pthread_join(thread, &result));
    CHECK(has_loaded && result == PTHREAD_CANCELED);
}

/* As a reporter of crashes does. */
static void restore(int signal) {
    sigaction(signal, &earlier, NULL);
}

static void a_child_has_none(void) {
    int status;
    pid_t child = fork();
    if (!child) _exit(*(volatile char *)bytes);
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static void end(const char *how) {
    if (!strcmp(how, "restore")) {
        CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_handler = restore}, &earlier));
        shmem_barrier_all();
        fault();
    }
    if (!strcmp(how, "fault")) fault();
    if (!strcmp(how, "jump")) ((void (*)(void))(bytes + next * EACH))();
    if (!strcmp(how, "put")) shmem_char_p(bytes, 1, next);
    if (!strcmp(how, "free")) shmemx_shared_free(bytes + 1);
    if (!strcmp(how, "size")) shmemx_shared_malloc(1 + me);
    if (!strcmp(how, "prepare")) shmemx_shared_prepare(bytes, (size_t)1 << 40, 0);
    exit(0);
}

int main(int count, char **arguments) {
    start();
    CHECK(!setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    pointers_lead_to_the_same_place_everywhere();
    bytes = shmemx_shared_malloc(EACH * pes + sizeof(long));
    if (count > 1) end(arguments[1]);
    threads_lose_no_byte();
    the_librarys_calls_take_them();
    system_calls_never_see_stale_bytes();
    a_home_serves_while_it_computes();
    the_programs_handlers_get_only_true_faults();
    a_load_is_no_point_of_cancellation();
    a_child_has_none();
    shmem_finalize();
}
