/* What the C files of the libfabric provider share, and what they call in Rust. A function that returns
 * ssize_t gives a negative code of libfabric's if it fails. */
#ifndef AMCELL_FABRIC_CORE_H
#define AMCELL_FABRIC_CORE_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PROVIDER "amcell"
#define MAX_INJECT_BYTES (16 << 10)
#define MAX_MESSAGE_BYTES (SIZE_MAX / 2)
#define SEND_FLAGS \
    (FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)

struct name {
    char bytes[64];
};

struct request {
    const void *bytes;
    size_t length;
    fi_addr_t address;
    uint64_t tag, ignored, data, flags;
    void *context;
};

struct vector *amcell_fabric_open_vector(void);
void amcell_fabric_close_vector(struct vector *);
ssize_t amcell_fabric_insert(struct vector *, const struct name *);
ssize_t amcell_fabric_remove(struct vector *, fi_addr_t);
ssize_t amcell_fabric_look_up(struct vector *, fi_addr_t, struct name *);
ssize_t amcell_fabric_show(const struct name *, char *text, size_t room);

struct queue *amcell_fabric_open_queue(void);
void amcell_fabric_close_queue(struct queue *);
ssize_t amcell_fabric_read(struct queue *, void *entries, size_t size, size_t count, int milliseconds);
ssize_t amcell_fabric_read_error(struct queue *, struct fi_cq_err_entry *);
void amcell_fabric_signal(struct queue *);
const char *amcell_fabric_reason(int reason);

ssize_t amcell_fabric_source(const char *node, const char *service, struct name *);
struct port *amcell_fabric_open(struct name *);
ssize_t amcell_fabric_enable(struct port *, struct vector *, struct queue *sends, struct queue *receives,
                             bool is_open_mpis);
ssize_t amcell_fabric_close(struct port *);
ssize_t amcell_fabric_send(struct port *, const struct request *);
ssize_t amcell_fabric_receive(struct port *, const struct request *);
ssize_t amcell_fabric_cancel(struct port *, void *context);

/* Every object starts with one of these, as it cannot be closed while others use it. */
struct object {
    atomic_int users;
    struct object *parent;
    union {
        struct fid fid;
        struct fid_fabric fabric;
        struct fid_domain domain;
        struct fid_eq eq;
        struct fid_mr mr;
        struct fid_av av;
        struct fid_cq cq;
        struct fid_ep ep;
    };
};

struct av {
    struct object object;
    struct vector *vector;
};

struct cq {
    struct object object;
    struct queue *queue;
    size_t entry_bytes;
    bool can_wait;
};

/* The object that starts with any of libfabric's structures. */
static inline void *object_of(const void *fid) {
    return (char *)fid - offsetof(struct object, fid);
}

/* Returns zeroed memory of `bytes` that starts with an object, or null. */
void *new_object(size_t bytes, const void *parent, size_t class, struct fi_ops *, void *context);
int close_object(struct fid *);

/* What each table has for a call that is not supported. */
ssize_t unsupported(void);
#define NO ((void *)unsupported)
#define FID_OPS(close, bind, control) {sizeof(struct fi_ops), close, bind, control, NO, NO, NO}

int get_info(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
             struct fi_info **);
bool is_offered(const struct fi_info *);
int open_av(struct fid_domain *, struct fi_av_attr *, struct fid_av **, void *context);
int open_cq(struct fid_domain *, struct fi_cq_attr *, struct fid_cq **, void *context);
int open_endpoint(struct fid_domain *, struct fi_info *, struct fid_ep **, void *context);

/* Returns 1 if an endpoint for `info` is Open MPI 4's, 0 if not, and -1 if it is an Open MPI's that cannot be mended.
 * Its table is filled only after it has opened its endpoint, so it is mended when it inserts its first addresses. */
int meet_open_mpi(const struct fi_info *info);
void mend_open_mpi(void);

#endif
