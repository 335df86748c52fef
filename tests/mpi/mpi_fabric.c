/* A runtime that starts under MPI, and asks libfabric for tagged and untagged endpoints of its own. */
#define _GNU_SOURCE
#include <mpi.h>
#include <rdma/fabric.h>
#include <stdio.h>

static int is_offered(uint64_t caps)
{
    struct fi_info *hints = fi_allocinfo(), *info = NULL;
    hints->caps = caps;
    int error = fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, hints, &info);
    fi_freeinfo(hints);
    fi_freeinfo(info);
    return !error;
}

int main(int argc, char **argv)
{
    int before = is_offered(FI_TAGGED) && is_offered(FI_MSG);
    MPI_Init(&argc, &argv);
    int after = is_offered(FI_TAGGED) && is_offered(FI_MSG);
    printf("before=%d after=%d result=%s\n", before, after, before && after ? "ok" : "wrong");
    return MPI_Finalize();
}
