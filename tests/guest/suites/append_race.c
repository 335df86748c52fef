/*
 * Two MPI ranks post receives while the messages for them are arriving, and check
 * every pair and byte. Over UCX's tag offload, entries are then appended with stale
 * counts and removed again by a host whose rules were written for real cards.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 60, MESSAGES = 24, TAGS = 3, LONGEST = 40000 };

static const int lengths[] = {8, 2000, 8000, LONGEST};
static unsigned char out[MESSAGES][LONGEST], in[MESSAGES][LONGEST], decoy[LONGEST];

static void expect(int holds, int round, const char *what)
{
    if (!holds) {
        printf("round %d: %s\n", round, what);
        fflush(stdout);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void run_round(int round, int peer, unsigned *timing)
{
    MPI_Request sends[MESSAGES], receives[MESSAGES], doomed;
    MPI_Status statuses[MESSAGES], status;
    int tag[MESSAGES], len[MESSAGES], flag;

    /* Both ranks send the same messages, and receive them in the same order. */
    unsigned plan = round;
    for (int m = 0; m < MESSAGES; m++) {
        tag[m] = rand_r(&plan) % TAGS;
        len[m] = lengths[rand_r(&plan) % (sizeof lengths / sizeof *lengths)];
        for (int at = 0; at < len[m]; at++)
            out[m][at] = round + 7 * m + at / 3;
    }

    MPI_Irecv(decoy, LONGEST, MPI_BYTE, peer, TAGS, MPI_COMM_WORLD, &doomed);
    for (int sent = 0, posted = 0; sent < MESSAGES || posted < MESSAGES;) {
        int choice = rand_r(timing) % 5;
        if (choice == 0) {
            MPI_Test(&doomed, &flag, MPI_STATUS_IGNORE);
            expect(!flag, round, "a receive took a message with another tag");
        } else if (choice % 2 && sent < MESSAGES) {
            MPI_Isend(out[sent], len[sent], MPI_BYTE, peer, tag[sent], MPI_COMM_WORLD, &sends[sent]);
            sent++;
        } else if (posted < MESSAGES) {
            MPI_Irecv(in[posted], LONGEST, MPI_BYTE, peer, tag[posted], MPI_COMM_WORLD, &receives[posted]);
            posted++;
        }
    }
    MPI_Cancel(&doomed);
    MPI_Wait(&doomed, &status);
    MPI_Test_cancelled(&status, &flag);
    expect(flag, round, "a receive could not be cancelled");

    MPI_Waitall(MESSAGES, receives, statuses);
    for (int m = 0; m < MESSAGES; m++) {
        int count;
        MPI_Get_count(&statuses[m], MPI_BYTE, &count);
        expect(count == len[m] && !memcmp(in[m], out[m], count), round, "a receive has the wrong bytes");
    }
    MPI_Waitall(MESSAGES, sends, statuses);
}

int main(int argc, char **argv)
{
    int rank;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    unsigned timing = rank + 1;
    for (int round = 0; round < ROUNDS; round++)
        run_round(round, 1 - rank, &timing);
    MPI_Finalize();
    printf("rank %d: %d messages intact\n", rank, ROUNDS * MESSAGES);
    return 0;
}
