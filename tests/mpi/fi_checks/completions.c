/* Queues, counters, and waiting on them. */
#include "rig.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

CASE(each_format_fills_only_its_own_words)
{
    static const size_t words[] = {[FI_CQ_FORMAT_UNSPEC] = 1, [FI_CQ_FORMAT_CONTEXT] = 1,
                                   [FI_CQ_FORMAT_MSG] = 3, [FI_CQ_FORMAT_DATA] = 5,
                                   [FI_CQ_FORMAT_TAGGED] = 6};

    for (size_t format = 0; format < COUNT(words); format++) {
        uint64_t got[16], in[2];

        cq_attr.format = format;
        start();
        for (int i = 0; i < 2; i++)
            OK(fi_tinjectdata(a.ep, "abc", 3, 42, b.address, 7));
        flush(a, b);
        for (int i = 0; i < 2; i++)
            OK(fi_trecv(b.ep, &in[i], 8, NULL, ANY, 7, 0, CONTEXT(i)));
        memset(got, 0xff, sizeof got);
        SAME(fi_cq_read(b.cq, got, 2), 2);
        for (size_t i = 0; i < 2 * words[format]; i++) {
            uint64_t want[] = {i / words[format], FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA, 3, 0, 42, 7};
            SAME(got[i], want[i % words[format]]);
        }
        SAME(got[2 * words[format]], UINT64_MAX);
        close_all();
    }
}

CASE(a_send_that_need_only_free_its_buffer_waits_for_no_receive)
{
    enum { LEN = 40000 };
    unsigned char *out = filled(LEN, 1), *in = filled(LEN, 2);
    struct iovec part = {out, LEN};

    start();
    flush(a, b);
    struct fi_msg_tagged message = {.msg_iov = &part, .iov_count = 1, .addr = b.address, .context = CONTEXT(1)};
    OK(fi_tsendmsg(a.ep, &message, FI_INJECT_COMPLETE));
    done(a, CONTEXT(1));
    memset(out, 0, LEN);
    OK(fi_trecv(b.ep, in, LEN, NULL, ANY, 0, 0, CONTEXT(2)));
    SAME(done(b, CONTEXT(2)).len, LEN);
    TRUE(holds(in, LEN, 1));
}

CASE(a_promise_of_more_that_is_not_kept_strands_nothing)
{
    start();
    flush(a, b);
    OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 0, 0, CONTEXT(2)));
    OK(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){.addr = b.address, .context = CONTEXT(1)}, FI_MORE));
    done(b, CONTEXT(2));
    done(a, CONTEXT(1));
}

CASE(a_failure_keeps_its_place_among_the_entries)
{
    struct fi_cq_tagged_entry entries[4];
    struct fi_cq_err_entry errors[2] = {0};
    char in[3], text[16] = "...............";

    start();
    for (int i = 0; i < 3; i++)
        OK(fi_tinject(a.ep, "ab", i == 1 ? 2 : 1, b.address, 7));
    flush(a, b);
    for (int i = 0; i < 3; i++)
        OK(fi_trecv(b.ep, &in[i], 1, NULL, ANY, 7, 0, CONTEXT(i)));
    SAME(fi_cq_readerr(b.cq, errors, 0), -FI_EAGAIN);
    SAME(fi_cq_read(b.cq, NULL, 0), 0);
    SAME(fi_cq_read(b.cq, entries, 4), 1);
    SAME(fi_cq_read(b.cq, entries, 4), -FI_EAVAIL);
    errors->err_data = text;
    errors->err_data_size = 10;
    SAME(fi_cq_readerr(b.cq, errors, 0), 1);
    TRUE(errors->err_data == text && errors->err_data_size == 10);
    OK(memcmp(text, "a message\0.", 11));
    SAME(errors[1].op_context, fi_version() >= FI_VERSION(1, 20) ? FI_ADDR_NOTAVAIL : 0);
    done(b, CONTEXT(2));
}

CASE(a_loop_of_peeks_starves_no_completion)
{
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry errors[2] = {0};

    start();
    OK(fi_recv(b.ep, NULL, 0, NULL, ANY, CONTEXT(1)));
    OK(fi_inject(a.ep, NULL, 0, b.address));
    do
        OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = ANY}, FI_PEEK));
    while (fi_cq_read(b.cq, &entry, 1) == -FI_EAVAIL && fi_cq_readerr(b.cq, errors, 0) == 1);
    SAME(entry.op_context, 1);
    failed(b, NULL, FI_ENOMSG);
}

