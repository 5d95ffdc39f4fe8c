/* The libfabric provider, through libfabric's own calls. Its endpoints are in one process, or in children. */
#include <malloc.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "assertion.h"

enum { LONG = 3 << 20, PATIENCE_MS = 60000 };
static char out[LONG], in[LONG];
static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;

struct end {
    struct fid_ep *ep;
    struct fid_cq *cq;
    char name[FI_NAME_MAX];
    fi_addr_t address;
};

static fi_addr_t insert(const char *name) {
    fi_addr_t address;
    CHECK(fi_av_insert(av, name, 1, &address, 0, NULL) == 1);
    return address;
}

static struct end open_end(uint64_t selective) {
    struct end end;
    size_t length = sizeof end.name;
    struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    CHECK(!fi_cq_open(domain, &attr, &end.cq, NULL) && !fi_endpoint(domain, info, &end.ep, NULL));
    CHECK(fi_tinject(end.ep, NULL, 0, 0, 0) == -FI_EOPBADSTATE && fi_enable(end.ep) == -FI_ENOAV);
    CHECK(!fi_ep_bind(end.ep, &av->fid, 0) && fi_enable(end.ep) == -FI_ENOCQ);
    CHECK(!fi_ep_bind(end.ep, &end.cq->fid, FI_TRANSMIT | FI_RECV | selective) && !fi_enable(end.ep));
    CHECK(!fi_getname(&end.ep->fid, end.name, &length) && length == sizeof end.name);
    end.address = insert(end.name);
    return end;
}

static void close_end(struct end end) {
    CHECK(fi_close(&end.cq->fid) == -FI_EBUSY);
    CHECK(!fi_close(&end.ep->fid) && !fi_close(&end.cq->fid) && !fi_av_remove(av, &end.address, 1, 0));
}

/* The next entry, whose `err` is 0 for a success. */
static struct fi_cq_err_entry next(struct end end) {
    struct fi_cq_err_entry entry = {0};
    ssize_t count = fi_cq_sread(end.cq, &entry, 1, NULL, PATIENCE_MS);
    CHECK(count == 1 || (count == -FI_EAVAIL && fi_cq_readerr(end.cq, &entry, 0) == 1 && entry.err));
    return entry;
}

static struct fi_cq_err_entry expect(struct end end, void *context, int error) {
    struct fi_cq_err_entry entry = next(end);
    CHECK(entry.op_context == context);
    CHECK(entry.err == error);
    return entry;
}

static int is_quiet(struct end end) {
    struct fi_cq_tagged_entry entry;
    return fi_cq_sread(end.cq, &entry, 1, NULL, 20) == -FI_EAGAIN;
}

static ssize_t receive_with(struct end end, size_t length, uint64_t tag, void *context, uint64_t flags) {
    struct iovec part = {in, length};
    return fi_trecvmsg(end.ep, &(struct fi_msg_tagged){&part, NULL, 1, FI_ADDR_UNSPEC, tag, 0, context, 0}, flags);
}

static ssize_t send_with(struct end end, size_t length, fi_addr_t to, void *context, uint64_t flags) {
    struct iovec part = {out, length};
    return fi_tsendmsg(end.ep, &(struct fi_msg_tagged){&part, NULL, 1, to, 0, 0, context, 0}, flags);
}

static void await_message(struct end end, uint64_t tag) {
    do CHECK(!receive_with(end, 0, tag, NULL, FI_PEEK | FI_COMPLETION));
    while (next(end).err == FI_ENOMSG);
}

static void only_what_works_is_claimed(struct fi_info *hints) {
    struct fi_info *found;
    uint64_t others[] = {FI_RMA, FI_ATOMIC, FI_MULTI_RECV, FI_SOURCE, FI_TRIGGER, FI_FENCE, FI_HMEM};
    for (size_t index = 0; index < sizeof others / sizeof *others; index++) {
        hints->caps = FI_MSG | others[index];
        CHECK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &found) == -FI_ENODATA);
    }
    hints->caps = FI_TAGGED;
    CHECK(!fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &found) && !(found->caps & (FI_MSG | FI_DIRECTED_RECV)));
    fi_freeinfo(found);
}

