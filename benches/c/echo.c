/* What am-c/benches/echo.rs does, in C: `echo serve` prints its port, and `echo ADDRESS` the median round trip to
 * there in nanoseconds. */
#include <amcell.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { TRIPS = 20000, BYTES = 40 };
static uint32_t echo, echoed;

static void check(int code) {
    if (code != AMCELL_OK) fprintf(stderr, "%s\n", amcell_error()), exit(1);
}

static void on_echo(const amcell_message *message, void *id) {
    check(amcell_reply(message->token, *(uint32_t *)id, message->bytes, message->length));
}

static void on_echoed(const amcell_message *message, void *into) { memcpy(into, message->bytes, BYTES); }

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static int by_value(const void *a, const void *b) { return (*(long *)a > *(long *)b) - (*(long *)a < *(long *)b); }

int main(int argc, char **argv) {
    static long times[TRIPS];
    char message[BYTES], answer[BYTES];
    amcell_endpoint endpoint;
    amcell_peer peer;
    int port;
    check(amcell_handler_named("amcell.echo", &echo) || amcell_handler_named("amcell.echoed", &echoed));
    check(amcell_create(&endpoint) || amcell_on_request(endpoint, echo, on_echo, &echoed));
    check(amcell_on_reply(endpoint, echoed, on_echoed, answer) || amcell_bind(endpoint, "127.0.0.1:0"));
    if (!strcmp(argv[argc - 1], "serve")) {
        check(amcell_port(endpoint, &port));
        printf("%d\n", port), fflush(stdout);
        for (;;) check(amcell_wait(endpoint, -1));
    }
    check(amcell_connect(endpoint, argv[argc - 1], &peer));
    for (int trip = 0; trip < TRIPS; trip++) {
        memset(message, trip, BYTES);
        long started = now();
        check(amcell_request(endpoint, peer, echo, message, BYTES) || amcell_wait_handled(endpoint, peer));
        times[trip] = now() - started;
        if (memcmp(message, answer, BYTES)) return 1;
    }
    qsort(times, TRIPS, sizeof *times, by_value);
    printf("%ld\n", times[TRIPS / 2]);
    return amcell_destroy(endpoint);
}
