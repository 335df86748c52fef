/*
 * mpi_checks: what ordinary MPI programs do beyond mpi_probe's point-to-point cases.
 *
 *   mpicc -std=c11 -O2 -Wall -Wextra -pthread mpi_checks.c -o mpi_checks
 *   mpirun -n RANKS ./mpi_checks CASE...
 *
 * Rank 0 prints "CASE result=ok" for each. Wrong data aborts the job.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static int rank, ranks, next, previous;

/* Both sides of each change of protocol. */
static const int sizes[] = {0, 1, 8, 220, 221, 4096, 8192, 8193, 65535, 65536, 262143, 262144, 1000003, 4 << 20};

static void fail(int line, const char *condition)
{
    printf("rank=%d line=%d failed: %s\n", rank, line, condition);
    fflush(stdout);
    usleep(200000); /* launchers drop output that is still on its way at an abort */
    MPI_Abort(WORLD, 1);
}

static unsigned char byte(int seed, size_t at)
{
    return (unsigned char)(((uint32_t)seed * 977 + (uint32_t)at + 1) * 0x9e3779b1u >> 24);
}

static unsigned char *fill(unsigned char *bytes, size_t len, int seed)
{
    for (size_t at = 0; at < len; at++)
        bytes[at] = byte(seed, at);
    return bytes;
}

static unsigned char *filled(size_t len, int seed)
{
    unsigned char *bytes = malloc(len + 1);
    EXPECT(bytes);
    return fill(bytes, len, seed);
}

static int holds(const unsigned char *bytes, size_t len, int seed)
{
    size_t at = 0;
    while (at < len && bytes[at] == byte(seed, at))
        at++;
    return at == len;
}

static void wait_all(int count, MPI_Request *requests)
{
    for (int i = 0; i < count; i++)
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
}

