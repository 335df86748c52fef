/* Operations whose success has no entry. */
#include "rig.h"

#include <malloc.h>

/* Tries again while there is no room. If there never is, the case's alarm ends it. */
#define POST(call)                                                                                 \
    do {                                                                                           \
        ssize_t outcome;                                                                           \
        while ((outcome = (call)) == -FI_EAGAIN) {}                                                \
        OK(outcome);                                                                               \
    } while (0)

CASE(silent_operations_make_room_though_no_queue_is_read)
{
    static uint64_t word;

    ask_for_rma(0);
    hints->tx_attr->size = hints->rx_attr->size = 4;
    bind_flags |= FI_SELECTIVE_COMPLETION;
    start();
    uint64_t key = expose(&word, 8, FI_REMOTE_WRITE);
    OK(fi_inject_write(a.ep, "x", 1, b.address, 8, key));
    for (uint64_t i = 0; i < 100; i++) {
        POST(fi_inject_write(a.ep, &i, 8, b.address, 0, key));
        POST(fi_trecv(b.ep, NULL, 0, NULL, ANY, 1, 0, NULL));
        POST(fi_tsend(a.ep, NULL, 0, NULL, b.address, 1, NULL));
    }
    failed(a, NULL, FI_EACCES);
    nothing_left(a);
    nothing_left(b);
}

CASE(silent_operations_of_one_context_make_room_for_another)
{
    hints->tx_attr->size = 4;
    bind_flags |= FI_SELECTIVE_COMPLETION;
    start();
    struct port scalable = open_scalable(2);
    struct port idle = open_context(scalable, FI_TRANSMIT, 0), busy = open_context(scalable, FI_TRANSMIT, 1);
    for (int i = 0; i < 4; i++)
        OK(fi_tsend(idle.ep, NULL, 0, NULL, b.address, 1, NULL));
    POST(fi_tsendmsg(busy.ep, &(struct fi_msg_tagged){.addr = b.address, .context = CONTEXT(1)}, FI_COMPLETION));
    done(busy, CONTEXT(1));
}

static size_t allocated(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

CASE(silent_operations_do_not_pile_up)
{
    enum { ROUNDS = 400, EACH = 100 };
    static char memory[200];
    size_t before = 0;

    ask_for_rma(0);
    start();
    uint64_t key = expose(memory, sizeof memory, FI_REMOTE_WRITE);
    for (int round = 0; round < ROUNDS; round++) {
        if (round == 10)
            before = allocated();
        for (int i = 0; i < EACH; i++)
            OK(fi_inject_writedata(a.ep, (char[200]){0}, 200, i, b.address, 0, key));
        for (int i = 0; i < EACH; i++)
            done(b, NULL);
    }
    /* The copies alone come to 7 MiB. */
    TRUE(allocated() < before + (1 << 20));
}

CASE(a_discarded_claim_has_an_entry_only_if_it_asks)
{
    struct fi_context context;
    struct fi_msg_tagged message = {.addr = ANY, .tag = 1, .context = &context};

    bind_flags |= FI_SELECTIVE_COMPLETION;
    start();
    for (int asks = 0; asks < 2; asks++) {
        OK(fi_tinject(a.ep, NULL, 0, b.address, 1));
        flush(a, b);
        OK(fi_trecvmsg(b.ep, &message, FI_PEEK | FI_CLAIM | FI_COMPLETION));
        done(b, &context);
        OK(fi_trecvmsg(b.ep, &message, FI_CLAIM | FI_DISCARD | (asks ? FI_COMPLETION : 0)));
        if (asks)
            done(b, &context);
        nothing_left(b);
    }
}
