/* The many forms of sending and receiving, which all become a `struct request`. */
#include "endpoint.h"

static struct endpoint *endpoint_of(struct fid_ep *ep) {
    return object_of(ep);
}

static ssize_t start_send(struct fid_ep *fid, struct request request) {
    struct endpoint *ep = endpoint_of(fid);
    if (!ep->is_enabled) return -FI_EOPBADSTATE;
    if (!ep->tx.cq) return -FI_ENOCQ;
    if (request.length > (request.flags & FI_INJECT ? MAX_INJECT_BYTES : MAX_MESSAGE_BYTES)) return -FI_EMSGSIZE;
    if (request.length && !request.bytes) return -FI_EINVAL;
    return amcell_fabric_send(ep->port, &request);
}

static ssize_t start_receive(struct fid_ep *fid, struct request request) {
    struct endpoint *ep = endpoint_of(fid);
    if (!ep->is_enabled) return -FI_EOPBADSTATE;
    if (!ep->rx.cq) return -FI_ENOCQ;
    if (request.flags & (FI_PEEK | FI_DISCARD)) request.length = 0;
    if (request.length > MAX_MESSAGE_BYTES) return -FI_EMSGSIZE;
    if (request.length && !request.bytes) return -FI_EINVAL;
    if (!(ep->caps & FI_DIRECTED_RECV)) request.address = FI_ADDR_UNSPEC;
    request.flags |= ep->rx.implied;
    return amcell_fabric_receive(ep->port, &request);
}

/* `kind` is FI_MSG or FI_TAGGED, and perhaps FI_REMOTE_CQ_DATA. */
static ssize_t send_one(struct fid_ep *ep, const void *bytes, size_t length, fi_addr_t to, uint64_t tag, uint64_t data,
                        uint64_t kind, void *context) {
    const struct side *tx = &endpoint_of(ep)->tx;
    return start_send(ep, (struct request){bytes, length, to, tag, 0, data, kind | tx->defaults | tx->implied, context});
}

static ssize_t inject_one(struct fid_ep *ep, const void *bytes, size_t length, fi_addr_t to, uint64_t tag, uint64_t data,
                          uint64_t kind) {
    return start_send(ep, (struct request){bytes, length, to, tag, 0, data, kind | FI_INJECT, NULL});
}

/* `flags` have the kind too. */
static struct request request_of(const struct fi_msg_tagged *message, uint64_t flags) {
    struct iovec part = message->iov_count ? message->msg_iov[0] : (struct iovec){0};
    uint64_t data = flags & FI_REMOTE_CQ_DATA ? message->data : 0;
    return (struct request){part.iov_base, part.iov_len, message->addr, message->tag, message->ignore, data, flags,
                            message->context};
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t kind, uint64_t flags) {
    if (flags & ~(SEND_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE | FI_SEND | kind)) return -FI_EBADFLAGS;
    if (message->iov_count > 1) return -FI_EINVAL;
    return start_send(ep, request_of(message, kind | flags | endpoint_of(ep)->tx.implied));
}

static ssize_t receive_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t kind, uint64_t flags) {
    uint64_t peeks = kind == FI_TAGGED ? FI_PEEK | FI_CLAIM | FI_DISCARD : 0;
    if (flags & ~(FI_COMPLETION | FI_MORE | FI_RECV | kind | peeks) || (flags & peeks) == FI_DISCARD) return -FI_EBADFLAGS;
    if (message->iov_count > 1 || (flags & FI_CLAIM && !message->context)) return -FI_EINVAL;
    return start_receive(ep, request_of(message, kind | flags));
}

static ssize_t tagged_recv(struct fid_ep *ep, void *bytes, size_t length, void *desc, fi_addr_t from, uint64_t tag,
                           uint64_t ignored, void *context) {
    uint64_t flags = FI_TAGGED | endpoint_of(ep)->rx.defaults;
    return start_receive(ep, (struct request){bytes, length, from, tag, ignored, 0, flags, context});
}

static ssize_t tagged_recvv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count, fi_addr_t from,
                            uint64_t tag, uint64_t ignored, void *context) {
    struct fi_msg_tagged message = {parts, desc, count, from, tag, ignored, context, 0};
    return receive_message(ep, &message, FI_TAGGED, endpoint_of(ep)->rx.defaults);
}

static ssize_t tagged_recvmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    return receive_message(ep, message, FI_TAGGED, flags);
}

