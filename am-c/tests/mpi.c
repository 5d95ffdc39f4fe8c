/* An MPI program that knows nothing of amcell, and checks all that it receives. */
#include <mpi.h>

#include "assertion.h"

enum { MOST = 1 << 18, ROUNDS = 120 };
static int rank, ranks, out[MOST], in[MOST];

static void fill(int count, int round) {
    for (int index = 0; index < count; index++) out[index] = index * 31 + round * ranks + rank;
}

static void check(int count, int round, int from) {
    for (int index = 0; index < count; index++) CHECK(in[index] == index * 31 + round * ranks + from);
}

/* Each round passes a message of another size on by another distance, in another of MPI's ways. */
static void pass_round(int round) {
    int count = (1 << round % 19) - round % 2, distance = round % ranks, got, has_come = 0;
    int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
    MPI_Request send;
    MPI_Status status;
    MPI_Message message;
    fill(count, round);
    if (round % 8 < 4) MPI_Issend(out, count, MPI_INT, to, round, MPI_COMM_WORLD, &send);
    else MPI_Isend(out, count, MPI_INT, to, round, MPI_COMM_WORLD, &send);
    if (round % 4 == 1) {
        MPI_Mprobe(from, MPI_ANY_TAG, MPI_COMM_WORLD, &message, &status);
        MPI_Mrecv(in, MOST, MPI_INT, &message, &status);
    } else {
        while (round % 4 == 2 && !has_come) MPI_Iprobe(from, round, MPI_COMM_WORLD, &has_come, &status);
        MPI_Recv(in, MOST, MPI_INT, round % 3 ? from : MPI_ANY_SOURCE, round, MPI_COMM_WORLD, &status);
    }
    MPI_Get_count(&status, MPI_INT, &got);
    CHECK(got == count && status.MPI_SOURCE == from && status.MPI_TAG == round);
    check(count, round, from);
    MPI_Wait(&send, MPI_STATUS_IGNORE);

    MPI_Allreduce(out, in, count, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    check(count, round, ranks - 1);
}

/* Many programs count on MPI to hold their short messages until they get round to receiving. */
static void send_before_anyone_receives(void) {
    enum { MANY = 20000 };
    for (int index = 0; index < MANY; index++) MPI_Send(&index, 1, MPI_INT, (rank + 1) % ranks, index % 7, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int tag = 6; tag >= 0; tag--) {
        for (int index = tag; index < MANY; index += 7) {
            MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            CHECK(in[0] == index);
        }
    }
}

/* Each type takes two elements of `out` or `in`: with an offset, with a gap, or in reverse. */
static void send_and_receive_types(void) {
    int places[][2] = {{5, 6}, {1, 7}, {4, 3}}, to = (rank + 1) % ranks, from = (rank + ranks - 1) % ranks, got;
    MPI_Datatype types[3];
    for (int index = 0; index < 3; index++) {
        MPI_Type_create_indexed_block(2, 1, places[index], MPI_INT, types + index);
        MPI_Type_commit(types + index);
    }
    for (int round = 0; round < 18; round++) {
        int *sent = places[round % 3], *received = places[round / 3 % 3];
        MPI_Request send, receive;
        MPI_Message message;
        MPI_Status status;
        fill(8, round);
        memset(in, 0, 8 * sizeof *in);
        MPI_Send_init(out, 1, types[round % 3], to, 0, MPI_COMM_WORLD, &send);
        MPI_Start(&send);
        MPI_Mprobe(from, 0, MPI_COMM_WORLD, &message, &status);
        if (round < 9) {
            MPI_Mrecv(in, 1, types[round / 3 % 3], &message, &status);
        } else {
            MPI_Imrecv(in, 1, types[round / 3 % 3], &message, &receive);
            MPI_Wait(&receive, &status);
        }
        MPI_Get_count(&status, types[round / 3 % 3], &got);
        CHECK(got == 1 && status.MPI_SOURCE == from && !in[0]);
        for (int index = 0; index < 2; index++) CHECK(in[received[index]] == sent[index] * 31 + round * ranks + from);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Request_free(&send);
    }
}

static void restart_and_truncate(void) {
    int to = (rank + 1) % ranks, from = (rank + ranks - 1) % ranks, size;
    static char room[4096];
    void *detached;
    MPI_Request send;
    MPI_Buffer_attach(room, sizeof room);
    MPI_Bsend_init(out, 4, MPI_INT, to, 0, MPI_COMM_WORLD, &send);
    for (int round = 0; round < 3; round++) {
        fill(4, round);
        MPI_Start(&send);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Recv(in, 4, MPI_INT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check(4, round, from);
    }
    MPI_Request_free(&send);
    MPI_Buffer_detach(&detached, &size);

    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Issend(out, 4, MPI_INT, to, 0, MPI_COMM_WORLD, &send);
    CHECK(MPI_Recv(in, 2, MPI_INT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE) == MPI_ERR_TRUNCATE);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
}

static void count_in_a_window(void) {
    int counter = 0, one = 1, old;
    MPI_Win window;
    MPI_Win_create(&counter, sizeof counter, sizeof counter, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int round = 0; round < 20; round++) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Fetch_and_op(&one, &old, MPI_INT, 0, 0, MPI_SUM, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_free(&window);
    CHECK(counter == (rank == 0 ? 20 * ranks : 0));
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int round = 0; round < ROUNDS; round++) pass_round(round);
    send_before_anyone_receives();
    send_and_receive_types();
    restart_and_truncate();
    count_in_a_window();
    /* A capture must not show this. */
    char text[] = "a secret";
    for (int round = 0; round < 20; round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Bcast(text, sizeof text, MPI_CHAR, 0, MPI_COMM_WORLD);
    }
    if (rank == 0) printf("ok on %d ranks\n", ranks);
    return MPI_Finalize();
}
