/* An endpoint, as its life in endpoint.c and its messages in messages.c share it. */
#include "core.h"

/* The side that sends, or the one that receives. */
struct side {
    struct cq *cq;
    /* The flags of calls that take none. */
    uint64_t defaults;
    /* FI_COMPLETION, unless the queue is bound for selective completion. */
    uint64_t implied;
};

struct endpoint {
    struct object object;
    struct port *port;
    struct name name;
    uint64_t caps;
    struct av *av;
    struct object *eq;
    struct side tx, rx;
    bool is_enabled, is_open_mpis;
};

extern struct fi_ops_msg plain_message_ops;
extern struct fi_ops_tagged tagged_message_ops;
