/* Completion queues. */
#include "core.h"

_Static_assert(offsetof(struct fi_cq_err_entry, err_data) == 3 * 8 + 4 * sizeof(size_t) + 8, "Rust's `Entry` differs");

static ssize_t take(struct cq *cq, void *entries, size_t count, fi_addr_t *senders, int milliseconds) {
    ssize_t taken = amcell_fabric_read(cq->queue, entries, cq->entry_bytes, count, milliseconds);
    /* FI_SOURCE is not claimed. */
    for (ssize_t index = 0; senders && index < taken; index++) senders[index] = FI_ADDR_NOTAVAIL;
    return taken;
}

static ssize_t read_now(struct fid_cq *cq, void *entries, size_t count) {
    return take(object_of(cq), entries, count, NULL, 0);
}

static ssize_t read_now_from(struct fid_cq *cq, void *entries, size_t count, fi_addr_t *senders) {
    return take(object_of(cq), entries, count, senders, 0);
}

static ssize_t await_from(struct fid_cq *fid, void *entries, size_t count, fi_addr_t *senders, const void *condition,
                          int milliseconds) {
    struct cq *cq = object_of(fid);
    return cq->can_wait ? take(cq, entries, count, senders, milliseconds) : -FI_ENOSYS;
}

static ssize_t await(struct fid_cq *cq, void *entries, size_t count, const void *condition, int milliseconds) {
    return await_from(cq, entries, count, NULL, condition, milliseconds);
}

static ssize_t read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct cq *cq = object_of(fid);
    ssize_t taken = amcell_fabric_read_error(cq->queue, entry);
    if (taken < 0) return taken;
    /* The reason is all in prov_errno. */
    if (!entry->err_data_size) entry->err_data = NULL;
    entry->err_data_size = 0;
    return taken;
}

static int signal_cq(struct fid_cq *fid) {
    struct cq *cq = object_of(fid);
    if (!cq->can_wait) return -FI_ENOSYS;
    amcell_fabric_signal(cq->queue);
    return 0;
}

static const char *explain(struct fid_cq *cq, int reason, const void *data, char *text, size_t room) {
    if (text) snprintf(text, room, "%s", amcell_fabric_reason(reason));
    return amcell_fabric_reason(reason);
}

static int close_cq(struct fid *fid) {
    struct cq *cq = object_of(fid);
    if (!cq->object.users) amcell_fabric_close_queue(cq->queue);
    return close_object(fid);
}

int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **result, void *context) {
    static struct fi_ops fid_ops = FID_OPS(close_cq, NO, NO);
    static struct fi_ops_cq ops = {sizeof ops, read_now, read_now_from, read_error, await, await_from, signal_cq, explain};
    static const size_t entry_bytes[] = {
        [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
        [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };
    if (!attr || attr->format > FI_CQ_FORMAT_TAGGED) return -FI_EINVAL;
    if (attr->flags & ~FI_AFFINITY) return -FI_EBADFLAGS;
    if (attr->wait_obj > FI_WAIT_UNSPEC && attr->wait_obj != FI_WAIT_YIELD) return -FI_ENOSYS;
    struct cq *cq = new_object(sizeof *cq, domain, FI_CLASS_CQ, &fid_ops, context);
    if (!cq) return -FI_ENOMEM;
    if (attr->format == FI_CQ_FORMAT_UNSPEC) attr->format = FI_CQ_FORMAT_CONTEXT;
    cq->queue = amcell_fabric_open_queue();
    cq->entry_bytes = entry_bytes[attr->format];
    cq->can_wait = attr->wait_obj != FI_WAIT_NONE;
    cq->object.cq.ops = &ops;
    *result = &cq->object.cq;
    return 0;
}