static ssize_t tagged_send(struct fid_ep *ep, const void *bytes, size_t length, void *desc, fi_addr_t to, uint64_t tag,
                           void *context) {
    return send_one(ep, bytes, length, to, tag, 0, FI_TAGGED, context);
}

static ssize_t tagged_sendv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count, fi_addr_t to,
                            uint64_t tag, void *context) {
    struct fi_msg_tagged message = {parts, desc, count, to, tag, 0, context, 0};
    return send_message(ep, &message, FI_TAGGED, endpoint_of(ep)->tx.defaults);
}

static ssize_t tagged_sendmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    return send_message(ep, message, FI_TAGGED, flags);
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *bytes, size_t length, fi_addr_t to, uint64_t tag) {
    return inject_one(ep, bytes, length, to, tag, 0, FI_TAGGED);
}

static ssize_t tagged_senddata(struct fid_ep *ep, const void *bytes, size_t length, void *desc, uint64_t data,
                               fi_addr_t to, uint64_t tag, void *context) {
    return send_one(ep, bytes, length, to, tag, data, FI_TAGGED | FI_REMOTE_CQ_DATA, context);
}

static ssize_t tagged_injectdata(struct fid_ep *ep, const void *bytes, size_t length, uint64_t data, fi_addr_t to,
                                 uint64_t tag) {
    return inject_one(ep, bytes, length, to, tag, data, FI_TAGGED | FI_REMOTE_CQ_DATA);
}

struct fi_ops_tagged tagged_message_ops = {
    sizeof tagged_message_ops, tagged_recv,   tagged_recvv,    tagged_recvmsg,    tagged_send, tagged_sendv,
    tagged_sendmsg,            tagged_inject, tagged_senddata, tagged_injectdata,
};

/* A plain message is one with the tag 0, in a group of its own. */
static struct fi_msg_tagged with_no_tag(const struct fi_msg *message) {
    return (struct fi_msg_tagged){
        message->msg_iov, message->desc, message->iov_count, message->addr, 0, 0, message->context, message->data};
}

static ssize_t plain_recv(struct fid_ep *ep, void *bytes, size_t length, void *desc, fi_addr_t from, void *context) {
    uint64_t flags = FI_MSG | endpoint_of(ep)->rx.defaults;
    return start_receive(ep, (struct request){bytes, length, from, 0, 0, 0, flags, context});
}

static ssize_t plain_recvmsg(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    struct fi_msg_tagged tagged = with_no_tag(message);
    return receive_message(ep, &tagged, FI_MSG, flags);
}

static ssize_t plain_recvv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count, fi_addr_t from,
                           void *context) {
    return plain_recvmsg(ep, &(struct fi_msg){parts, desc, count, from, context, 0}, endpoint_of(ep)->rx.defaults);
}

static ssize_t plain_send(struct fid_ep *ep, const void *bytes, size_t length, void *desc, fi_addr_t to, void *context) {
    return send_one(ep, bytes, length, to, 0, 0, FI_MSG, context);
}

static ssize_t plain_sendmsg(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    struct fi_msg_tagged tagged = with_no_tag(message);
    return send_message(ep, &tagged, FI_MSG, flags);
}

static ssize_t plain_sendv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count, fi_addr_t to,
                           void *context) {
    return plain_sendmsg(ep, &(struct fi_msg){parts, desc, count, to, context, 0}, endpoint_of(ep)->tx.defaults);
}

static ssize_t plain_inject(struct fid_ep *ep, const void *bytes, size_t length, fi_addr_t to) {
    return inject_one(ep, bytes, length, to, 0, 0, FI_MSG);
}

static ssize_t plain_senddata(struct fid_ep *ep, const void *bytes, size_t length, void *desc, uint64_t data,
                              fi_addr_t to, void *context) {
    return send_one(ep, bytes, length, to, 0, data, FI_MSG | FI_REMOTE_CQ_DATA, context);
}

static ssize_t plain_injectdata(struct fid_ep *ep, const void *bytes, size_t length, uint64_t data, fi_addr_t to) {
    return inject_one(ep, bytes, length, to, 0, data, FI_MSG | FI_REMOTE_CQ_DATA);
}

struct fi_ops_msg plain_message_ops = {
    sizeof plain_message_ops, plain_recv,   plain_recvv,    plain_recvmsg,    plain_send, plain_sendv,
    plain_sendmsg,            plain_inject, plain_senddata, plain_injectdata,
};
