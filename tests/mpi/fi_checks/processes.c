/* The program's signals and forks stay its own. No case has more than two NICs open at once. */
#include "children.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static void exchange_once(int line)
{
    open_one();
    exchange(meet(line));
    await(line);
}

CASE(signal_left_to_program)
{
    sigset_t set;

    start();
    flush(a, b);
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    OK(sigprocmask(SIG_BLOCK, &set, NULL));
    /* If any thread could take it, it would end the process at once. */
    OK(kill(getpid(), SIGTERM));
    flush(a, b);
    SAME(sigtimedwait(&set, NULL, &(struct timespec){0}), SIGTERM);
}

CASE(open_after_fork)
{
    open_one();
    for (int i = 0; i < 2; i++) {
        struct child child = spawn(exchange_once);
        exchange(meet(child.line));
        tell(child.line);
        OK(status_of(child));
    }
}

static struct fid_cntr *counter;
static struct fid_mr *region;

static void use_and_close_inherited(int line)
{
    struct fi_cq_tagged_entry entry;
    struct fid *queue = &a.cq->fid;
    struct fid_domain *other;
    struct fid_mr *another;
    struct fid_ep *ep;
    char name[64] = "";

    (void)line;
    SAME(fi_tsend(a.ep, NULL, 0, NULL, a.address, 2, NULL), -FI_EOPBADSTATE);
    SAME(fi_tinject(a.ep, NULL, 0, a.address, 2), -FI_EOPBADSTATE);
    SAME(fi_trecv(a.ep, NULL, 0, NULL, ANY, 2, 0, NULL), -FI_EOPBADSTATE);
    SAME(fi_cancel(&a.ep->fid, CONTEXT(1)), -FI_EOPBADSTATE);
    SAME(fi_enable(a.ep), -FI_EOPBADSTATE);
    SAME(fi_getname(&a.ep->fid, name, &(size_t){sizeof name}), -FI_EOPBADSTATE);
    SAME(fi_cq_read(a.cq, &entry, 1), -FI_EOPBADSTATE);
    SAME(fi_cq_sread(a.cq, &entry, 1, NULL, -1), -FI_EOPBADSTATE);
    SAME(fi_cq_signal(a.cq), -FI_EOPBADSTATE);
    SAME(fi_trywait(fabric, &queue, 1), -FI_EOPBADSTATE);
    SAME(fi_cntr_wait(counter, 1, -1), -FI_EOPBADSTATE);
    TRUE(fi_cntr_readerr(counter) > 0);
    SAME(fi_av_insert(av, name, 1, NULL, 0, NULL), -FI_EOPBADSTATE);
    SAME(fi_mr_reg(domain, name, 8, FI_REMOTE_READ, 0, 0, 0, &another, NULL), -FI_EOPBADSTATE);
    SAME(fi_endpoint(domain, info, &ep, NULL), -FI_EOPBADSTATE);
    SAME(fi_domain(fabric, info, &other, NULL), -FI_EOPBADSTATE);

    struct fid *all[] = {&region->fid, &a.ep->fid, &counter->fid, queue, &av->fid, &domain->fid, &fabric->fid};
    for (size_t i = 0; i < COUNT(all); i++)
        OK(fi_close(all[i]));
}

