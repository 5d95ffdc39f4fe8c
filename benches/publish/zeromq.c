/* The work of main.rs on ZeroMQ's PUB and SUB over TCP: `zeromq latency|rate SUBSCRIBERS`.
 *
 * The publisher is an XPUB, which is a PUB that also tells of subscriptions. It has no high-water mark, so it
 * drops nothing. The subscribers share one process, with ZeroMQ's one thread for I/O. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <zmq.h>

enum { DELIVERIES = 20000000, TIMED_MESSAGES = 600, INTERVAL_NS = 5000000, MAX_SUBSCRIBERS = 500 };

static void check(int is_fine, const char *what) {
    if (!is_fine) {
        fprintf(stderr, "zeromq: cannot %s: %s\n", what, zmq_strerror(zmq_errno()));
        exit(1);
    }
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

static void set(void *socket, int option, int value) {
    check(zmq_setsockopt(socket, option, &value, sizeof value) == 0, "set an option");
}

static int compare(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void subscribe(const char *address, int subscribers, uint64_t count, int is_timed) {
    static uint64_t times[TIMED_MESSAGES * MAX_SUBSCRIBERS], next[MAX_SUBSCRIBERS];
    void *context = zmq_ctx_new(), *sockets[MAX_SUBSCRIBERS];
    struct epoll_event events[MAX_SUBSCRIBERS];
    int epoll = epoll_create1(0), ready = subscribers, finished = 0;
    size_t samples = 0;
    for (int index = 0; index < subscribers; index++) {
        int descriptor;
        size_t size = sizeof descriptor;
        sockets[index] = zmq_socket(context, ZMQ_SUB);
        set(sockets[index], ZMQ_RCVHWM, 0);
        check(zmq_connect(sockets[index], address) == 0, "connect");
        check(zmq_setsockopt(sockets[index], ZMQ_SUBSCRIBE, "", 0) == 0, "subscribe");
        check(zmq_getsockopt(sockets[index], ZMQ_FD, &descriptor, &size) == 0, "get a descriptor");
        events[index] = (struct epoll_event){.events = EPOLLIN, .data.u32 = index};
        check(epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &events[index]) == 0, "watch a descriptor");
    }
    for (;;) {
        for (int event = 0; event < ready; event++) {
            uint64_t message[5], index = events[event].data.u32;
            while (zmq_recv(sockets[index], message, sizeof message, ZMQ_DONTWAIT) > 0) {
                check(message[1] == next[index]++, "keep the order");
                if (is_timed || next[index] == count) times[samples++] = now() - message[0];
                finished += next[index] == count;
            }
        }
        if (finished == subscribers) break;
        ready = epoll_wait(epoll, events, subscribers, 60000);
        check(ready != 0, "hear the publisher");
    }
    qsort(times, samples, sizeof *times, compare);
    if (is_timed) {
        printf("{\"p50_us\": %f, \"p99_us\": %f}\n", times[samples / 2] / 1e3, times[samples * 99 / 100] / 1e3);
    } else {
        printf("{\"million_a_second\": %f}\n", DELIVERIES * 1e3 / times[samples - 1]);
    }
}

static void publish(int tell, int subscribers, uint64_t count, int is_timed) {
    char address[256];
    size_t size = sizeof address;
    void *socket = zmq_socket(zmq_ctx_new(), ZMQ_XPUB);
    set(socket, ZMQ_SNDHWM, 0);
    set(socket, ZMQ_XPUB_VERBOSE, 1);
    set(socket, ZMQ_BACKLOG, MAX_SUBSCRIBERS);
    set(socket, ZMQ_RCVTIMEO, 60000);
    check(zmq_bind(socket, "tcp://127.0.0.1:*") == 0, "bind");
    check(zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, address, &size) == 0, "get the address");
    check(write(tell, address, size) > 0, "tell the address");
    for (int index = 0; index < subscribers; index++) check(zmq_recv(socket, address, 1, 0) == 1, "hear a subscriber");
    uint64_t message[5] = {now(), 0, count};
    for (; message[1] < count; message[1]++) {
        if (is_timed) message[0] = now();
        check(zmq_send(socket, message, sizeof message, 0) > 0, "send");
        uint64_t spent = is_timed ? now() - message[0] : INTERVAL_NS;
        if (spent < INTERVAL_NS) nanosleep(&(struct timespec){.tv_nsec = INTERVAL_NS - spent}, NULL);
    }
}

int main(int count, char **arguments) {
    int subscribers = count == 3 ? atoi(arguments[2]) : 0, ends[2], status;
    check(subscribers >= 1 && subscribers <= MAX_SUBSCRIBERS && pipe(ends) == 0, "read the arguments");
    int is_timed = strcmp(arguments[1], "latency") == 0;
    uint64_t messages = is_timed ? TIMED_MESSAGES : DELIVERIES / subscribers;
    if (fork() == 0) {
        char address[256];
        close(ends[1]);
        check(read(ends[0], address, sizeof address) > 0, "learn the address");
        subscribe(address, subscribers, messages, is_timed);
        return 0;
    }
    publish(ends[1], subscribers, messages, is_timed);
    return wait(&status) < 0 || status != 0;
}
