/* amcell.h, in C99. As a job it passes messages round. Given the address and the key file of an `amcell serve`,
 * it talks to that Rust program. */
#include <amcell.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define IS(code, call) \
    do { \
        if ((call) != (code)) { \
            fprintf(stderr, "line %d: %s; last error: %s\n", __LINE__, #call, amcell_error()); \
            exit(1); \
        } \
    } while (0)
#define OK(call) IS(AMCELL_OK, call)

enum { HOP = 1, UNKNOWN = 2 };
static uint32_t echo, echoed;
static amcell_token last_token;
static amcell_peer next;
static char sent[100000];
static int echoes, hops, returns, departures;

static void on_echo(const amcell_message *message, void *user) {
    IS(AMCELL_MISUSE, amcell_poll(message->endpoint));
    IS(AMCELL_MISUSE, amcell_destroy(message->endpoint));
    OK(amcell_reply(message->token, echoed, message->bytes, message->length));
    IS(AMCELL_MISUSE, amcell_reply(message->token, echoed, user, 0));
    last_token = message->token;
}

static void on_echoed(const amcell_message *message, void *count) {
    IS(0, memcmp(message->bytes, sent, message->length));
    IS(AMCELL_MISUSE, amcell_reply(message->token, echoed, NULL, 0));
    *(int *)count += 1;
}

static void on_hop(const amcell_message *message, void *count) {
    char left = *(const char *)message->bytes - 1;
    *(int *)count += 1;
    if (left > 0) OK(amcell_request(message->endpoint, next, HOP, &left, 1));
}

static void on_returned(const amcell_message *message, void *count) {
    IS(1, message->handler == UNKNOWN && message->outcome == AMCELL_NOT_RUN && message->length == 3 && *message->why);
    *(int *)count += 1;
}

static void on_disconnected(const amcell_message *message, void *count) { *(int *)count += message->why != NULL; }

static amcell_endpoint create(void) {
    amcell_endpoint endpoint;
    OK(amcell_create(&endpoint));
    OK(amcell_on_request(endpoint, echo, on_echo, NULL));
    OK(amcell_on_request(endpoint, HOP, on_hop, &hops));
    OK(amcell_on_reply(endpoint, echoed, on_echoed, &echoes));
    return endpoint;
}

static void exchange(amcell_endpoint endpoint, amcell_peer peer) {
    int before = echoes;
    for (size_t length = 0; length <= sizeof sent; length = 10 * length + 1) OK(amcell_request(endpoint, peer, echo, sent, length));
    OK(amcell_wait_handled(endpoint, peer));
    IS(before + 6, echoes);
}

static void alone(void) {
    amcell_endpoint endpoint = create(), other = create();
    amcell_peer self;
    char address[32];
    int port;
    IS(AMCELL_INVALID, amcell_create(NULL));
    IS(AMCELL_INVALID, amcell_on_request(endpoint, 9, NULL, NULL));
    IS(AMCELL_INVALID, amcell_bind(endpoint, NULL));
    IS(AMCELL_MISUSE, amcell_poll(endpoint));
    IS(AMCELL_SYSTEM, amcell_load_key(endpoint, "/no/such/key", 0));
    IS(1, strstr(amcell_error(), "amcell_load_key") && strstr(amcell_error(), "/no/such/key"));
    IS(AMCELL_INVALID, amcell_set_key(endpoint, sent, 33, 1));
    OK(amcell_set_key(endpoint, sent, 32, 1));
    IS(AMCELL_INVALID, amcell_bind(endpoint, "127.0.0.1"));
    OK(amcell_on_returned(endpoint, on_returned, &returns));
    OK(amcell_on_disconnected(endpoint, on_disconnected, &departures));
    OK(amcell_bind(endpoint, "127.0.0.1:0"));
    OK(amcell_bind(other, "127.0.0.1:0"));
    IS(AMCELL_MISUSE, amcell_on_reply(endpoint, 9, on_echoed, NULL));
    IS(AMCELL_TIMED_OUT, amcell_wait(endpoint, 1));
    OK(amcell_port(endpoint, &port));
    sprintf(address, "127.0.0.1:%d", port);
    IS(AMCELL_DISCONNECTED, amcell_connect(other, address, &self));
    OK(amcell_connect(endpoint, address, &self));
    exchange(endpoint, self);
    IS(AMCELL_STALE, amcell_reply(last_token, echoed, NULL, 0));
    IS(AMCELL_STALE, amcell_request(other, self, echo, NULL, 0));
    IS(AMCELL_INVALID, amcell_request(endpoint, self, echo, NULL, 1));
    IS(AMCELL_TOO_LARGE, amcell_request(endpoint, self, echo, sent, (size_t)-1));
    OK(amcell_request(endpoint, self, UNKNOWN, "abc", 3));
    while (!returns) OK(amcell_wait(endpoint, -1));
    OK(amcell_close(endpoint, self));
    IS(1, departures > 0);
    IS(AMCELL_DISCONNECTED, amcell_request(endpoint, self, echo, NULL, 0));
    OK(amcell_destroy(endpoint));
    OK(amcell_destroy(other));
    IS(AMCELL_STALE, amcell_poll(endpoint));
    IS(AMCELL_STALE, amcell_destroy((amcell_endpoint){0}));
}

int main(int argc, char **argv) {
    int rank, size;
    for (size_t index = 0; index < sizeof sent; index++) sent[index] = index % 101;
    OK(amcell_handler_named("amcell.echo", &echo));
    OK(amcell_handler_named("amcell.echoed", &echoed));
    amcell_endpoint endpoint = create();
    if (argc == 3) {
        OK(amcell_load_key(endpoint, argv[2], 1));
        OK(amcell_bind(endpoint, "127.0.0.1:0"));
        OK(amcell_connect(endpoint, argv[1], &next));
        exchange(endpoint, next);
        OK(amcell_request(endpoint, next, UNKNOWN, NULL, 0));
        IS(AMCELL_RETURNED, amcell_wait_handled(endpoint, next));
        return amcell_destroy(endpoint);
    }
    alone();
    OK(amcell_join(endpoint, &rank, &size));
    IS(AMCELL_INVALID, amcell_rank_peer(endpoint, size, &next));
    OK(amcell_rank_peer(endpoint, (rank + 1) % size, &next));
    exchange(endpoint, next);
    OK(amcell_request(endpoint, next, HOP, "\x0a", 1));
    OK(amcell_quiesce(endpoint));
    IS(10, hops);
    return amcell_destroy(endpoint);
}