CASE(closing_inherited_objects_does_nothing_to_the_parent)
{
    enum { LEN = 100000 };
    unsigned char *in = filled(LEN, -1), *memory = filled(LEN, -1);

    ask_for_rma(0);
    cq_attr.wait_obj = FI_WAIT_FD;
    open_domain();
    counter = open_counter(FI_WAIT_UNSPEC);
    a = open_port(open_cq());
    b = open_port(open_cq());
    OK(fi_ep_bind(a.ep, &counter->fid, FI_RECV));
    OK(fi_enable(a.ep) || fi_enable(b.ep));
    OK(fi_mr_reg(domain, memory, LEN, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    close_later(&region->fid);
    flush(b, a);
    OK(fi_trecv(a.ep, in, LEN, NULL, ANY, 1, 0, CONTEXT(1)));

    OK(status_of(spawn(use_and_close_inherited)));

    OK(fi_tsend(b.ep, filled(LEN, 1), LEN, NULL, a.address, 1, NULL));
    done(a, CONTEXT(1));
    done(b, NULL);
    OK(fi_write(b.ep, filled(LEN, 2), LEN, NULL, a.address, 0, fi_mr_key(region), NULL));
    done(b, NULL);
    TRUE(holds(in, LEN, 1) && holds(memory, LEN, 2));
    TRUE(fi_cntr_read(counter) == 2 && fi_cntr_readerr(counter) == 0);
}

/* Its child answers once on the line, and so shows that it lives. */
static void exchange_and_fork(int line)
{
    open_one();
    exchange(meet(line));
    if (fork_case() == 0) {
        tell(line);
        await(line);
        tell(line);
        _exit(0);
    }
    pause();
}

CASE(a_killed_peer_is_dead_though_its_child_lives)
{
    struct child child = spawn(exchange_and_fork);
    open_one();
    fi_addr_t peer = meet(child.line);
    exchange(peer);
    await(child.line);
    OK(fi_tsend(a.ep, filled(100000, 1), 100000, NULL, peer, 2, CONTEXT(1)));
    OK(kill(child.id, SIGKILL));
    TRUE(WIFSIGNALED(status_of(child)));
    failed(a, CONTEXT(1), FI_EHOSTUNREACH);
    tell(child.line);
    await(child.line);
}

static void meet_and_stay(int line)
{
    open_one();
    meet(line);
    pause();
}

CASE(failed_inject)
{
    struct child child = spawn(meet_and_stay);

    setenv("FI_TAGWIRE_CONNECT_TIMEOUT", "1", 1);
    open_domain();
    counter = open_counter(FI_WAIT_UNSPEC);
    a = open_port(open_cq());
    b = open_port(open_cq());
    OK(fi_ep_bind(b.ep, &counter->fid, FI_SEND));
    OK(fi_enable(a.ep) || fi_enable(b.ep));
    fi_addr_t peer = meet(child.line);
    OK(kill(child.id, SIGKILL));
    TRUE(WIFSIGNALED(status_of(child)));

    OK(fi_tinject(a.ep, "x", 1, peer, 1));
    OK(fi_tinject(b.ep, "x", 1, peer, 1));
    for (int counted = 0; counted < 2; counted++) {
        struct fi_cq_err_entry entry = next_failure(counted ? b : a, NULL);
        /* Another process on this host may have taken the dead one's port, and then that refuses. */
        TRUE(entry.err == FI_ETIMEDOUT || entry.err == FI_ECONNREFUSED);
        TRUE(entry.flags & FI_SEND);
    }
    TRUE(fi_cntr_read(counter) == 0 && fi_cntr_readerr(counter) == 1);
    nothing_left(a);
    nothing_left(b);
}

enum { TIMEOUT_S = 4 };

static void wait_for_a_message(int line)
{
    open_one();
    exchange(meet(line));
    OK(fi_trecv(a.ep, NULL, 0, NULL, ANY, 2, 0, NULL));
    tell(line);
    SAME(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, TIMEOUT_S * 1000), 1);
}

CASE(time_spent_stopped_counts_towards_no_timeout)
{
    struct child child = spawn(wait_for_a_message);
    open_one();
    fi_addr_t peer = meet(child.line);
    exchange(peer);
    await(child.line);
    usleep(100000);
    OK(kill(child.id, SIGSTOP));
    TRUE(WIFSTOPPED(status_of(child)));
    sleep(TIMEOUT_S);
    OK(kill(child.id, SIGCONT));
    usleep(100000);
    OK(fi_tinject(a.ep, NULL, 0, peer, 2));
    OK(status_of(child));
}