/* Every size goes round the ring, from pages with this protection, to an early and a late receive. */
static void ring(int protection)
{
    for (int i = 0; i < 2 * COUNT(sizes); i++) {
        int len = sizes[i / 2], early = i % 2, count;
        unsigned char *in = filled(len, -1);
        unsigned char *out = mmap(NULL, len + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        MPI_Request send, receive;
        MPI_Status status;

        EXPECT(out != MAP_FAILED && mprotect(fill(out, len, i + rank), len + 1, protection) == 0);
        if (early)
            MPI_Irecv(in, len, MPI_BYTE, previous, i, WORLD, &receive);
        MPI_Barrier(WORLD);
        MPI_Isend(out, len, MPI_BYTE, next, i, WORLD, &send);
        if (!early) {
            MPI_Probe(previous, i, WORLD, &status);
            MPI_Irecv(in, len, MPI_BYTE, previous, i, WORLD, &receive);
        }
        MPI_Wait(&receive, &status);
        wait_all(1, &send);
        MPI_Get_count(&status, MPI_BYTE, &count);
        EXPECT(count == len && holds(in, len, i + previous));
        munmap(out, len + 1);
        free(in);
    }
}

static void case_sizes(void)
{
    ring(PROT_READ | PROT_WRITE);
}

static void case_read_only(void)
{
    ring(PROT_READ);
}

/* A halo exchange: large receives from a named rank, posted before their sends. */
static void case_preposted(void)
{
    enum { MESSAGES = 8, LEN = 1 << 20 };
    unsigned char *in = filled(MESSAGES * LEN, -1), *out = filled(MESSAGES * LEN, rank);
    MPI_Request requests[MESSAGES];

    for (int i = 0; i < MESSAGES; i++)
        MPI_Irecv(in + i * LEN, LEN, MPI_BYTE, previous, i, WORLD, &requests[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++)
        MPI_Send(out + i * LEN, LEN, MPI_BYTE, next, i, WORLD);
    wait_all(MESSAGES, requests);
    EXPECT(holds(in, MESSAGES * LEN, previous));
    free(in);
    free(out);
}

/* Resident memory, with each shared page divided among those who share it. */
static long proportional_kib(void)
{
    char line[256];
    long kib = -1;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (file && fgets(line, sizeof line, file) && sscanf(line, "Pss: %ld", &kib) != 1) {}
    EXPECT(file && fclose(file) == 0);
    return kib;
}

static void case_alltoall(void)
{
    static const int lens[] = {0, 8, 200, 3000, 8192, 20000, 300000};
    int counts[2][ranks], offsets[2][ranks];

    for (int round = 0; round < COUNT(lens); round++) {
        int totals[2] = {0, 0};
        for (int other = 0; other < ranks; other++) {
            counts[0][other] = lens[(round + 2 * rank + other) % COUNT(lens)];
            counts[1][other] = lens[(round + 2 * other + rank) % COUNT(lens)];
            for (int side = 0; side < 2; side++) {
                offsets[side][other] = totals[side];
                totals[side] += counts[side][other];
            }
        }
        unsigned char *out = filled(totals[0], -1), *in = filled(totals[1], -1);
        for (int other = 0; other < ranks; other++)
            fill(out + offsets[0][other], counts[0][other], round + rank * ranks + other);
        MPI_Alltoallv(out, counts[0], offsets[0], MPI_BYTE, in, counts[1], offsets[1], MPI_BYTE, WORLD);
        for (int other = 0; other < ranks; other++)
            EXPECT(holds(in + offsets[1][other], counts[1][other], round + other * ranks + rank));
        free(out);
        free(in);
    }
    long own = proportional_kib(), most;
    MPI_Reduce(&own, &most, 1, MPI_LONG, MPI_MAX, 0, WORLD);
    if (rank == 0)
        printf("alltoall ranks=%d most_mib_per_rank=%.1f\n", ranks, most / 1024.0);
}

/* A wait that leaves the cores to the ranks that have work. */
static void rest_until(MPI_Request *request)
{
    for (int is_done; MPI_Test(request, &is_done, MPI_STATUS_IGNORE), !is_done;)
        usleep(20000);
}

static void restful_barrier(void)
{
    MPI_Request request;
    MPI_Ibarrier(WORLD, &request);
    rest_until(&request);
}

/* Every rank sends before it receives, which the standard does not promise to work. */
static void case_head_to_head(void)
{
    for (int len = 1; len < 65536; len = 2 * len + 1) {
        unsigned char *bytes = filled(len, rank);
        MPI_Send(bytes, len, MPI_BYTE, next, 0, WORLD);
        MPI_Recv(bytes, len, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT(holds(bytes, len, previous));
        free(bytes);
        MPI_Barrier(WORLD);
    }
}

/* Each rank in turn streams to rank 0. Credit that it kept afterwards would be missing for the rest. */
static void case_idle_credit(void)
{
    enum { MESSAGES = 1024, LEN = 4096, GO = 0, STREAM, LAST };
    unsigned char bytes[LEN];

    for (int sender = 1; sender < ranks; sender++) {
        if (rank == 0)
            MPI_Send(NULL, 0, MPI_BYTE, sender, GO, WORLD);
        if (rank == sender) {
            MPI_Request go;
            MPI_Irecv(NULL, 0, MPI_BYTE, 0, GO, WORLD, &go);
            rest_until(&go);
        }
        for (int i = 0; i < MESSAGES && rank == sender; i++)
            MPI_Send(fill(bytes, LEN, sender + i), LEN, MPI_BYTE, 0, STREAM, WORLD);
        for (int i = 0; i < MESSAGES && rank == 0; i++) {
            MPI_Recv(bytes, LEN, MPI_BYTE, sender, STREAM, WORLD, MPI_STATUS_IGNORE);
            EXPECT(holds(bytes, LEN, sender + i));
        }
    }
    restful_barrier();
    /* An MPI may inject the first, which returns with or without credit. The second is too long for that. */
    static const int lens[] = {8, 256};
    for (int i = 0; i < COUNT(lens) && rank != 0; i++)
        MPI_Send(fill(bytes, lens[i], rank), lens[i], MPI_BYTE, 0, LAST, WORLD);
    restful_barrier();
    for (int sender = 1; sender < ranks && rank == 0; sender++) {
        for (int i = 0; i < COUNT(lens); i++) {
            MPI_Recv(bytes, lens[i], MPI_BYTE, sender, LAST, WORLD, MPI_STATUS_IGNORE);
            EXPECT(holds(bytes, lens[i], sender));
        }
    }
}

static void case_collectives(void)
{
    MPI_Comm half;
    int half_size, sum = 0, one = 1;

    for (int count = 1; count < 400000; count *= 23) {
        long *values = calloc(count, sizeof *values), *sums = calloc(count, sizeof *sums);
        unsigned char *own = filled(count, rank), *all = filled((size_t)count * ranks, -1);
        MPI_Request request;

        for (int i = 0; i < count; i++)
            values[i] = i + rank;
        MPI_Iallreduce(values, sums, count, MPI_LONG, MPI_SUM, WORLD, &request);
        MPI_Allgather(own, count, MPI_BYTE, all, count, MPI_BYTE, WORLD);
        MPI_Bcast(own, count, MPI_BYTE, ranks - 1, WORLD);
        wait_all(1, &request);
        EXPECT(holds(own, count, ranks - 1));
        for (int other = 0; other < ranks; other++)
            EXPECT(holds(all + (size_t)other * count, count, other));
        for (int i = 0; i < count; i++)
            EXPECT(sums[i] == (long)i * ranks + ranks * (ranks - 1) / 2);
        free(values);
        free(sums);
        free(own);
        free(all);
    }
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Comm_size(half, &half_size);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, half);
    EXPECT(sum == half_size);
    MPI_Comm_free(&half);
}

static void use_window(MPI_Win window, unsigned char *memory, int len)
{
    unsigned char *own = filled(len, rank);
    long one = 1, before, *counter = (long *)(memory + len);

    *counter = 0;
    MPI_Win_fence(0, window);
    MPI_Put(own, len, MPI_BYTE, next, 0, len, MPI_BYTE, window);
    MPI_Accumulate(&one, 1, MPI_LONG, 0, len, 1, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EXPECT(holds(memory, len, previous) && *counter == (rank == 0 ? ranks : 0));
    MPI_Barrier(WORLD);

    MPI_Win_lock_all(0, window);
    MPI_Get(own, len, MPI_BYTE, rank == 0 ? 1 : 0, 0, len, MPI_BYTE, window);
    MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, len, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    EXPECT(holds(own, len, rank == 0 ? 0 : ranks - 1) && before >= ranks && before < 2 * ranks);
    MPI_Win_free(&window);
    free(own);
}

static void case_windows(void)
{
    for (int len = 8; len <= 1 << 21; len *= 64) {
        unsigned char *memory = filled(len + sizeof(long), -1);
        MPI_Win window;

        MPI_Win_create(memory, len + sizeof(long), 1, MPI_INFO_NULL, WORLD, &window);
        use_window(window, memory, len);
        free(memory);
        MPI_Win_allocate(len + sizeof(long), 1, MPI_INFO_NULL, WORLD, &memory, &window);
        use_window(window, memory, len);
    }
}

/* Every second block of the sender's becomes every third of the receiver's. */
static void case_datatypes(void)
{
    static const int shapes[][2] = {{3, 5}, {100, 8}, {5000, 40}, {40, 5000}, {3, 400000}};

    for (int i = 0; i < COUNT(shapes); i++) {
        int blocks = shapes[i][0], len = shapes[i][1];
        unsigned char *out = filled(2 * blocks * len, rank), *in = filled(3 * blocks * len, -1);
        MPI_Datatype sparse[2];

        for (int side = 0; side < 2; side++) {
            MPI_Type_vector(blocks, len, (2 + side) * len, MPI_BYTE, &sparse[side]);
            MPI_Type_commit(&sparse[side]);
        }
        MPI_Sendrecv(out, 1, sparse[0], next, i, in, 1, sparse[1], previous, i, WORLD, MPI_STATUS_IGNORE);
        for (int at = 0; at < 3 * blocks * len; at++) {
            int block = at / (3 * len), within = at % (3 * len);
            EXPECT(in[at] == (within < len ? byte(previous, block * 2 * len + within) : byte(-1, at)));
        }
        MPI_Type_free(&sparse[0]);
        MPI_Type_free(&sparse[1]);
        free(out);
        free(in);
    }
}

static void *exchange_from_thread(void *argument)
{
    int tag = (int)(intptr_t)argument;

    for (int i = 0; i < 3 * COUNT(sizes); i++) {
        int len = sizes[(i + tag) % (COUNT(sizes) - 1)];
        unsigned char *out = filled(len, tag + i + rank), *in = filled(len, -1);
        MPI_Request send;
        MPI_Message message;

        (i % 2 ? MPI_Issend : MPI_Isend)(out, len, MPI_BYTE, next, tag, WORLD, &send);
        if (i % 3 == 0) {
            MPI_Mprobe(MPI_ANY_SOURCE, tag, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Mrecv(in, len, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        } else {
            MPI_Recv(in, len, MPI_BYTE, previous, tag, WORLD, MPI_STATUS_IGNORE);
        }
        wait_all(1, &send);
        EXPECT(holds(in, len, tag + i + previous));
        free(out);
        free(in);
    }
    return NULL;
}

static void case_threads(void)
{
    pthread_t threads[4];

    for (intptr_t t = 0; t < COUNT(threads); t++)
        EXPECT(pthread_create(&threads[t], NULL, exchange_from_thread, (void *)t) == 0);
    for (int t = 0; t < COUNT(threads); t++)
        pthread_join(threads[t], NULL);
}

/* Of three receives for one tag the first two are cancelled, so the third gets the message. */
static void case_cancel(void)
{
    for (int i = 0; i < COUNT(sizes); i++) {
        int len = sizes[i], cancelled;
        unsigned char *out = filled(len, rank), *in[3];
        MPI_Request requests[3];
        MPI_Status status;

        for (int r = 0; r < 3; r++) {
            in[r] = filled(len, -1);
            MPI_Irecv(in[r], len, MPI_BYTE, r == 1 ? MPI_ANY_SOURCE : previous, 5, WORLD, &requests[r]);
        }
        for (int r = 0; r < 3; r++) {
            if (r < 2) {
                MPI_Cancel(&requests[r]);
            } else {
                MPI_Barrier(WORLD);
                MPI_Send(out, len, MPI_BYTE, next, 5, WORLD);
            }
            MPI_Wait(&requests[r], &status);
            MPI_Test_cancelled(&status, &cancelled);
            EXPECT(cancelled == (r < 2) && holds(in[r], len, r < 2 ? -1 : previous));
            free(in[r]);
        }
        free(out);
    }
}

/* Rank 0 enters MPI_Finalize before the others have looked at its messages. It must come last. */
static void case_finalize(void)
{
    enum { MESSAGES = 3000 };
    unsigned char bytes[4000];

    if (rank != 0)
        usleep(300000);
    for (int i = 0; i < MESSAGES; i++) {
        int len = i % 10 ? 8 : (int)sizeof bytes;
        for (int other = 1; rank == 0 && other < ranks; other++)
            MPI_Send(fill(bytes, len, i), len, MPI_BYTE, other, 0, WORLD);
        if (rank != 0) {
            MPI_Recv(bytes, len, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            EXPECT(holds(bytes, len, i));
        }
    }
}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    {"sizes", case_sizes},       {"read-only", case_read_only},     {"preposted", case_preposted},
    {"alltoall", case_alltoall}, {"collectives", case_collectives}, {"windows", case_windows},
    {"threads", case_threads},   {"datatypes", case_datatypes},     {"cancel", case_cancel},
    {"finalize", case_finalize}, {"idle-credit", case_idle_credit}, {"head-to-head", case_head_to_head},
};

int main(int argc, char **argv)
{
    int wanted = MPI_THREAD_SINGLE, level;

    for (int a = 1; a < argc; a++)
        if (strcmp(argv[a], "threads") == 0)
            wanted = MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, wanted, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    EXPECT(level >= wanted && ranks > 1 && argc > 1);

    for (int a = 1; a < argc; a++) {
        int c = 0;
        while (c < COUNT(cases) && strcmp(argv[a], cases[c].name) != 0)
            c++;
        EXPECT(c < COUNT(cases));
        MPI_Barrier(WORLD);
        cases[c].run();
        if (rank == 0)
            printf("%s result=ok\n", argv[a]);
        fflush(stdout);
    }
    MPI_Finalize();
    return 0;
}
