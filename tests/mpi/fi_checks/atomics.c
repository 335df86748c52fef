/* Atomic operations, fences, and the order of one-sided operations. */
#include "rig.h"

#include <rdma/fi_atomic.h>

static uint64_t start_with(void *memory, size_t len)
{
    ask_for_rma(0);
    hints->caps |= FI_ATOMIC | FI_FENCE;
    start();
    return expose(memory, len, BOTH);
}

/* What fi_atomic(3) says of each operation. The bitwise ones go through integers. */
#define EXPECTED(old, operand, compare, op)                                                        \
    (op == FI_MIN            ? (operand < old ? operand : old)                                     \
     : op == FI_MAX          ? (operand > old ? operand : old)                                     \
     : op == FI_SUM          ? old + operand                                                       \
     : op == FI_PROD         ? old * operand                                                       \
     : op == FI_LOR          ? old || operand                                                      \
     : op == FI_LAND         ? old && operand                                                      \
     : op == FI_LXOR         ? !old != !operand                                                    \
     : op == FI_BOR          ? old | operand                                                       \
     : op == FI_BAND         ? old & operand                                                       \
     : op == FI_BXOR         ? old ^ operand                                                       \
     : op == FI_ATOMIC_READ  ? old                                                                 \
     : op == FI_ATOMIC_WRITE ? operand                                                             \
     : op == FI_CSWAP        ? (compare == old ? operand : old)                                    \
     : op == FI_CSWAP_NE     ? (compare != old ? operand : old)                                    \
     : op == FI_CSWAP_LE     ? (compare <= old ? operand : old)                                    \
     : op == FI_CSWAP_LT     ? (compare < old ? operand : old)                                     \
     : op == FI_CSWAP_GE     ? (compare >= old ? operand : old)                                    \
     : op == FI_CSWAP_GT     ? (compare > old ? operand : old)                                     \
                             : (operand & compare) | (old & ~compare))

static void put(enum fi_datatype type, void *array, size_t at, int value)
{
    if (type == FI_FLOAT)
        ((float *)array)[at] = (float)value;
    else if (type == FI_DOUBLE)
        ((double *)array)[at] = value;
    else if (type == FI_INT32 || type == FI_UINT32)
        ((int32_t *)array)[at] = value;
    else
        ((int64_t *)array)[at] = value;
}

