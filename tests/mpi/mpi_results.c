/* Correct MPI programs that have given wrong results, or hung, over libfabric. Two ranks.
 *
 *   mpicc -O2 mpi_results.c -o mpi_results
 *   mpirun -n 2 ./mpi_results CASE...
 *
 * Prints "CASE result=ok" for each, or ends with a status other than 0.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank;

static void expect(long got, long want, const char *what)
{
    if (got != want) {
        printf("%s got=%ld want=%ld result=wrong\n", what, got, want);
        fflush(stdout);
        MPI_Abort(WORLD, 1);
    }
}

/* A persistent send of a contiguous datatype that starts at an offset. */
static void offset(void)
{
    int numbers[16], got[4] = {0}, len = 4, start = 8;
    MPI_Datatype part;
    MPI_Request request;
    for (int i = 0; i < 16; i++)
        numbers[i] = i;
    MPI_Type_indexed(1, &len, &start, MPI_INT, &part);
    MPI_Type_commit(&part);
    if (rank == 0) {
        MPI_Send_init(numbers, 1, part, 1, 0, WORLD, &request);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(got, len, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        expect(got[0], start, "first-number");
    }
}

/* A synchronous send that is taken by a matched probe. */
static void claimed(void)
{
    int value = rank == 0 ? 7 : 0;
    MPI_Message message;
    if (rank == 0) {
        MPI_Ssend(&value, 1, MPI_INT, 1, 0, WORLD);
    } else {
        MPI_Mprobe(0, 0, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&value, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    }
    expect(value, 7, "value");
}

/* Cancelling a send may fail. The message must arrive if it does, and only then. */
static void cancel_send(void)
{
    enum { LARGEST = 1 << 20 };
    int *numbers = calloc(LARGEST, sizeof *numbers), cancelled, waits;
    for (int len = 1; len <= LARGEST; len *= 32) {
        MPI_Request request;
        MPI_Status status;
        numbers[len - 1] = rank == 0 ? len : 0;
        if (rank == 0) {
            MPI_Isend(numbers, len, MPI_INT, 1, 1, WORLD, &request);
            MPI_Cancel(&request);
            MPI_Send(NULL, 0, MPI_INT, 1, 2, WORLD);
            MPI_Wait(&request, &status);
            MPI_Test_cancelled(&status, &cancelled);
            MPI_Send(&cancelled, 1, MPI_INT, 1, 3, WORLD);
        } else {
            MPI_Recv(NULL, 0, MPI_INT, 0, 2, WORLD, MPI_STATUS_IGNORE);
            MPI_Irecv(numbers, len, MPI_INT, 0, 1, WORLD, &request);
            MPI_Recv(&cancelled, 1, MPI_INT, 0, 3, WORLD, MPI_STATUS_IGNORE);
            if (cancelled)
                MPI_Cancel(&request);
            MPI_Wait(&request, &status);
            MPI_Test_cancelled(&status, &waits);
            expect(waits, cancelled, "withdrawn");
            expect(numbers[len - 1], cancelled ? 0 : len, "last-number");
        }
        MPI_Barrier(WORLD);
    }
}

/* Many reads of a window under one lock. */
static void window_reads(void)
{
    enum { LEN = 128 << 10 };
    char *exposed = memset(malloc(LEN), 7, LEN), *copy = calloc(LEN, 1);
    MPI_Win window;
    MPI_Win_create(exposed, LEN, 1, MPI_INFO_NULL, WORLD, &window);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        for (int i = 0; i < 200; i++) {
            MPI_Get(copy, LEN, MPI_BYTE, 1, 0, LEN, MPI_BYTE, window);
            MPI_Win_flush(1, window);
        }
        MPI_Win_unlock(1, window);
        expect(copy[LEN - 1], 7, "last-byte");
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
}

/* The same with reads that MPI cannot hand to the NIC: scattered ones, and ones that add. */
static void window_updates(void)
{
    enum { LEN = 32 << 10, ROUNDS = 200 };
    int *exposed = calloc(LEN, sizeof(int)), *ones = calloc(LEN, sizeof(int)), *old = calloc(LEN, sizeof(int));
    MPI_Datatype sparse;
    MPI_Win window;
    for (int i = 0; i < LEN; i++)
        ones[i] = 1;
    MPI_Type_vector(LEN / 2, 1, 2, MPI_INT, &sparse);
    MPI_Type_commit(&sparse);
    MPI_Win_create(exposed, LEN * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        for (int i = 0; i < ROUNDS; i++) {
            MPI_Get_accumulate(ones, LEN, MPI_INT, old, LEN, MPI_INT, 1, 0, LEN, MPI_INT, MPI_SUM, window);
            MPI_Win_flush(1, window);
            expect(old[LEN - 1], i, "before-adding");
            MPI_Get_accumulate(NULL, 0, MPI_INT, old, LEN, MPI_INT, 1, 0, LEN, MPI_INT, MPI_NO_OP, window);
            MPI_Win_flush(1, window);
            expect(old[LEN - 1], i + 1, "after-adding");
            if (i % 20 == 0) {
                old[LEN / 2 - 1] = -1;
                MPI_Get(old, LEN / 2, MPI_INT, 1, 0, 1, sparse, window);
                MPI_Win_flush(1, window);
                expect(old[LEN / 2 - 1], i + 1, "scattered");
            }
        }
        MPI_Win_unlock(1, window);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
}

/* All ranks add to one counter, which rank 0 holds. */
static void window_counter(void)
{
    enum { ADDS = 2000 };
    int ranks;
    long *counter = calloc(1, sizeof *counter), one = 1, old;
    MPI_Win window;
    MPI_Win_create(counter, sizeof *counter, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ADDS; i++) {
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
    }
    MPI_Barrier(WORLD);
    MPI_Fetch_and_op(NULL, &old, MPI_LONG, 0, 0, MPI_NO_OP, window);
    MPI_Win_unlock_all(window);
    MPI_Comm_size(WORLD, &ranks);
    expect(old, ranks * ADDS, "sum");
    MPI_Win_free(&window);
}

/* Both ranks count by compare-and-swap, and by adding floating point. */
static void window_contention(void)
{
    enum { ADDS = 500 };
    struct { long count; double total; } *exposed = calloc(1, sizeof *exposed);
    long guess = 0, next, found;
    double half = 0.5;
    MPI_Win window;
    MPI_Win_create(exposed, sizeof *exposed, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ADDS; guess = found) {
        next = guess + 1;
        MPI_Compare_and_swap(&next, &guess, &found, MPI_LONG, 0, 0, window);
        MPI_Win_flush(0, window);
        if (found == guess) {
            MPI_Accumulate(&half, 1, MPI_DOUBLE, 0, sizeof(long), 1, MPI_DOUBLE, MPI_SUM, window);
            found++, i++;
        }
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (rank == 0) {
        expect(exposed->count, 2 * ADDS, "count");
        expect((long)exposed->total, ADDS, "total");
    }
}

/* One rank adds to a single number, while the other adds to a long array that holds it. */
static void window_mixed(void)
{
    enum { LEN = 4096, ADDS = 2000 };
    long *exposed = calloc(LEN, sizeof(long)), *ones = calloc(LEN, sizeof(long));
    int len = rank == 0 ? LEN : 1;
    MPI_Info hints;
    MPI_Win window;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "accumulate_ops", "same_op");
    for (int i = 0; i < LEN; i++)
        ones[i] = 1;
    MPI_Win_create(exposed, LEN * sizeof(long), sizeof(long), hints, WORLD, &window);
    MPI_Info_free(&hints);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ADDS; i++) {
        MPI_Accumulate(ones, len, MPI_LONG, 0, 0, len, MPI_LONG, MPI_SUM, window);
        MPI_Win_flush(0, window);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (rank == 0)
        expect(exposed[0], 2 * ADDS, "sum");
}

/*
 * The target makes no call until it sees a flag in its window, which is written only after an epoch
 * has ended. An MPI that needs the target's help hangs. MPICH needs it for a lock, so none is asked for.
 */
static void window_passive(void)
{
    static const long one = 1;
    volatile long *exposed = calloc(3, sizeof(long));
    long old, copy;
    exposed[0] = exposed[1] = 7;
    MPI_Win window;
    MPI_Win_create((long *)exposed, 3 * sizeof(long), sizeof(long), MPI_INFO_NULL, WORLD, &window);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, MPI_MODE_NOCHECK, window);
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 1, 0, MPI_SUM, window);
        MPI_Get(&copy, 1, MPI_LONG, 1, 1, 1, MPI_LONG, window);
        MPI_Win_unlock(1, window);
        expect(old + copy, 14, "found");
        copy = 1;
        MPI_Win_lock(MPI_LOCK_SHARED, 1, MPI_MODE_NOCHECK, window);
        MPI_Put(&copy, 1, MPI_LONG, 1, 2, 1, MPI_LONG, window);
        MPI_Win_unlock(1, window);
    } else {
        while (exposed[2] == 0) {}
        expect(exposed[0], 8, "sum");
    }
    MPI_Win_free(&window);
}

