/* Wrong MPI programs that hang, for `tagwire inspect` to explain.
 *
 *   mpicc -O2 mpi_hangs.c -o mpi_hangs
 *   mpirun -n 3 ./mpi_hangs tag | communicator | cycle
 *
 * Each rank prints "pid N" before it hangs.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static char bytes[1 << 20];

int main(int argc, char **argv)
{
    const char *mistake = argc > 1 ? argv[1] : "";
    int rank, size;
    MPI_Comm copy;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Comm_dup(WORLD, &copy);
    MPI_Barrier(copy);
    printf("pid %d\n", (int)getpid());
    fflush(stdout);
    alarm(120);

    if (strcmp(mistake, "cycle") == 0)
        MPI_Send(bytes, sizeof bytes, MPI_CHAR, (rank + 1) % size, 9, WORLD);
    else if (rank == 2 && strcmp(mistake, "tag") == 0)
        MPI_Send(bytes, 8, MPI_CHAR, 1, 1234, WORLD);
    else if (rank == 2)
        MPI_Send(bytes, 8, MPI_CHAR, 1, 77, copy);
    else if (rank == 1)
        MPI_Recv(bytes, 8, MPI_CHAR, 2, 77, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    return MPI_Finalize();
}