CASE(every_atomic_that_is_offered_does_what_the_manual_says)
{
    static const int olds[] = {6, 6, 6, 0}, operands[] = {3, 12, 0, 5}, compares[] = {5, 6, 7, 0};
    static const uint64_t families[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
    char *target = malloc(5 * 32), *operand = target + 32, *compare = operand + 32;
    char *result = compare + 32, *wanted = result + 32;
    uint64_t key = start_with(target, 32);
    int offered = 0;

    for (int each = 0; each < FI_DATATYPE_LAST * FI_ATOMIC_OP_LAST * 3; each++) {
        int family = each % 3, op = each / 3 % FI_ATOMIC_OP_LAST, type = each / 3 / FI_ATOMIC_OP_LAST;
        struct fi_atomic_attr attr;
        size_t count;
        int answer = fi_query_atomic(domain, type, op, &attr, families[family]);
        SAME(family == 0   ? fi_atomicvalid(a.ep, type, op, &count)
             : family == 1 ? fi_fetch_atomicvalid(a.ep, type, op, &count)
                           : fi_compare_atomicvalid(a.ep, type, op, &count),
             answer);
        if (answer == -FI_EOPNOTSUPP)
            continue;
        TRUE(answer == 0 && count == attr.count && count >= COUNT(olds));
        offered++;
        for (size_t at = 0; at < COUNT(olds); at++) {
            put(type, target, at, olds[at]);
            put(type, operand, at, operands[at]);
            put(type, compare, at, compares[at]);
            put(type, wanted, at, EXPECTED(olds[at], operands[at], compares[at], op));
        }
        memset(result, 0xff, 32);
        OK(family == 0   ? fi_atomic(a.ep, operand, 4, NULL, b.address, 0, key, type, op, CONTEXT(1))
           : family == 1 ? fi_fetch_atomic(a.ep, op == FI_ATOMIC_READ ? NULL : operand, 4, NULL, result, NULL,
                                           b.address, 0, key, type, op, CONTEXT(1))
                         : fi_compare_atomic(a.ep, operand, 4, NULL, compare, NULL, result, NULL, b.address, 0,
                                             key, type, op, CONTEXT(1)));
        SAME(done(a, CONTEXT(1)).flags, FI_ATOMIC | (family ? FI_READ : FI_WRITE));
        OK(memcmp(target, wanted, 4 * attr.size));
        for (size_t at = 0; at < COUNT(olds); at++)
            put(type, wanted, at, olds[at]);
        TRUE(family == 0 || memcmp(result, wanted, 4 * attr.size) == 0);
    }
    /* Four types of integer have all 11 + 12 + 7. Two of floating point lack the bitwise ones. */
    SAME(offered, 4 * 30 + 2 * 23);
    nothing_left(b);
}

CASE(atomics_take_vectors_and_messages_and_are_counted)
{
    static uint32_t target[3];
    uint32_t operand[] = {1, 2, 3}, compare[] = {0, 8, 0}, result[3];
    struct fi_ioc operands[] = {{operand, 1}, {operand + 1, 2}}, compares[] = {{compare, 2}, {compare + 2, 1}};
    struct fi_ioc results[] = {{result + 1, 2}, {result, 1}};
    uint64_t key = start_with(target, sizeof target);
    struct fi_rma_ioc far = {0, 3, key};
    struct fi_msg_atomic message = {operands, NULL, 2, b.address, &far, 1, FI_UINT32, FI_SUM, NULL, 0};

    bind_flags |= FI_SELECTIVE_COMPLETION;
    struct fid_cntr *reads = open_counter(FI_WAIT_UNSPEC), *writes = open_counter(FI_WAIT_UNSPEC);
    a = open_port(open_cq());
    OK(fi_ep_bind(a.ep, &reads->fid, FI_READ) || fi_ep_bind(a.ep, &writes->fid, FI_WRITE) || fi_enable(a.ep));

    OK(fi_atomicv(a.ep, operands, NULL, 2, b.address, 0, key, FI_UINT32, FI_SUM, NULL));
    OK(fi_atomicmsg(a.ep, &message, FI_INJECT));
    OK(fi_fetch_atomicv(a.ep, operands, NULL, 2, results, NULL, 2, b.address, 0, key, FI_UINT32, FI_SUM, NULL));
    OK(fi_cntr_wait(reads, 1, PATIENCE_MS));
    TRUE(result[1] == 2 && result[2] == 4 && result[0] == 6);
    OK(fi_fetch_atomicmsg(a.ep, &message, results, NULL, 2, FI_COMPLETION));
    done(a, NULL);
    OK(fi_compare_atomicv(a.ep, operands, NULL, 2, compares, NULL, 2, results, NULL, 2, b.address, 0, key,
                          FI_UINT32, FI_CSWAP, NULL));
    OK(fi_cntr_wait(reads, 3, PATIENCE_MS));
    TRUE(target[0] == 4 && target[1] == 2 && target[2] == 12);
    message.op = FI_CSWAP_NE;
    OK(fi_compare_atomicmsg(a.ep, &message, compares, NULL, 2, results, NULL, 2, 0));
    OK(fi_inject_atomic(a.ep, operand, 3, b.address, 0, key, FI_UINT32, FI_PROD));
    memset(operand, 0, sizeof operand);
    OK(fi_cntr_wait(writes, 3, PATIENCE_MS));
    TRUE(target[0] == 1 && target[1] == 4 && target[2] == 9 && fi_cntr_read(reads) == 4);
    nothing_left(a);
}

CASE(a_bad_atomic_is_refused_and_changes_nothing)
{
    static uint64_t target[2], operand[300] = {1};
    uint64_t key = start_with(target, sizeof target);
    struct fi_atomic_attr attr;

    SAME(fi_atomic(a.ep, operand, 1, NULL, b.address, 0, key, FI_UINT8, FI_SUM, NULL), -FI_EOPNOTSUPP);
    SAME(fi_atomic(a.ep, operand, 1, NULL, b.address, 0, key, FI_UINT64, FI_CSWAP, NULL), -FI_EOPNOTSUPP);
    SAME(fi_atomic(a.ep, operand, 1, NULL, b.address, 4, key, FI_UINT64, FI_SUM, NULL), -FI_EINVAL);
    SAME(fi_atomic(a.ep, operand, 0, NULL, b.address, 0, key, FI_UINT64, FI_SUM, NULL), -FI_EINVAL);
    SAME(fi_atomic(a.ep, NULL, 1, NULL, b.address, 0, key, FI_UINT64, FI_SUM, NULL), -FI_EINVAL);
    SAME(fi_atomic(a.ep, operand, 257, NULL, b.address, 0, key, FI_UINT64, FI_SUM, NULL), -FI_EMSGSIZE);
    SAME(fi_inject_atomic(a.ep, operand, 28, b.address, 0, key, FI_UINT64, FI_SUM), -FI_EMSGSIZE);
    SAME(fi_query_atomic(domain, FI_UINT64, FI_SUM, &attr, FI_TAGGED), -FI_EOPNOTSUPP);
    SAME(fi_query_atomic(domain, FI_UINT64, FI_SUM, &attr, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC), -FI_EBADFLAGS);

    OK(fi_atomic(a.ep, operand, 1, NULL, b.address, 16, key, FI_UINT64, FI_SUM, CONTEXT(1)));
    SAME(failed(a, CONTEXT(1), FI_EACCES).flags, FI_ATOMIC | FI_WRITE);
    OK(fi_inject_atomic(a.ep, operand, 1, b.address, 0, expose(target, 8, FI_REMOTE_WRITE), FI_UINT64, FI_SUM));
    failed(a, NULL, FI_EACCES);
    TRUE(target[0] == 0 && target[1] == 0);
    /* The first of these two numbers is in the region, and the NIC may have changed it. */
    OK(fi_atomic(a.ep, operand, 2, NULL, b.address, 8, key, FI_UINT64, FI_SUM, CONTEXT(2)));
    failed(a, CONTEXT(2), FI_EREMOTEIO);
}

CASE(each_kind_of_fenced_operation_waits_for_an_earlier_send)
{
    enum { LEN = 20000 };
    static uint64_t target, one = 1, found;
    uint64_t key = start_with(&target, 8);
    struct iovec out = {&one, 8}, in = {&found, 8};
    struct fi_rma_iov far = {0, 8, key};
    struct fi_msg_rma transfer = {&out, NULL, 1, b.address, &far, 1, CONTEXT(2), 0};
    struct fi_msg_atomic atomic = {&(struct fi_ioc){&one, 1}, NULL, 1, b.address, &(struct fi_rma_ioc){0, 1, key},
                                   1, FI_UINT64, FI_SUM, CONTEXT(2), 0};
    struct fi_msg message = {&out, NULL, 1, b.address, CONTEXT(2), 0};

    for (int kind = 0; kind < 4; kind++) {
        OK(fi_tsend(a.ep, filled(LEN, 1), LEN, NULL, b.address, 1, CONTEXT(1)));
        transfer.msg_iov = kind == 0 ? &out : &in;
        OK(kind == 0   ? fi_writemsg(a.ep, &transfer, FI_FENCE)
           : kind == 1 ? fi_atomicmsg(a.ep, &atomic, FI_FENCE)
           : kind == 2 ? fi_readmsg(a.ep, &transfer, FI_FENCE)
                       : fi_sendmsg(a.ep, &message, FI_FENCE));
        nothing_left(a);
        OK(fi_trecv(b.ep, filled(LEN, 0), LEN, NULL, ANY, 1, 0, NULL));
        done(b, NULL);
        done(a, CONTEXT(1));
        done(a, CONTEXT(2));
    }
    SAME(found, 2);
}

CASE(the_order_that_a_card_keeps_is_offered_and_no_more)
{
    const uint64_t atomic = FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
    const uint64_t unkept[] = {FI_ORDER_WAR, FI_ORDER_RMA_WAR, FI_ORDER_RAR, FI_ORDER_SAW, FI_ORDER_WAS};

    ask_for_rma(0);
    hints->caps = FI_ATOMIC;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = atomic | FI_ORDER_RMA_WAW | FI_ORDER_RAW;
    OK(get_info());
    SAME(info->caps & (FI_RMA | FI_MSG | FI_READ | FI_REMOTE_WRITE), FI_READ | FI_REMOTE_WRITE);
    SAME(info->ep_attr->max_order_war_size, 256 * 8);
    SAME(info->ep_attr->max_order_waw_size, info->ep_attr->max_msg_size);
    SAME(info->ep_attr->max_order_raw_size, info->ep_attr->max_msg_size);
    for (size_t i = 0; i < COUNT(unkept); i++) {
        hints->tx_attr->msg_order = unkept[i];
        SAME(get_info(), -FI_ENODATA);
    }
}
