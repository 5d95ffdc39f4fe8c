/* Active Messages over UDP. A request runs a handler at the peer, which may send one reply. Each message
 * runs once and in order, or comes back to its sender.
 *
 * A function that acts on an endpoint takes it first, and results come back through the last arguments. Every
 * function returns AMCELL_OK or a negative code, and amcell_error() then says why. Later releases may add codes.
 * A null pointer is an error, except as `user`, or as `bytes` with a length of 0.
 *
 * Handlers run only inside calls on their endpoint, on the caller's thread.
 * An endpoint can be used by one thread at a time. */
#ifndef AMCELL_H
#define AMCELL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    AMCELL_OK = 0,
    AMCELL_INVALID = -1,      /* a null pointer, or a bad value or setting */
    AMCELL_STALE = -2,        /* a handle or token that stands for nothing any more */
    AMCELL_MISUSE = -3,       /* a call at the wrong time, such as a second reply or a poll in a handler */
    AMCELL_SYSTEM = -4,       /* the operating system has failed a call */
    AMCELL_DISCONNECTED = -5, /* the connection could not be made, or has ended */
    AMCELL_RETURNED = -6,     /* earlier requests have come back, and amcell_on_returned was not called */
    AMCELL_TOO_LARGE = -7,    /* a message of over 16 MiB */
    AMCELL_FULL = -8,         /* a handler has queued too many requests */
    AMCELL_TIMED_OUT = -9,
    AMCELL_JOB = -10,         /* the job cannot be joined, or has lost a rank */
    AMCELL_INTERNAL = -11     /* a bug in amcell */
};

/* What is known of a request that has come back. Only the first is surely safe to send again. */
enum { AMCELL_NOT_RUN = 1, AMCELL_MAY_HAVE_RUN = 2, AMCELL_RAN = 3 };

/* Handles. Each kind is a type of its own, so that the compiler notices swapped arguments. Compare two by their
 * `id`, which is never 0 or used twice. A handle that is out of date gives AMCELL_STALE. */
typedef struct amcell_endpoint { uint64_t id; } amcell_endpoint;
typedef struct amcell_peer { uint64_t id; } amcell_peer;
typedef struct amcell_token { uint64_t id; } amcell_token;

/* What a handler is given. It is valid until the handler returns. Later releases may add fields at the end. */
typedef struct amcell_message {
    amcell_endpoint endpoint;
    amcell_peer peer;
    amcell_token token; /* for amcell_reply */
    const void *bytes;  /* not aligned */
    size_t length;
    uint32_t handler;
    int outcome;        /* of a returned request */
    const char *why;    /* why a request has come back or a peer has gone, and otherwise null */
} amcell_message;

/* A handler. It can call amcell_reply, and amcell_request on its own endpoint. It must return normally: it must
 * not throw or call longjmp. */
typedef void (*amcell_function)(const amcell_message *message, void *user);

/* The message of this thread's last error. It is valid until the next one. */
const char *amcell_error(void);

/* Makes an endpoint. Give it handlers and perhaps a key, and then bind it or join a job. */
int amcell_create(amcell_endpoint *endpoint);

/* Messages name their handler by a number, which can be any. This gives the number for a name, as
 * RequestId::named and ReplyId::named do in Rust. */
int amcell_handler_named(const char *name, uint32_t *handler);
/* Sets the function that runs for each request, or each reply, that names `handler`. */
int amcell_on_request(amcell_endpoint endpoint, uint32_t handler, amcell_function function, void *user);
int amcell_on_reply(amcell_endpoint endpoint, uint32_t handler, amcell_function function, void *user);
/* Sets the function that gets each request of this endpoint that has failed and come back. */
int amcell_on_returned(amcell_endpoint endpoint, amcell_function function, void *user);
/* Sets the function that is told of each peer whose connection has ended. */
int amcell_on_disconnected(amcell_endpoint endpoint, amcell_function function, void *user);

/* By default, traffic that leaves the host is encrypted. With 1 all traffic is, and with 0 only that to a peer which
 * asks for it. Without a key, encryption stops a listener but not an impostor. */
int amcell_set_encrypt(amcell_endpoint endpoint, int encrypt);
/* Makes the endpoint talk only to holders of a key: 32 random bytes, or a file from `amcell keygen`. Traffic is
 * then authenticated, and `encrypt` is as for amcell_set_encrypt. */
int amcell_set_key(amcell_endpoint endpoint, const void *key, size_t length, int encrypt);
int amcell_load_key(amcell_endpoint endpoint, const char *path, int encrypt);

/* An address is "HOST:PORT". Port 0 picks a free one, which amcell_port tells. */
int amcell_bind(amcell_endpoint endpoint, const char *address);
int amcell_port(amcell_endpoint endpoint, int *port);
int amcell_connect(amcell_endpoint endpoint, const char *address, amcell_peer *peer);

/* Sends a copy of the bytes, and polls while the peer has no room. In a handler it only queues them. */
int amcell_request(amcell_endpoint endpoint, amcell_peer peer, uint32_t handler, const void *bytes, size_t length);
/* In the handler of a request: sends its one reply, when the handler returns. */
int amcell_reply(amcell_token token, uint32_t handler, const void *bytes, size_t length);

/* Runs the handlers for what has arrived, and never blocks. */
int amcell_poll(amcell_endpoint endpoint);
/* Polls until at least one function has run, or gives AMCELL_TIMED_OUT. A negative time is no limit. The functions
 * for returned requests and lost peers count, so a loop that waits for a reply must also end after those. */
int amcell_wait(amcell_endpoint endpoint, int milliseconds);
/* Polls until all requests to the peer have run, and their replies have run here. */
int amcell_wait_handled(amcell_endpoint endpoint, amcell_peer peer);
/* Ends a connection, once both sides have handled all that was sent. */
int amcell_close(amcell_endpoint endpoint, amcell_peer peer);

/* In place of amcell_bind: joins the job that a launcher has started. If that fails, the endpoint is gone. */
int amcell_join(amcell_endpoint endpoint, int *rank, int *size);
/* The connection to a rank of the job, which can be this one. */
int amcell_rank_peer(amcell_endpoint endpoint, int rank, amcell_peer *peer);
/* All ranks call this. It returns when every request of every rank has been handled. */
int amcell_quiesce(amcell_endpoint endpoint);

/* Frees the endpoint, and fails if a request has not reached its peer, or has come back unread. It runs no handler,
 * so call amcell_close first to learn whether all requests have run.
 * In a job, all ranks call this, and it quiesces first. */
int amcell_destroy(amcell_endpoint endpoint);

#ifdef __cplusplus
}
#endif
#endif
