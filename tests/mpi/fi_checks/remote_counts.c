/* FI_RMA_EVENT: counters at the target of reads, writes and atomics. */
#include "rig.h"

#include <poll.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <unistd.h>

static uint64_t word, key;

static struct fid_mr *region(uint64_t flags)
{
    struct fid_mr *made;
    OK(fi_mr_reg(domain, &word, sizeof word, BOTH, 0, 0, flags, &made, NULL));
    close_later(&made->fid);
    key = fi_mr_key(made);
    return made;
}

static void open_counting_domain(void)
{
    ask_for_rma(0);
    hints->caps |= FI_ATOMIC | FI_RMA_EVENT;
    open_domain();
    a = open_port(open_cq());
    OK(fi_enable(a.ep));
}

CASE(remote_accesses_are_counted_for_a_region_and_for_an_endpoint)
{
    uint64_t one = 1, old;

    open_counting_domain();
    struct fid_cntr *changes = open_counter(FI_WAIT_UNSPEC), *reads = open_counter(FI_WAIT_UNSPEC);
    struct fid_cntr *writes = open_counter(FI_WAIT_NONE);
    b = open_port(open_cq());
    OK(fi_ep_bind(b.ep, &reads->fid, FI_REMOTE_READ));
    OK(fi_ep_bind(b.ep, &writes->fid, FI_RECV | FI_REMOTE_WRITE));
    OK(fi_enable(b.ep) || fi_enable(b.ep));
    struct fid_mr *counted = region(0);
    SAME(fi_mr_bind(counted, &changes->fid, FI_REMOTE_READ), -FI_EBADFLAGS);
    OK(fi_mr_bind(counted, &changes->fid, FI_REMOTE_WRITE));
    OK(fi_mr_bind(counted, &changes->fid, FI_REMOTE_WRITE)); /* and it still counts once */
    SAME(fi_close(&changes->fid), -FI_EBUSY);

    OK(fi_inject_write(a.ep, &one, 8, b.address, 0, key));
    OK(fi_inject_atomic(a.ep, &one, 1, b.address, 0, key, FI_UINT64, FI_SUM));
    OK(fi_fetch_atomic(a.ep, &one, 1, NULL, &old, NULL, b.address, 0, key, FI_UINT64, FI_SUM, NULL));
    OK(fi_read(a.ep, &one, 8, NULL, b.address, 0, key, NULL));
    OK(fi_cntr_wait(changes, 3, PATIENCE_MS));
    SAME(word, 3);
    OK(fi_cntr_wait(reads, 2, PATIENCE_MS));
    TRUE(fi_cntr_read(changes) == 3 && fi_cntr_read(reads) == 2 && fi_cntr_read(writes) == 2);
    done(a, NULL);
    done(a, NULL);
    nothing_left(b);
}

static void *write_later(void *unused)
{
    usleep(20000);
    OK(fi_inject_write(a.ep, "written", 8, b.address, 0, key));
    return unused;
}

/* The target has no queue, so only the counter's sleep hands its work to the helper thread. */
CASE(a_target_sleeps_on_a_counter_and_on_its_descriptor)
{
    struct pollfd watched = {.events = POLLIN};
    pthread_t writer;

    open_counting_domain();
    struct fid_cntr *counter = open_counter(FI_WAIT_FD);
    hints->caps = FI_RMA | FI_REMOTE_WRITE | FI_RMA_EVENT;
    OK(get_info());
    b = open_port(NULL);
    OK(fi_enable(b.ep));
    OK(fi_mr_bind(region(0), &counter->fid, FI_REMOTE_WRITE));

    OK(pthread_create(&writer, NULL, write_later, NULL));
    OK(fi_cntr_wait(counter, 1, PATIENCE_MS));
    OK(memcmp(&word, "written", 8) || pthread_join(writer, NULL));

    OK(fi_control(&counter->fid, FI_GETWAIT, &watched.fd));
    while (fi_trywait(fabric, (struct fid *[]){&counter->fid}, 1) == -FI_EAGAIN) {}
    SAME(poll(&watched, 1, 0), 0);
    write_later(NULL);
    SAME(poll(&watched, 1, PATIENCE_MS), 1);
    SAME(fi_cntr_read(counter), 2);
}

CASE(only_those_who_ask_for_remote_counts_get_them)
{
    ask_for_rma(0);
    start();
    SAME(info->caps & FI_RMA_EVENT, 0);
    struct fid_cntr *counter = open_counter(FI_WAIT_UNSPEC);
    SAME(fi_ep_bind(open_port(open_cq()).ep, &counter->fid, FI_REMOTE_WRITE), -FI_EINVAL);
    SAME(fi_mr_bind(region(0), &counter->fid, FI_REMOTE_WRITE), -FI_EINVAL);

    OK(fi_mr_bind(region(FI_RMA_EVENT), &counter->fid, FI_REMOTE_WRITE));
    write_later(NULL);
    OK(fi_cntr_wait(counter, 1, PATIENCE_MS));

    hints->caps = 0;
    OK(get_info());
    SAME(info->caps & (FI_RMA | FI_RMA_EVENT), FI_RMA);
}