static void mistakes_are_refused(struct end a) {
    CHECK(fi_write(a.ep, out, 1, NULL, a.address, 0, 0, NULL) == -FI_ENOSYS);
    CHECK(fi_tinject(a.ep, out, info->tx_attr->inject_size + 1, a.address, 0) == -FI_EMSGSIZE);
    CHECK(fi_tsend(a.ep, out, 1, NULL, 999, 0, NULL) == -FI_EINVAL);
    CHECK(fi_tsend(a.ep, NULL, 1, NULL, a.address, 0, NULL) == -FI_EINVAL);
    CHECK(send_with(a, 1, a.address, NULL, FI_FENCE) == -FI_EBADFLAGS);
    CHECK(receive_with(a, 1, 0, in, FI_CLAIM) == -FI_EINVAL);
    CHECK(fi_close(&av->fid) == -FI_EBUSY && fi_close(&domain->fid) == -FI_EBUSY);
    char name[FI_NAME_MAX] = {0};
    fi_addr_t address;
    int error;
    CHECK(!fi_av_insert(av, name, 1, &address, FI_SYNC_ERR, &error) && address == FI_ADDR_NOTAVAIL && error == FI_EINVAL);
    size_t length = sizeof name;
    CHECK(!fi_av_lookup(av, a.address, name, &length) && !memcmp(name, a.name, length));
    length = 5;
    CHECK(!strcmp(fi_av_straddr(av, a.name, name, &length), "port") && length > 5);
}

/* A receive may come first or last, and may have too little room. */
static void all_sizes_arrive_or_are_truncated(struct end a, struct end b) {
    size_t sizes[] = {0, 1, 20, 21, 1000, 16384, 16385, 65536, 65537, 600000, LONG};
    for (size_t index = 0; index < 6 * sizeof sizes / sizeof *sizes; index++) {
        size_t size = sizes[index / 6], room = (size_t[]){LONG, size / 2, 0}[index % 3], got = room < size ? room : size;
        int is_posted_first = index % 2;
        memset(in, 0, got + (got < LONG));
        if (is_posted_first) CHECK(!fi_trecv(b.ep, in, room, NULL, a.address, index, 0, in));
        CHECK(!fi_tsenddata(a.ep, out, size, NULL, ~index, b.address, index, out));
        if (!is_posted_first) {
            await_message(b, index);
            CHECK(!fi_trecv(b.ep, in, room, NULL, a.address, index, 0, in));
        }
        struct fi_cq_err_entry entry = expect(b, in, got < size ? FI_ETRUNC : 0);
        CHECK(entry.len == got && entry.olen == size - got && entry.tag == index && entry.data == ~index);
        CHECK(entry.flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA));
        CHECK(!memcmp(in, out, got) && (got == LONG || !in[got]));
        CHECK(expect(a, out, 0).flags == (FI_TAGGED | FI_SEND));
    }
}

static void receives_choose_by_kind_sender_and_mask(struct end a, struct end b) {
    CHECK(!fi_trecv(b.ep, in, 9, NULL, b.address, 0, ~0ULL, in));
    CHECK(!fi_trecv(b.ep, in, 9, NULL, FI_ADDR_UNSPEC, 0x1F, 0x0F, in + 1));
    CHECK(!fi_trecv(b.ep, in, 9, NULL, a.address, 0x12, 0, in + 2));
    CHECK(!fi_recv(b.ep, in, 9, NULL, FI_ADDR_UNSPEC, in + 3));
    CHECK(!fi_tinject(a.ep, out, 1, b.address, 0) && !fi_inject(a.ep, out, 2, b.address));
    CHECK(!fi_tinject(a.ep, out, 3, b.address, 0x12) && !fi_tinject(a.ep, out, 4, b.address, 0x12));
    struct fi_cq_err_entry plain = expect(b, in + 3, 0);
    CHECK(plain.len == 2 && plain.flags == (FI_MSG | FI_RECV));
    CHECK(expect(b, in + 1, 0).len == 3 && expect(b, in + 2, 0).len == 4);
    CHECK(!fi_tinject(b.ep, out, 5, b.address, 7) && !fi_tinject(b.ep, out, 6, b.address, 7));
    CHECK(!receive_with(b, 0, 7, out, FI_PEEK | FI_DISCARD) && expect(b, in, 0).len == 5 && expect(b, out, 0).len == 6);
    CHECK(!fi_trecv(b.ep, in, 9, NULL, a.address, 0, 0, in) && expect(b, in, 0).len == 1 && is_quiet(a));
}

