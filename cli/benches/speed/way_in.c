/*
 * way_in MESSAGES NAME
 *
 * One rank passes 8-byte messages to itself, inside `counted`, for callgrind. NAME is ignored.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdlib.h>

enum { WARM_UP = 4096, TAGS = 997 };

static void pass(int messages)
{
    for (int i = 0; i < messages; i++) {
        uint64_t out = i, in = UINT64_MAX;
        MPI_Request receive;
        MPI_Irecv(&in, 8, MPI_BYTE, 0, i % TAGS, MPI_COMM_WORLD, &receive);
        MPI_Send(&out, 8, MPI_BYTE, 0, i % TAGS, MPI_COMM_WORLD);
        MPI_Wait(&receive, MPI_STATUS_IGNORE);
        if (in != out)
            MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

__attribute__((noipa)) void counted(int messages)
{
    pass(messages);
    /* Or the call would become a jump. */
    __asm__ volatile("");
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    pass(WARM_UP);
    counted(argc > 1 ? atoi(argv[1]) : 0);
    return MPI_Finalize();
}