/* Bytes are put from pages that cannot be written. */
static void window_constant(void)
{
    static const char constant[64 << 10] = {1, 2, 3};
    char *exposed = calloc(sizeof constant, 1);
    MPI_Win window;
    MPI_Win_create(exposed, sizeof constant, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(constant, sizeof constant, MPI_BYTE, 1 - rank, 0, sizeof constant, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    expect(memcmp(exposed, constant, sizeof constant), 0, "difference");
    MPI_Win_free(&window);
}

/* Each rank names three edges, one of them to itself. */
static void graph(void)
{
    for (int i = 0; i < 200; i++) {
        int degree = 3, targets[3] = {1 - rank, rank, 1 - rank}, weights[3] = {1, 1, 1}, in, out, weighted;
        MPI_Comm edges;
        MPI_Dist_graph_create(WORLD, 1, &rank, &degree, targets, weights, MPI_INFO_NULL, 0, &edges);
        MPI_Dist_graph_neighbors_count(edges, &in, &out, &weighted);
        expect(in, 3, "in-degree");
        expect(out, 3, "out-degree");
        MPI_Comm_free(&edges);
    }
}

/* A message to itself, which is all that a job of one rank can send. */
static void alone(void)
{
    int sent = 7, got = 0;
    MPI_Sendrecv(&sent, 1, MPI_INT, rank, 0, &got, 1, MPI_INT, rank, 0, WORLD, MPI_STATUS_IGNORE);
    expect(got, sent, "value");
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"offset", offset},
                 {"claimed", claimed},
                 {"cancel-send", cancel_send},
                 {"window-reads", window_reads},
                 {"window-updates", window_updates},
                 {"window-counter", window_counter},
                 {"window-contention", window_contention},
                 {"window-mixed", window_mixed},
                 {"window-passive", window_passive},
                 {"window-constant", window_constant},
                 {"graph", graph},
                 {"alone", alone}};
    const size_t count = sizeof cases / sizeof *cases;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    for (int a = 1; a < argc; a++) {
        size_t i = 0;
        while (i < count && strcmp(argv[a], cases[i].name) != 0)
            i++;
        expect(i < count, 1, "known-case");
        alarm(120);
        cases[i].run();
        MPI_Barrier(WORLD);
        if (rank == 0)
            printf("%s result=ok\n", cases[i].name);
        fflush(stdout);
    }
    return MPI_Finalize();
}