static void messages_are_claimed_or_discarded_and_receives_cancelled(struct end a, struct end b) {
    struct fi_context claim, discard;
    CHECK(!receive_with(b, 0, 0, in, FI_PEEK) && expect(b, in, FI_ENOMSG).err);
    for (size_t size = 10; size < LONG; size *= 100000) {
        for (size_t more = 0; more < 4; more++) CHECK(!fi_tsend(a.ep, out, size + more, NULL, b.address, more / 3, out));
        await_message(b, 1);
        CHECK(!receive_with(b, 0, 0, &claim, FI_PEEK | FI_CLAIM) && expect(b, &claim, 0).len == size);
        CHECK(!receive_with(b, 0, 0, &discard, FI_PEEK | FI_CLAIM) && expect(b, &discard, 0).len == size + 1);
        CHECK(!receive_with(b, LONG, 0, in, 0) && expect(b, in, 0).len == size + 2);
        CHECK(!receive_with(b, 0, 1, in, FI_PEEK | FI_DISCARD) && expect(b, in, 0).len == size + 3);
        CHECK(!receive_with(b, 0, 0, &discard, FI_CLAIM | FI_DISCARD) && !expect(b, &discard, 0).err);
        memset(in, 0, size);
        CHECK(!receive_with(b, LONG, 0, &claim, FI_CLAIM) && expect(b, &claim, 0).len == size && !memcmp(in, out, size));
        for (int sent = 0; sent < 4; sent++) expect(a, out, 0);
    }
    enum { MANY = 200000 };
    for (int index = 0; index < MANY; index++) CHECK(!fi_trecv(b.ep, in, 1, NULL, FI_ADDR_UNSPEC, index, 0, in + index));
    for (int index = MANY; index-- > 0;) CHECK(!fi_cancel(&b.ep->fid, in + index) && expect(b, in + index, FI_ECANCELED).err);
    CHECK(!fi_cancel(&b.ep->fid, in) && is_quiet(b));
}

static void completions_come_as_asked(struct end b) {
    struct end a = open_end(FI_SELECTIVE_COMPLETION);
    CHECK(!send_with(a, 1, b.address, out, 0) && is_quiet(a));
    CHECK(!send_with(a, 2, b.address, out, FI_COMPLETION | FI_DELIVERY_COMPLETE) && !expect(a, out, 0).err);
    CHECK(!send_with(a, 3, b.address, out, FI_COMPLETION | FI_MATCH_COMPLETE | FI_INJECT) && is_quiet(a));
    out[0] ^= 1;
    for (size_t size = 1; size <= 3; size++) CHECK(!receive_with(b, 9, 0, in, 0) && expect(b, in, 0).len == size);
    out[0] ^= 1;
    CHECK(in[0] == out[0] && !expect(a, out, 0).err);
    close_end(a);
}

static size_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* Nobody receives until the sender is refused. All then arrive, in order. */
static void a_flood_takes_bounded_memory(struct end a, struct end b, size_t size) {
    size_t before = heap_bytes();
    uint64_t sent = 0;
    while (!fi_tinjectdata(a.ep, out, size, sent, b.address, 0)) CHECK(++sent < 100000);
    CHECK(sent > 10000 && heap_bytes() < before + (300 << 20));
    for (uint64_t count = 0; count < sent; count++) CHECK(!receive_with(b, size, 0, in, 0) && expect(b, in, 0).data == count);
    CHECK(!memcmp(in, out, size) && is_quiet(a));
}

