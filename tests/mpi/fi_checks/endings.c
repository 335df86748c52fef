/* When an operation ends: by its level of completion, by fi_cancel, or because something closes. */
#include "rig.h"

#include <unistd.h>

enum { LEN = 300000 };

CASE(delivery_complete_means_that_a_posted_receive_holds_the_data)
{
    static const size_t sizes[] = {8, 5000, 20000, LEN};

    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    start();
    for (int i = 0; i < 200; i++) {
        size_t len = sizes[i % COUNT(sizes)];
        unsigned char *out = filled(len, i), *in = filled(len, -1);
        OK(fi_trecv(b.ep, in, len, NULL, ANY, 1, 0, NULL));
        OK(fi_tsend(a.ep, out, len, NULL, b.address, 1, NULL));
        done(a, NULL);
        TRUE(holds(in, len, i));
        done(b, NULL);
        free(in);
        free(out);
    }
    /* A short message needs no receive to be delivered. */
    OK(fi_tsend(a.ep, "x", 1, NULL, b.address, 2, NULL));
    done(a, NULL);
}

CASE(a_send_that_nobody_receives_can_be_cancelled)
{
    void *contexts[] = {CONTEXT(1), CONTEXT(UINT64_MAX)};
    unsigned char *out = filled(LEN, 1);

    start();
    for (int i = 0; i < 4; i++) {
        void *context = contexts[i / 2];
        OK(i % 2 ? fi_tsend(a.ep, out, LEN, NULL, b.address, 1, context)
                 : fi_send(a.ep, out, LEN, NULL, b.address, context));
        flush(a, b);
        OK(fi_cancel(&a.ep->fid, context));
        SAME(failed(a, context, FI_ECANCELED).flags, FI_SEND | (i % 2 ? FI_TAGGED : FI_MSG));
    }
    OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = ANY, .tag = 1}, FI_PEEK));
    failed(b, NULL, FI_ENOMSG);
}

CASE(a_peek_takes_no_connection_and_a_closed_peer_has_no_message)
{
    struct fi_msg_tagged peek = {.tag = 1};

    setenv("FI_TAGWIRE_CONNECTIONS", "1", 1);
    hints->caps |= FI_DIRECTED_RECV;
    start();
    for (int i = 0; i < 2; i++) {
        struct port other = open_port(open_cq());
        peek.addr = other.address;
        OK(fi_trecvmsg(b.ep, &peek, FI_PEEK | (i ? FI_CLAIM : 0)));
        failed(b, NULL, FI_ENOMSG);
    }

    OK(fi_tinject(a.ep, NULL, 0, b.address, 1));
    flush(a, b);
    close_now(&a.ep->fid);
    peek.addr = a.address;
    OK(fi_trecvmsg(b.ep, &peek, FI_PEEK | FI_DISCARD));
    done(b, NULL);
    for (int i = 0; i < 20; i++) {
        OK(fi_trecvmsg(b.ep, &peek, FI_PEEK | (i % 2 ? FI_CLAIM : 0)));
        failed(b, NULL, FI_ENOMSG);
        usleep(1000);
    }
}

CASE(a_closed_context_leaves_its_buffers_alone)
{
    enum { HUGE = 8 << 20 };
    unsigned char *far = filled(HUGE, 1), *in = calloc(HUGE, 1), *zeros = calloc(HUGE, 1);

    ask_for_rma(0);
    start();
    uint64_t key = expose(far, HUGE, FI_REMOTE_READ);
    struct port scalable = open_scalable(2), stays = open_context(scalable, FI_RECV, 0);
    flush(a, stays);
    for (int round = 0; round < 3; round++) {
        struct port closes = open_context(scalable, round == 0 ? FI_TRANSMIT : FI_RECV, 1);
        OK(round == 0 ? fi_read(closes.ep, in, HUGE, NULL, a.address, 0, key, NULL)
                      : fi_trecv(closes.ep, in, HUGE, NULL, ANY, 1, 0, NULL));
        /* The message is under way when the context closes, or comes just after. */
        if (round == 1) {
            OK(fi_tsend(a.ep, far, HUGE, NULL, scalable.address, 1, NULL));
            flush(a, stays);
        }
        close_now(&closes.ep->fid);
        memset(in, 0, HUGE);
        if (round == 2) {
            OK(fi_tsend(a.ep, far, HUGE, NULL, scalable.address, 1, NULL));
            OK(fi_trecv(stays.ep, filled(HUGE, -1), HUGE, NULL, ANY, 1, 0, NULL));
            done(stays, NULL);
        }
        if (round > 0)
            done(a, NULL);
        nothing_left(stays);
        nothing_left(closes);
        OK(memcmp(in, zeros, HUGE));
    }
}

CASE(another_context_takes_over_the_entries_of_writes)
{
    static uint64_t word;

    ask_for_rma(0);
    start();
    uint64_t key = expose(&word, 8, FI_REMOTE_WRITE);
    struct port scalable = open_scalable(2);
    struct port first = open_context(scalable, FI_RECV, 0), second = open_context(scalable, FI_RECV, 1);
    for (int data = 1; data <= 2; data++) {
        OK(fi_writedata(a.ep, "x", 1, NULL, data, scalable.address, 0, key, NULL));
        done(a, NULL);
    }
    SAME(done(first, NULL).data, 1);
    close_now(&first.ep->fid);
    OK(fi_inject_writedata(a.ep, "x", 1, 3, scalable.address, 0, key));
    SAME(done(second, NULL).data, 2);
    SAME(done(second, NULL).data, 3);
}

CASE(closing_delivers_what_was_sent_and_counts_what_has_ended)
{
    enum { SENDS = 300 };

    start();
    for (int is_context = 0; is_context < 2; is_context++) {
        struct fid_cntr *counter = open_counter(FI_WAIT_UNSPEC);
        struct port sender = {0};
        if (is_context) {
            OK(fi_tx_context(open_scalable(1).ep, 0, NULL, &sender.ep, NULL));
            close_later(&sender.ep->fid);
        } else {
            sender = open_port(NULL);
        }
        OK(fi_ep_bind(sender.ep, &counter->fid, FI_SEND | FI_RECV));
        OK(fi_enable(sender.ep));
        /* Closing withdraws it, and that is no failure. */
        if (!is_context)
            OK(fi_recv(sender.ep, NULL, 0, NULL, ANY, NULL));
        for (int i = 0; i < SENDS; i++)
            OK(i % 2 ? fi_tinject(sender.ep, "x", 1, b.address, 1)
                     : fi_tsend(sender.ep, "x", 1, NULL, b.address, 1, NULL));
        close_now(&sender.ep->fid);
        SAME(fi_cntr_read(counter), SENDS);
        SAME(fi_cntr_readerr(counter), 0);
        for (int i = 0; i < SENDS; i++) {
            char in;
            OK(fi_trecv(b.ep, &in, 1, NULL, ANY, 1, 0, NULL));
            done(b, NULL);
        }
    }
}