CASE(selective_queues_report_what_asks_and_what_fails)
{
    struct fi_msg_tagged message = {.tag = 1, .context = CONTEXT(2)};
    uint64_t flags = FI_TRANSMIT | FI_COMPLETION;

    bind_flags |= FI_SELECTIVE_COMPLETION;
    start();
    message.addr = b.address;
    OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 1, 0, CONTEXT(1)));
    OK(fi_trecvmsg(b.ep, &message, FI_COMPLETION));
    OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 1, 0, CONTEXT(3)));
    OK(fi_tsend(a.ep, NULL, 0, NULL, b.address, 1, CONTEXT(1)));
    OK(fi_tsendmsg(a.ep, &message, FI_COMPLETION));
    OK(fi_control(&a.ep->fid, FI_SETOPSFLAG, &flags));
    OK(fi_tsend(a.ep, "x", 1, NULL, b.address, 1, CONTEXT(3)));
    OK(fi_tsendmsg(a.ep, &message, 0));
    done(a, CONTEXT(2));
    done(a, CONTEXT(3));
    done(b, CONTEXT(2));
    failed(b, CONTEXT(3), FI_ETRUNC);
    nothing_left(a);
    nothing_left(b);
}

CASE(each_direction_can_have_its_own_queue_and_endpoints_can_share_one)
{
    open_domain();
    struct port sends = {.cq = open_cq()}, receives = {.cq = open_cq()}, ports[3];
    bind_flags = FI_TRANSMIT;
    for (int i = 0; i < 3; i++) {
        ports[i] = open_port(sends.cq);
        OK(fi_ep_bind(ports[i].ep, &receives.cq->fid, FI_RECV));
        OK(fi_enable(ports[i].ep));
    }
    for (int i = 0; i < 3; i++) {
        OK(fi_recv(ports[(i + 1) % 3].ep, NULL, 0, NULL, ANY, CONTEXT(10 + i)));
        OK(fi_send(ports[i].ep, NULL, 0, NULL, ports[(i + 1) % 3].address, CONTEXT(i)));
        done(receives, CONTEXT(10 + i));
        done(sends, CONTEXT(i));
    }
}

CASE(counters_count_without_a_queue_being_read)
{
    open_domain();
    struct fid_cntr *sent = open_counter(FI_WAIT_UNSPEC), *received = open_counter(FI_WAIT_UNSPEC);
    a = open_port(NULL);
    b = open_port(open_cq());
    OK(fi_ep_bind(a.ep, &sent->fid, FI_SEND));
    OK(fi_ep_bind(b.ep, &received->fid, FI_RECV));
    OK(fi_enable(a.ep));
    OK(fi_enable(b.ep));
    for (int i = 0; i < 10; i++) {
        OK(fi_recv(b.ep, NULL, 0, NULL, ANY, CONTEXT(i)));
        OK(i % 2 ? fi_inject(a.ep, NULL, 0, b.address) : fi_send(a.ep, NULL, 0, NULL, b.address, NULL));
    }
    OK(fi_cntr_wait(sent, 10, PATIENCE_MS));
    OK(fi_cntr_wait(received, 10, PATIENCE_MS));
    SAME(fi_cntr_wait(received, 11, 20), -FI_ETIMEDOUT);
    TRUE(fi_cntr_read(sent) == 10 && fi_cntr_read(received) == 10);
    for (int i = 0; i < 10; i++)
        done(b, CONTEXT(i));

    OK(fi_recv(b.ep, NULL, 0, NULL, ANY, NULL));
    OK(fi_inject(a.ep, "x", 1, b.address));
    SAME(fi_cntr_wait(received, 11, PATIENCE_MS), -FI_EAVAIL);
    SAME(fi_cntr_readerr(received), 1);
    failed(b, NULL, FI_ETRUNC);
    OK(fi_cntr_wait(sent, 11, PATIENCE_MS));
    OK(fi_cntr_set(sent, 5) || fi_cntr_add(sent, 2) || fi_cntr_seterr(sent, 3) || fi_cntr_adderr(sent, 1));
    TRUE(fi_cntr_read(sent) == 7 && fi_cntr_readerr(sent) == 4);
}