static void receives_leave_room_for_sends(struct end b) {
    struct end a = open_end(0);
    for (size_t count = 0; count < info->rx_attr->size; count++) CHECK(!receive_with(a, 1, 0, in, 0));
    CHECK(receive_with(a, 1, 0, in, 0) == -FI_EAGAIN);
    CHECK(!fi_tinject(a.ep, out, 1, b.address, 0) && !receive_with(b, 1, 0, in, 0) && expect(b, in, 0).len == 1);
    close_end(a);
}

/* The receiver makes no call until the sender has finished. */
static void messages_move_with_no_call(struct end a, struct end b) {
    memset(in, 0, LONG);
    CHECK(!receive_with(b, LONG, 0, in, 0) && !send_with(a, LONG, b.address, out, 0) && !expect(a, out, 0).err);
    CHECK(expect(b, in, 0).len == LONG && !memcmp(in, out, LONG));
}

enum { THREADS = 4, EACH = 3000 };

static void *send_and_receive(void *ends) {
    struct end *a = ends, *b = a + 1;
    static _Atomic uint64_t tags;
    uint64_t tag = tags++, sum = 0;
    for (uint64_t count = 0; count < EACH; count++) {
        CHECK(!fi_tinjectdata(a->ep, out, 8, count, b->address, tag) && !fi_trecv(b->ep, in + 8 * tag, 8, NULL, a->address, tag, 0, in));
        sum += expect(*b, in, 0).data;
    }
    return (void *)sum;
}

static void *wait_for_signal(void *end) {
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(((struct end *)end)->cq, &entry, 1, NULL, -1) == -FI_EAGAIN);
    return NULL;
}

