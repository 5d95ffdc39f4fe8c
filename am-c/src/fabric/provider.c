/* The provider's entry point, and the objects that only hold others or do nothing: fabrics, domains, event
 * queues and memory regions. */
#include <poll.h>
#include <rdma/providers/fi_prov.h>

#include "core.h"

ssize_t unsupported(void) {
    return -FI_ENOSYS;
}

void *new_object(size_t bytes, const void *parent, size_t class, struct fi_ops *ops, void *context) {
    struct object *object = calloc(1, bytes);
    if (!object) return NULL;
    object->fid = (struct fid){class, context, ops};
    if (parent) {
        object->parent = object_of(parent);
        object->parent->users++;
    }
    return object;
}

int close_object(struct fid *fid) {
    struct object *object = object_of(fid);
    if (object->users) return -FI_EBUSY;
    if (object->parent) object->parent->users--;
    free(object);
    return 0;
}

static struct fi_ops plain_ops = FID_OPS(close_object, NO, NO);

/* No memory needs registering, and a program that does so anyway gets a region that stands for nothing. */
static int register_attr(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr) {
    if (flags) return -FI_EBADFLAGS;
    if (attr->iov_count > 1) return -FI_EINVAL;
    struct object *object = new_object(sizeof *object, domain, FI_CLASS_MR, &plain_ops, attr->context);
    if (!object) return -FI_ENOMEM;
    object->mr.key = attr->requested_key;
    *mr = &object->mr;
    return 0;
}

static int register_vector(struct fid *domain, const struct iovec *parts, size_t count, uint64_t access,
                           uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
    struct fi_mr_attr attr = {.iov_count = count, .requested_key = key, .context = context};
    return register_attr(domain, &attr, flags, mr);
}

static int register_one(struct fid *domain, const void *bytes, size_t length, uint64_t access, uint64_t offset,
                        uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
    return register_vector(domain, NULL, 1, access, offset, key, flags, mr, context);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    static struct fi_ops_domain ops = {
        offsetof(struct fi_ops_domain, query_collective), open_av, open_cq, open_endpoint, NO, NO, NO, NO, NO, NO};
    static struct fi_ops_mr mr_ops = {sizeof mr_ops, register_one, register_vector, register_attr};
    if (!is_offered(info)) return -FI_EINVAL;
    struct object *object = new_object(sizeof *object, fabric, FI_CLASS_DOMAIN, &plain_ops, context);
    if (!object) return -FI_ENOMEM;
    object->domain.ops = &ops;
    object->domain.mr = &mr_ops;
    *domain = &object->domain;
    return 0;
}

/* Every control operation ends before it returns, so an event queue stays empty. */
static ssize_t read_event(struct fid_eq *eq, uint32_t *event, void *bytes, size_t length, uint64_t flags) {
    return -FI_EAGAIN;
}

static ssize_t read_event_error(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags) {
    return -FI_EAGAIN;
}

static ssize_t await_event(struct fid_eq *eq, uint32_t *event, void *bytes, size_t length, int milliseconds,
                           uint64_t flags) {
    poll(NULL, 0, milliseconds);
    return -FI_EAGAIN;
}

static const char *explain_event(struct fid_eq *eq, int reason, const void *data, char *text, size_t room) {
    if (text) snprintf(text, room, "%s", fi_strerror(reason));
    return fi_strerror(reason);
}

static int open_eq(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context) {
    static struct fi_ops_eq ops = {sizeof ops, read_event, read_event_error, NO, await_event, explain_event};
    if (attr->flags & FI_WRITE || (attr->wait_obj > FI_WAIT_UNSPEC && attr->wait_obj != FI_WAIT_YIELD)) return -FI_ENOSYS;
    struct object *object = new_object(sizeof *object, fabric, FI_CLASS_EQ, &plain_ops, context);
    if (!object) return -FI_ENOMEM;
    object->eq.ops = &ops;
    *eq = &object->eq;
    return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    static struct fi_ops_fabric ops = {sizeof ops, open_domain, NO, open_eq, NO, NO};
    if (strcmp(attr->name, PROVIDER)) return -FI_ENODATA;
    struct object *object = new_object(sizeof *object, NULL, FI_CLASS_FABRIC, &plain_ops, context);
    if (!object) return -FI_ENOMEM;
    object->fabric.ops = &ops;
    *fabric = &object->fabric;
    return 0;
}

FI_EXT_INI {
    static struct fi_provider provider = {
        .version = FI_VERSION(VERSION_MAJOR, VERSION_MINOR),
        .fi_version = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION),
        .name = PROVIDER,
        .getinfo = get_info,
        .fabric = open_fabric,
    };
    return &provider;
}
