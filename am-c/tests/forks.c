/* A child of fork has the heap as it was at the fork, or not at all. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static long variable;
static volatile long *word;

/* Runs `body` in a child, once all PEs have changed `word` and `variable`. Returns the child's status. */
static int in_child(int (*body)(void)) {
    int ends[2], status;
    char go = 0;
    *word = variable = 1;
    shmem_barrier_all();
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        close(ends[1]);
        close(STDERR_FILENO);
        alarm(60);
        _exit(read(ends[0], &go, 1) == 1 ? body() : 9);
    }
    shmem_barrier_all();
    shmem_long_p((long *)word, 2, next);
    shmem_long_p(&variable, 2, next);
    shmem_barrier_all();
    CHECK(write(ends[1], &go, 1) == 1);
    CHECK(waitpid(child, &status, 0) == child);
    close(ends[0]);
    close(ends[1]);
    shmem_barrier_all();
    CHECK(*word == 2 && variable == 2);
    return status;
}

static int is_fault(int status) { return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV; }

static int read_variable(void) { return variable != 1 || shmem_my_pe() != me; }

static int read_heap(void) {
    /* Memory that the child asks for must not take the heap's place. */
    size_t page = sysconf(_SC_PAGESIZE);
    mmap((void *)((size_t)word / page * page), page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *word != 1;
}

static int write_heaps(void) {
    volatile long *neighbour = shmem_ptr((long *)word, next);
    if (neighbour) *neighbour = 3;
    *word = 3;
    return 0;
}

static int send_a_put(void) {
    shmem_long_p(&variable, 3, next);
    shmem_quiet();
    return 0;
}

int main(void) {
    start();
    word = shmem_malloc(sizeof *word);
    CHECK(in_child(read_variable) == 0);
    int status = in_child(read_heap);
    CHECK(status == 0 || is_fault(status));
    status = in_child(write_heaps);
    CHECK(status == 0 || is_fault(status));
    if (pes > 1) {
        status = in_child(send_a_put);
        CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 1);
    }

    /* Other programs still start, even with a command that is in the heap. */
    char *command = shmem_malloc(16), line[16];
    strcpy(command, "exit 5");
    CHECK(WEXITSTATUS(system(command)) == 5);
    strcpy(command, "echo hello");
    FILE *output = popen(command, "r");
    CHECK(output && fgets(line, sizeof line, output) && !strcmp(line, "hello\n") && pclose(output) == 0);
    shmem_finalize();
}
