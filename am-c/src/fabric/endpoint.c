/* An endpoint's life. */
#include "endpoint.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

static void bind_side(struct side *side, struct cq *cq, uint64_t flags) {
    side->cq = cq;
    side->implied = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
    cq->object.users++;
}

static int bind_to(struct fid *fid, struct fid *other, uint64_t flags) {
    struct endpoint *ep = object_of(fid);
    if (ep->is_enabled) return -FI_EOPBADSTATE;
    struct object *object = object_of(other);
    if (other->fclass == FI_CLASS_EQ && !ep->eq) {
        ep->eq = object;
        object->users++;
    } else if (other->fclass == FI_CLASS_AV && !ep->av) {
        ep->av = (struct av *)object;
        object->users++;
    } else if (other->fclass == FI_CLASS_CQ) {
        if (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) return -FI_EBADFLAGS;
        if ((flags & FI_TRANSMIT && ep->tx.cq) || (flags & FI_RECV && ep->rx.cq)) return -FI_EINVAL;
        if (flags & FI_TRANSMIT) bind_side(&ep->tx, (struct cq *)object, flags);
        if (flags & FI_RECV) bind_side(&ep->rx, (struct cq *)object, flags);
    } else {
        return -FI_EINVAL;
    }
    return 0;
}

static int enable(struct endpoint *ep) {
    if (!ep->av) return -FI_ENOAV;
    if ((ep->caps & FI_SEND && !ep->tx.cq) || (ep->caps & FI_RECV && !ep->rx.cq)) return -FI_ENOCQ;
    int outcome = amcell_fabric_enable(ep->port, ep->av->vector, ep->tx.cq ? ep->tx.cq->queue : NULL,
                                       ep->rx.cq ? ep->rx.cq->queue : NULL, ep->is_open_mpis);
    ep->is_enabled = !outcome;
    return outcome;
}

static int control(struct fid *fid, int command, void *argument) {
    struct endpoint *ep = object_of(fid);
    if (command == FI_ENABLE) return enable(ep);
    if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
    uint64_t *flags = argument, direction = *flags & (FI_TRANSMIT | FI_RECV);
    if (direction != FI_TRANSMIT && direction != FI_RECV) return -FI_EINVAL;
    struct side *side = direction == FI_RECV ? &ep->rx : &ep->tx;
    if (command == FI_GETOPSFLAG) {
        *flags = side->defaults;
    } else if (*flags & ~direction & ~(direction == FI_RECV ? FI_COMPLETION : SEND_FLAGS)) {
        return -FI_EBADFLAGS;
    } else {
        side->defaults = *flags & ~direction;
    }
    return 0;
}

static int close_endpoint(struct fid *fid) {
    struct endpoint *ep = object_of(fid);
    int outcome = ep->port ? amcell_fabric_close(ep->port) : 0;
    if (ep->eq) ep->eq->users--;
    if (ep->av) ep->av->object.users--;
    if (ep->tx.cq) ep->tx.cq->object.users--;
    if (ep->rx.cq) ep->rx.cq->object.users--;
    close_object(fid);
    return outcome;
}

static ssize_t cancel(struct fid *fid, void *context) {
    return amcell_fabric_cancel(((struct endpoint *)object_of(fid))->port, context);
}

static int get_option(struct fid *fid, int level, int name, void *value, size_t *length) {
    return -FI_ENOPROTOOPT;
}

static int set_option(struct fid *fid, int level, int name, const void *value, size_t length) {
    return -FI_ENOPROTOOPT;
}

static int get_name(struct fid *fid, void *bytes, size_t *room) {
    struct endpoint *ep = object_of(fid);
    bool fits = *room >= sizeof ep->name;
    if (*room) memcpy(bytes, &ep->name, fits ? sizeof ep->name : *room);
    *room = sizeof ep->name;
    return fits ? 0 : -FI_ETOOSMALL;
}

int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **result, void *context) {
    static struct fi_ops fid_ops = FID_OPS(close_endpoint, bind_to, control);
    static struct fi_ops_ep ops = {sizeof ops, cancel, get_option, set_option, NO, NO, NO, NO};
    static struct fi_ops_cm cm_ops = {sizeof cm_ops, NO, get_name, NO, NO, NO, NO, NO, NO, NO};
    static struct fi_ops_rma rma_ops = {sizeof rma_ops, NO, NO, NO, NO, NO, NO, NO, NO, NO};
    static struct fi_ops_atomic atomic_ops = {sizeof atomic_ops, NO, NO, NO, NO, NO, NO, NO, NO, NO, NO, NO, NO, NO};
    if (!info || !is_offered(info)) return -FI_EINVAL;
    int open_mpi = meet_open_mpi(info);
    if (open_mpi < 0) return -FI_ENOSYS;
    struct endpoint *ep = new_object(sizeof *ep, domain, FI_CLASS_EP, &fid_ops, context);
    if (!ep) return -FI_ENOMEM;
    if (info->src_addr) memcpy(&ep->name, info->src_addr, sizeof ep->name);
    ep->port = amcell_fabric_open(&ep->name);
    if (!ep->port) {
        close_endpoint(&ep->object.fid);
        return -FI_EIO;
    }
    ep->is_open_mpis = open_mpi;
    ep->caps = info->caps | (info->caps & (FI_SEND | FI_RECV) ? 0 : FI_SEND | FI_RECV);
    if (info->tx_attr) ep->tx.defaults = info->tx_attr->op_flags;
    if (info->rx_attr) ep->rx.defaults = info->rx_attr->op_flags;
    *result = &ep->object.ep;
    (*result)->ops = &ops;
    (*result)->cm = &cm_ops;
    (*result)->msg = &plain_message_ops;
    (*result)->tagged = &tagged_message_ops;
    (*result)->rma = &rma_ops;
    (*result)->atomic = &atomic_ops;
    return 0;
}
