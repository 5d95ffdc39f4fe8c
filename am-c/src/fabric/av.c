/* Address vectors. A map is a table too, as its numbers can be any. */
#include "core.h"

static struct vector *vector_of(struct fid_av *av) {
    return ((struct av *)object_of(av))->vector;
}

static int insert(struct fid_av *av, const void *names, size_t count, fi_addr_t *addresses, uint64_t flags,
                  void *context) {
    if (flags & ~(FI_MORE | FI_SYNC_ERR)) return -FI_EBADFLAGS;
    if ((count && !names) || (flags & FI_SYNC_ERR && !context)) return -FI_EINVAL;
    mend_open_mpi();
    int inserted = 0;
    for (size_t index = 0; index < count; index++) {
        ssize_t address = amcell_fabric_insert(vector_of(av), (const struct name *)names + index);
        inserted += address >= 0;
        if (addresses) addresses[index] = address >= 0 ? (fi_addr_t)address : FI_ADDR_NOTAVAIL;
        if (flags & FI_SYNC_ERR) ((int *)context)[index] = address >= 0 ? 0 : -address;
    }
    return inserted;
}

static int remove_all(struct fid_av *av, fi_addr_t *addresses, size_t count, uint64_t flags) {
    if (flags) return -FI_EBADFLAGS;
    int outcome = 0;
    for (size_t index = 0; index < count; index++) {
        if (amcell_fabric_remove(vector_of(av), addresses[index])) outcome = -FI_EINVAL;
    }
    return outcome;
}

static int look_up(struct fid_av *av, fi_addr_t address, void *bytes, size_t *room) {
    struct name name;
    int outcome = amcell_fabric_look_up(vector_of(av), address, &name);
    if (outcome) return outcome;
    if (*room) memcpy(bytes, &name, *room < sizeof name ? *room : sizeof name);
    *room = sizeof name;
    return 0;
}

static const char *show(struct fid_av *av, const void *name, char *text, size_t *room) {
    *room = amcell_fabric_show(name, text, text ? *room : 0);
    return text;
}

static int close_av(struct fid *fid) {
    struct av *av = object_of(fid);
    if (!av->object.users) amcell_fabric_close_vector(av->vector);
    return close_object(fid);
}

int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **result, void *context) {
    static struct fi_ops fid_ops = FID_OPS(close_av, NO, NO);
    static struct fi_ops_av ops = {sizeof ops, insert, NO, NO, remove_all, look_up, show, NO};
    if (!attr || attr->type > FI_AV_TABLE) return -FI_EINVAL;
    if (attr->name || attr->rx_ctx_bits || attr->flags & ~FI_SYMMETRIC) return -FI_ENOSYS;
    struct av *av = new_object(sizeof *av, domain, FI_CLASS_AV, &fid_ops, context);
    if (!av) return -FI_ENOMEM;
    if (attr->type == FI_AV_UNSPEC) attr->type = FI_AV_TABLE;
    av->vector = amcell_fabric_open_vector();
    av->object.av.ops = &ops;
    *result = &av->object.av;
    return 0;
}
