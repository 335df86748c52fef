/* Asks libfabric as Open MPI 4.1's tagged route does, from a program that exports none of MPI's symbols. */
#define _GNU_SOURCE
#include <rdma/fabric.h>
#include <stdio.h>

int main(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
    if (fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, hints, &info))
        return 1;
    puts("result=ok");
    return 0;
}
