/* Sends and receives. */
#include "rig.h"

static const size_t sizes[] = {0, 8, 220, 8192, 8193, 300000};

CASE(vectors_and_remote_data_arrive_tagged_or_not)
{
    start();
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        size_t len = sizes[i / 2];
        unsigned char *out = filled(len, i), *in = filled(len, -1);
        struct iovec from[] = {{out, len / 3}, {NULL, 0}, {out + len / 3, len - len / 3}};
        struct iovec into[] = {{in, len / 2}, {in + len / 2, len - len / 2}};
        uint64_t class = i % 2 ? FI_TAGGED : FI_MSG;

        if (class == FI_TAGGED) {
            struct fi_msg_tagged message = {from, NULL, 3, b.address, 0x107, 0, CONTEXT(1), UINT64_MAX - i};
            OK(fi_trecvv(b.ep, into, NULL, 2, ANY, 0x100, 0xff, CONTEXT(2)));
            OK(fi_tsendmsg(a.ep, &message, FI_REMOTE_CQ_DATA));
        } else {
            struct fi_msg message = {from, NULL, 3, b.address, CONTEXT(1), UINT64_MAX - i};
            OK(fi_recvv(b.ep, into, NULL, 2, ANY, CONTEXT(2)));
            OK(fi_sendmsg(a.ep, &message, FI_REMOTE_CQ_DATA));
        }
        struct fi_cq_tagged_entry entry = done(b, CONTEXT(2));
        SAME(entry.flags, FI_RECV | FI_REMOTE_CQ_DATA | class);
        SAME(entry.data, UINT64_MAX - i);
        SAME(entry.tag, i % 2 ? 0x107 : 0);
        TRUE(entry.len == len && holds(in, len, i));
        SAME(done(a, CONTEXT(1)).flags, FI_SEND | class);
    }
}

CASE(every_call_sends_its_own_bytes_and_data)
{
    uint64_t words[12], in;
    struct iovec parts[12];

    start();
    for (int i = 0; i < 12; i++)
        words[i] = i, parts[i] = (struct iovec){&words[i], 8};
    OK(fi_send(a.ep, &words[0], 8, NULL, b.address, NULL));
    OK(fi_sendv(a.ep, &parts[1], NULL, 1, b.address, NULL));
    OK(fi_inject(a.ep, &words[2], 8, b.address));
    OK(fi_sendmsg(a.ep, &(struct fi_msg){&parts[3], NULL, 1, b.address, NULL, 3}, FI_INJECT));
    OK(fi_senddata(a.ep, &words[4], 8, NULL, 4, b.address, NULL));
    OK(fi_injectdata(a.ep, &words[5], 8, 5, b.address));
    OK(fi_tsend(a.ep, &words[6], 8, NULL, b.address, 6, NULL));
    OK(fi_tsendv(a.ep, &parts[7], NULL, 1, b.address, 7, NULL));
    OK(fi_tinject(a.ep, &words[8], 8, b.address, 8));
    OK(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){&parts[9], NULL, 1, b.address, 9, 0, NULL, 9}, FI_INJECT));
    OK(fi_tsenddata(a.ep, &words[10], 8, NULL, 10, b.address, 10, NULL));
    OK(fi_tinjectdata(a.ep, &words[11], 8, 11, b.address, 11));
    words[2] = words[3] = words[5] = words[8] = words[9] = words[11] = 99;

    for (uint64_t i = 0; i < 12; i++) {
        OK(i < 6 ? fi_recv(b.ep, &in, 8, NULL, ANY, NULL) : fi_trecv(b.ep, &in, 8, NULL, ANY, i, 0, NULL));
        struct fi_cq_tagged_entry entry = done(b, NULL);
        SAME(in, i);
        SAME(entry.flags & FI_REMOTE_CQ_DATA ? entry.data : 0, i % 6 >= 4 ? i : 0);
    }
    for (int i = 0; i < 8; i++)
        done(a, NULL);
    nothing_left(a);
}

CASE(a_source_counts_only_with_directed_receives)
{
    for (int directed = 0; directed < 2; directed++) {
        struct fi_cq_tagged_entry entry;
        fi_addr_t sender;

        hints->caps = FI_TAGGED | FI_SOURCE | (directed ? FI_DIRECTED_RECV : 0);
        start();
        OK(fi_trecv(b.ep, NULL, 0, NULL, b.address, 1, 0, CONTEXT(0)));
        OK(fi_trecv(b.ep, NULL, 0, NULL, a.address, 1, 0, CONTEXT(1)));
        OK(fi_tinject(a.ep, NULL, 0, b.address, 1));
        SAME(fi_cq_sreadfrom(b.cq, &entry, 1, &sender, NULL, PATIENCE_MS), 1);
        TRUE(entry.op_context == CONTEXT(directed) && sender == a.address);

        OK(fi_av_remove(av, &a.address, 1, 0));
        OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 2, 0, NULL));
        OK(fi_tinject(a.ep, NULL, 0, b.address, 2));
        SAME(fi_cq_sreadfrom(b.cq, &entry, 1, &sender, NULL, PATIENCE_MS), 1);
        SAME(sender, FI_ADDR_NOTAVAIL);
        close_all();
    }
}