static void *send_late(void *unused)
{
    usleep(30000);
    OK(fi_inject(a.ep, NULL, 0, b.address));
    return unused;
}

static void *signal_late(void *unused)
{
    usleep(30000);
    OK(fi_cq_signal(b.cq));
    return unused;
}

CASE(a_message_or_a_signal_ends_a_blocking_read)
{
    struct fi_cq_tagged_entry entry;
    pthread_t thread;

    start();
    OK(fi_recv(b.ep, NULL, 0, NULL, ANY, NULL));
    for (int signals = 1; signals >= 0; signals--) {
        OK(pthread_create(&thread, NULL, signals ? signal_late : send_late, NULL));
        SAME(fi_cq_sread(b.cq, &entry, 1, NULL, -1), signals ? -FI_EAGAIN : 1);
        OK(pthread_join(thread, NULL));
    }
}

static bool readable(struct fid *fid, int timeout)
{
    struct pollfd watched = {.events = POLLIN};
    OK(fi_control(fid, FI_GETWAIT, &watched.fd));
    return poll(&watched, 1, timeout) == 1;
}

CASE(descriptors_are_readable_while_there_is_something_to_read)
{
    struct fi_cq_tagged_entry entry;
    pthread_t thread;

    cq_attr.wait_obj = FI_WAIT_FD;
    open_domain();
    struct fid_cntr *counter = open_counter(FI_WAIT_FD);
    a = open_port(open_cq());
    b = open_port(open_cq());
    OK(fi_ep_bind(b.ep, &counter->fid, FI_RECV));
    OK(fi_enable(a.ep) || fi_enable(b.ep));
    struct fid *fids[] = {&b.cq->fid, &counter->fid};

    for (int round = 0; round < 4; round++) {
        OK(fi_recv(b.ep, NULL, 0, NULL, ANY, NULL));
        OK(fi_trywait(fabric, fids, 2));
        TRUE(!readable(fids[0], 0) && !readable(fids[1], 0));
        OK(pthread_create(&thread, NULL, send_late, NULL));
        TRUE(readable(fids[round % 2], PATIENCE_MS));
        if (round >= 2)
            SAME(fi_cntr_read(counter), round + 1);
        TRUE(readable(fids[0], 0));
        SAME(fi_trywait(fabric, fids, 1), -FI_EAGAIN);
        TRUE(readable(fids[0], 0));
        SAME(fi_cq_read(b.cq, &entry, 1), 1);
        SAME(fi_cq_read(b.cq, &entry, 1), -FI_EAGAIN);
        TRUE(!readable(fids[0], 0) && readable(fids[1], 0));
        SAME(fi_trywait(fabric, fids, 2), -FI_EAGAIN);
        OK(pthread_join(thread, NULL));
    }
    OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = ANY}, FI_PEEK));
    TRUE(readable(fids[0], 0));
    failed(b, NULL, FI_ENOMSG);
    OK(fi_cq_signal(b.cq));
    TRUE(readable(fids[0], 0));
    SAME(fi_cq_read(b.cq, &entry, 1), -FI_EAGAIN);
    TRUE(!readable(fids[0], 0));
}

enum { SLEEPERS = 4, EACH = 200 };

static void *sleep_for_entries(void *unused)
{
    for (int i = 0; i < EACH; i++)
        done(b, NULL);
    return unused;
}

CASE(threads_that_block_on_one_queue_share_its_entries)
{
    pthread_t threads[SLEEPERS];

    start();
    for (int t = 0; t < SLEEPERS; t++)
        OK(pthread_create(&threads[t], NULL, sleep_for_entries, NULL));
    for (int i = 0; i < SLEEPERS * EACH; i++) {
        OK(fi_recv(b.ep, NULL, 0, NULL, ANY, NULL));
        OK(fi_inject(a.ep, NULL, 0, b.address));
        if (i % 16 == 0)
            usleep(2000);
    }
    for (int t = 0; t < SLEEPERS; t++)
        OK(pthread_join(threads[t], NULL));
    nothing_left(b);
}