static void threads_share_everything(struct end a, struct end b) {
    pthread_t threads[THREADS];
    struct end ends[] = {a, b};
    uint64_t total = 0;
    for (int index = 0; index < THREADS; index++) CHECK(!pthread_create(threads + index, NULL, send_and_receive, ends));
    for (int index = 0; index < THREADS; index++) {
        void *sum;
        CHECK(!pthread_join(threads[index], &sum));
        total += (uint64_t)sum;
    }
    CHECK(total == (uint64_t)THREADS * EACH * (EACH - 1) / 2);
    CHECK(!pthread_create(threads, NULL, wait_for_signal, &a) && !fi_cq_signal(a.cq) && !pthread_join(threads[0], NULL));
    for (int index = 0; index < 2; index++) CHECK(!pthread_create(threads + index, NULL, wait_for_signal, &a));
    usleep(500000);
    CHECK(!fi_cq_signal(a.cq) && !pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
}

static void a_wrong_secret_is_refused(struct end b) {
    struct end a = open_end(0);
    b.name[12] ^= 1;
    CHECK(!send_with(a, 1, insert(b.name), out, FI_DELIVERY_COMPLETE));
    struct fi_cq_err_entry entry = expect(a, out, FI_ECONNREFUSED);
    CHECK(strstr(fi_cq_strerror(a.cq, entry.prov_errno, entry.err_data, NULL, 0), "wrong key"));
    /* An inject has no completion, so its failure gets an entry of its own. */
    b.name[12] ^= 3;
    CHECK(!fi_tinject(a.ep, out, 1, insert(b.name), 0) && expect(a, NULL, FI_ECONNREFUSED).err);
    CHECK(!receive_with(b, 0, 0, in, FI_PEEK) && expect(b, in, FI_ENOMSG).err);
    close_end(a);
}

/* What a child does: it gives its name, injects what it is asked to, and closes or waits to be killed. */
static void be_child(int messages, const char *parent) {
    struct end end = open_end(0);
    CHECK(write(STDOUT_FILENO, end.name, sizeof end.name) == sizeof end.name);
    fi_addr_t to = insert(parent);
    for (int count = 0; count < messages; count++) CHECK(!fi_tinjectdata(end.ep, out, 10000, count, to, 0));
    if (!messages) pause();
    close_end(end);
    exit(0);
}

static pid_t start_child(char *program, char *messages, struct end parent, fi_addr_t *address) {
    int down[2], up[2];
    CHECK(!pipe(down) && !pipe(up) && write(down[1], parent.name, FI_NAME_MAX) == FI_NAME_MAX);
    pid_t child = fork();
    if (!child) {
        CHECK(dup2(down[0], STDIN_FILENO) >= 0 && dup2(up[1], STDOUT_FILENO) >= 0);
        CHECK(execl(program, program, messages, NULL) >= 0);
    }
    char name[FI_NAME_MAX];
    CHECK(read(up[0], name, sizeof name) == sizeof name);
    *address = insert(name);
    return child;
}

static void a_peer_that_closes_loses_nothing(char *program, struct end a) {
    fi_addr_t address;
    pid_t child = start_child(program, "500", a, &address);
    usleep(200000);
    for (uint64_t count = 0; count < 500; count++) CHECK(!fi_trecv(a.ep, in, LONG, NULL, address, 0, 0, in) && expect(a, in, 0).data == count);
    CHECK(!fi_trecv(a.ep, in, LONG, NULL, address, 0, 0, in) && expect(a, in, FI_ECONNRESET).err);
    int status;
    CHECK(waitpid(child, &status, 0) == child && !status);
}

static void a_killed_peer_fails_its_operations(char *program, struct end a) {
    fi_addr_t address;
    pid_t child = start_child(program, "0", a, &address);
    CHECK(!send_with(a, 1, address, out, FI_TRANSMIT_COMPLETE) && !expect(a, out, 0).err);
    CHECK(!fi_trecv(a.ep, in, 1, NULL, address, 0, 0, in) && !fi_trecv(a.ep, in, 1, NULL, FI_ADDR_UNSPEC, 0, 0, in + 1));
    CHECK(!send_with(a, LONG, address, out, 0) && is_quiet(a));
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    struct fi_cq_err_entry first = next(a), second = next(a);
    CHECK(first.err && second.err && (first.op_context == in ? second : first).op_context == out);
    CHECK((first.op_context == out ? second : first).op_context == in);
    CHECK(fi_tinject(a.ep, out, 1, address, 0) == -first.err);
    CHECK(!send_with(a, 1, address, out, 0) && expect(a, out, first.err).err);
    CHECK(!fi_tinject(a.ep, out, 1, a.address, 0) && expect(a, in + 1, 0).len == 1);
}

int main(int count, char **arguments) {
    for (size_t index = 0; index < LONG; index++) out[index] = 1 + index % 251;
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("amcell");
    CHECK(!fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info));
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    if (count > 1) {
        char parent[FI_NAME_MAX];
        CHECK(read(STDIN_FILENO, parent, sizeof parent) == sizeof parent);
        be_child(atoi(arguments[1]), parent);
    }
    struct end a = open_end(0), b = open_end(0);
    only_what_works_is_claimed(hints);
    mistakes_are_refused(a);
    all_sizes_arrive_or_are_truncated(a, b);
    all_sizes_arrive_or_are_truncated(b, a);
    receives_choose_by_kind_sender_and_mask(a, b);
    messages_are_claimed_or_discarded_and_receives_cancelled(a, b);
    completions_come_as_asked(b);
    a_flood_takes_bounded_memory(a, b, 8);
    a_flood_takes_bounded_memory(a, b, info->tx_attr->inject_size);
    receives_leave_room_for_sends(b);
    messages_move_with_no_call(a, b);
    threads_share_everything(a, b);
    a_wrong_secret_is_refused(b);
    a_peer_that_closes_loses_nothing(arguments[0], a);
    a_killed_peer_fails_its_operations(arguments[0], a);
    close_end(a);
    close_end(b);
    CHECK(!fi_close(&av->fid) && !fi_close(&domain->fid) && !fi_close(&fabric->fid));
    fi_freeinfo(info);
    fi_freeinfo(hints);
    return 0;
}
