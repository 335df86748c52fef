/* What ends a wait, and what does not. */
#include "rig.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

struct waiter {
    pthread_t thread;
    ssize_t (*wait)(void);
    atomic_int id;
    ssize_t outcome;
};

static struct fid_cntr *counter;
static struct fid_eq *events;
static atomic_int handled;

static ssize_t read_queue(void) { return fi_cq_sread(b.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1); }
static ssize_t read_events(void) { return fi_eq_sread(events, &(uint32_t){0}, (char[64]){0}, 64, -1, 0); }
static ssize_t await_counter(void) { return fi_cntr_wait(counter, 1, -1); }
static void handle(int signal) { handled += signal == SIGUSR1; }

static void *run_waiter(void *argument)
{
    struct waiter *waiter = argument;
    sigset_t mask;
    waiter->id = syscall(SYS_gettid);
    waiter->outcome = waiter->wait();
    OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
    TRUE(!sigismember(&mask, SIGUSR1));
    return NULL;
}

/* Returns once the thread sleeps within its wait. A wait for a lock would be another system call. */
static void start_waiter(struct waiter *waiter, ssize_t (*wait)(void))
{
    *waiter = (struct waiter){.wait = wait};
    OK(pthread_create(&waiter->thread, NULL, run_waiter, waiter));
    for (long call = -1; call != SYS_ppoll; usleep(1000)) {
        char path[64];
        snprintf(path, sizeof path, "/proc/self/task/%d/syscall", waiter->id);
        FILE *file = fopen(path, "r");
        if (file && fscanf(file, "%ld", &call) != 1)
            call = -1;
        if (file)
            fclose(file);
    }
}

static ssize_t outcome_of(struct waiter *waiter)
{
    OK(pthread_join(waiter->thread, NULL));
    return waiter->outcome;
}

CASE(a_signal_handler_ends_a_blocking_read_but_no_wait_for_a_count)
{
    struct waiter waiter;

    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_RESTART}, NULL));
    start();
    counter = open_counter(FI_WAIT_UNSPEC);
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    close_later(&events->fid);
    for (int i = 0; i < 2; i++) {
        start_waiter(&waiter, i ? read_events : read_queue);
        OK(pthread_kill(waiter.thread, SIGUSR1));
        SAME(outcome_of(&waiter), -FI_EAGAIN);
        SAME(handled, i + 1);
    }

    start_waiter(&waiter, await_counter);
    OK(pthread_kill(waiter.thread, SIGUSR1));
    while (handled < 3)
        usleep(1000);
    usleep(20000);
    OK(fi_cntr_add(counter, 1));
    OK(outcome_of(&waiter));
}

CASE(one_call_of_fi_cq_signal_ends_every_blocking_read)
{
    struct waiter waiters[4];

    start();
    for (size_t i = 0; i < COUNT(waiters); i++)
        start_waiter(&waiters[i], read_queue);
    OK(fi_cq_signal(b.cq));
    for (size_t i = 0; i < COUNT(waiters); i++)
        SAME(outcome_of(&waiters[i]), -FI_EAGAIN);
    flush(a, b);
}

CASE(a_counter_that_comes_back_to_its_value_forbids_sleep)
{
    open_domain();
    struct fid *fid = &(counter = open_counter(FI_WAIT_FD))->fid;
    OK(fi_cntr_add(counter, 1));
    SAME(fi_trywait(fabric, &fid, 1), -FI_EAGAIN);
    OK(fi_trywait(fabric, &fid, 1));
    OK(fi_cntr_set(counter, 0) || fi_cntr_add(counter, 1));
    SAME(fi_trywait(fabric, &fid, 1), -FI_EAGAIN);
    OK(fi_trywait(fabric, &fid, 1));
}