CASE(a_long_message_is_cut_short)
{
    start();
    for (size_t i = 1; i < COUNT(sizes); i++) {
        size_t len = sizes[i];
        unsigned char *in = filled(len, -1), last = in[len - 3];
        OK(fi_trecv(b.ep, in, len - 3, NULL, ANY, 0, 0xff, CONTEXT(2)));
        OK(fi_tsenddata(a.ep, filled(len, 1), len, NULL, 42, b.address, 7, CONTEXT(1)));
        struct fi_cq_err_entry entry = failed(b, CONTEXT(2), FI_ETRUNC);
        TRUE(entry.len == len - 3 && entry.olen == 3 && entry.tag == 7 && entry.data == 42);
        TRUE(holds(in, len - 3, 1) && in[len - 3] == last);
        done(a, CONTEXT(1));
    }
}

CASE(messages_are_peeked_at_claimed_and_discarded)
{
    hints->caps |= FI_DIRECTED_RECV;
    start();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct fi_context contexts[2];
        size_t len = sizes[i];
        struct iovec into = {filled(len, -1), len};
        struct fi_msg_tagged first = {&into, NULL, 1, a.address, 0, 0xff, &contexts[0], 0}, second = first;

        second.context = &contexts[1];
        OK(fi_trecvmsg(b.ep, &first, FI_PEEK));
        failed(b, first.context, FI_ENOMSG);
        for (int m = 0; m < 3; m++)
            OK(fi_tsenddata(a.ep, filled(len, m), len, NULL, 40 + m, b.address, m, NULL));
        flush(a, b);

        OK(fi_trecvmsg(b.ep, &first, FI_PEEK));
        struct fi_cq_tagged_entry entry = done(b, first.context);
        TRUE(entry.len == len && entry.tag == 0 && entry.data == 40);
        OK(fi_trecvmsg(b.ep, &first, FI_PEEK | FI_CLAIM));
        SAME(done(b, first.context).tag, 0);
        OK(fi_trecvmsg(b.ep, &second, FI_PEEK | FI_DISCARD));
        SAME(done(b, second.context).tag, 1);
        OK(fi_trecvmsg(b.ep, &second, FI_PEEK | FI_CLAIM));
        SAME(done(b, second.context).tag, 2);
        OK(fi_trecvmsg(b.ep, &second, FI_CLAIM | FI_DISCARD));
        done(b, second.context);
        OK(fi_trecvmsg(b.ep, &second, FI_PEEK | FI_CLAIM));
        failed(b, second.context, FI_ENOMSG);

        first.addr = b.address; /* only the context tells which message it is */
        OK(fi_trecvmsg(b.ep, &first, FI_CLAIM));
        TRUE(done(b, first.context).data == 40 && holds(into.iov_base, len, 0));
        for (int m = 0; m < 3; m++)
            done(a, NULL);
    }
}

CASE(any_context_is_handed_back_and_can_be_cancelled)
{
    void *contexts[] = {&a, CONTEXT(1), CONTEXT(1ull << 60), CONTEXT(1ull << 63), CONTEXT(UINT64_MAX)};

    start();
    for (int tagged = 0; tagged < 2; tagged++) {
        for (size_t i = 0; i < COUNT(contexts); i++)
            OK(tagged ? fi_trecv(b.ep, NULL, 0, NULL, ANY, 1, 0, contexts[i])
                      : fi_recv(b.ep, NULL, 0, NULL, ANY, contexts[i]));
        for (size_t i = COUNT(contexts); i-- > 0;) {
            OK(fi_cancel(&b.ep->fid, contexts[i]));
            SAME(failed(b, contexts[i], FI_ECANCELED).flags, FI_RECV | (tagged ? FI_TAGGED : FI_MSG));
            OK(fi_cancel(&b.ep->fid, contexts[i]));
            OK(fi_tsend(a.ep, NULL, 0, NULL, b.address, 2, contexts[i]));
            SAME(done(a, contexts[i]).flags, FI_SEND | FI_TAGGED);
        }
    }
    nothing_left(b);
}

CASE(one_buffer_takes_many_messages)
{
    enum { LEN = 40000, LEAST = 12000 };
    static const size_t lens[] = {5, 0, 9000, 100, 20000};
    size_t least = LEAST, len = sizeof least;
    struct iovec into = {filled(LEN, -1), LEN};
    struct fi_msg message = {&into, NULL, 1, ANY, CONTEXT(UINT64_MAX), 0};
    char *end = into.iov_base;

    hints->caps |= FI_MULTI_RECV;
    start();
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, len));
    least = 0;
    OK(fi_getopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, &len));
    SAME(least, LEAST);
    OK(fi_recvmsg(b.ep, &message, FI_MULTI_RECV));
    for (size_t i = 0; i < COUNT(lens); i++) {
        OK(fi_send(a.ep, filled(lens[i], i), lens[i], NULL, b.address, NULL));
        struct fi_cq_tagged_entry entry = done(b, message.context);
        SAME(entry.flags, FI_RECV | FI_MSG);
        TRUE((char *)entry.buf >= end && entry.len == lens[i] && holds(entry.buf, entry.len, i));
        end = (char *)entry.buf + entry.len;
    }
    TRUE(end <= (char *)into.iov_base + LEN);
    SAME(done(b, message.context).flags, FI_MULTI_RECV);

    OK(fi_recvmsg(b.ep, &message, FI_MULTI_RECV));
    OK(fi_cancel(&b.ep->fid, message.context));
    SAME(failed(b, message.context, FI_ECANCELED).flags, FI_MULTI_RECV);
}

CASE(match_complete_waits_for_the_receive)
{
    start();
    OK(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){.addr = b.address, .tag = 1}, FI_MATCH_COMPLETE));
    flush(a, b);
    nothing_left(a);
    OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 1, 0, NULL));
    done(a, NULL);
}
