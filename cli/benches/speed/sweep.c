/* Latency and bandwidth between two MPI ranks, from 8 B to 16 MiB. It exits with 1 on wrong data. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST = 16 << 20, MOST_IN_FLIGHT = 64, BATCHES = 5 };
static const double BATCH_SECONDS = 0.003;

static int rank;
static uint64_t *memory, serial;

static void stamp(uint64_t *message, size_t words)
{
    message[0] = message[words - 1] = ++serial;
}

static void check(const uint64_t *message, size_t words)
{
    if (message[0] != ++serial || message[words - 1] != serial)
        MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Each shape gives the number of messages that it has passed. */
static int round_trip(size_t words)
{
    for (int sender = 0; sender < 2; sender++) {
        if (rank == sender) {
            stamp(memory, words);
            MPI_Send(memory, (int)words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(memory, (int)words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            check(memory, words);
        }
    }
    return 2;
}

static int window(size_t words)
{
    MPI_Request requests[MOST_IN_FLIGHT];
    size_t fitting = LONGEST / 8 / words;
    int count = fitting < MOST_IN_FLIGHT ? (int)fitting : MOST_IN_FLIGHT;

    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Irecv(memory + i * words, (int)words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD, requests + i);
    MPI_Bcast(&count, 1, MPI_INT, 0, MPI_COMM_WORLD);
    for (int i = 0; rank == 1 && i < count; i++) {
        stamp(memory + i * words, words);
        MPI_Isend(memory + i * words, (int)words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, requests + i);
    }
    for (int i = 0; i < count; i++) {
        MPI_Wait(requests + i, MPI_STATUS_IGNORE);
        if (rank == 0)
            check(memory + i * words, words);
    }
    return count;
}

static double seconds_for(int repeats, int (*shape)(size_t), size_t words, int *messages)
{
    double start = MPI_Wtime();
    for (*messages = 0; repeats > 0; repeats--)
        *messages += shape(words);
    double seconds = MPI_Wtime() - start;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median over batches. Finding the size of a batch warms up. */
static double seconds_per_message(int (*shape)(size_t), size_t words)
{
    double samples[BATCHES];
    int repeats = 1, messages;

    shape(words);
    while (seconds_for(repeats, shape, words, &messages) < BATCH_SECONDS)
        repeats *= 2;
    for (int batch = 0; batch < BATCHES; batch++) {
        samples[batch] = seconds_for(repeats, shape, words, &messages);
        samples[batch] /= messages;
    }
    qsort(samples, BATCHES, sizeof *samples, ascending);
    return samples[BATCHES / 2];
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!(memory = malloc(LONGEST)))
        MPI_Abort(MPI_COMM_WORLD, 2);
    memset(memory, 1, LONGEST);
    /* Powers of two, and the sizes half-way between them. */
    for (size_t words = 1; words <= LONGEST / 8; words += (words & (words - 1)) ? words / 3 : (words + 1) / 2) {
        double latency = seconds_per_message(round_trip, words);
        double streamed = seconds_per_message(window, words);
        if (rank == 0)
            printf("bytes=%zu us=%.4f mib_per_s=%.2f\n", 8 * words, latency * 1e6,
                   (double)(8 * words) / streamed / (1 << 20));
    }
    MPI_Finalize();
    return 0;
}
