/* Attributes and values that a caller gives are kept, or refused. */
#include "rig.h"

/* One change to what fi_getinfo gave, which `call` must refuse. */
#define REFUSES(call, field, value)                                                                \
    do {                                                                                           \
        __typeof__(field) before = field;                                                          \
        field = (value);                                                                           \
        SAME(call, -FI_EINVAL);                                                                    \
        field = before;                                                                            \
    } while (0)

CASE(objects_refuse_attributes_that_were_not_offered)
{
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){&attr, 8}, .iov_count = 1, .auth_key = (uint8_t[8]){1}};
    struct fid_domain *other;
    struct fid_mr *region;
    struct fid_ep *ep;

    open_domain();
    REFUSES(fi_endpoint(domain, info, &ep, NULL), info->tx_attr->msg_order, FI_ORDER_SAW);
    REFUSES(fi_endpoint(domain, info, &ep, NULL), info->rx_attr->comp_order, FI_ORDER_STRICT);
    REFUSES(fi_endpoint(domain, info, &ep, NULL), info->tx_attr->inject_size, 221);
    REFUSES(fi_endpoint(domain, info, &ep, NULL), info->ep_attr->max_order_waw_size, 8);
    REFUSES(fi_endpoint(domain, info, &ep, NULL), info->ep_attr->auth_key_size, 8);
    REFUSES(fi_domain(fabric, info, &other, NULL), info->domain_attr->auth_key_size, 8);
    REFUSES(fi_domain(fabric, info, &other, NULL), info->domain_attr->cq_data_size, 9);
    REFUSES(fi_mr_regattr(domain, &attr, 0, &region), attr.auth_key_size, 8);
}

CASE(a_context_is_told_what_it_has)
{
    struct fi_tx_attr tx = {0};
    struct fi_rx_attr rx = {0};
    struct fid_ep *ep;

    hints->tx_attr->size = 100;
    hints->rx_attr->size = 200;
    open_domain();
    struct fid_ep *scalable = open_scalable(1).ep;
    REFUSES(fi_tx_context(scalable, 0, &tx, &ep, NULL), tx.msg_order, FI_ORDER_SAW);
    REFUSES(fi_tx_context(scalable, 0, &tx, &ep, NULL), tx.caps, FI_RMA);
    REFUSES(fi_tx_context(scalable, 0, &tx, &ep, NULL), tx.size, 101);
    REFUSES(fi_rx_context(scalable, 0, &rx, &ep, NULL), rx.msg_order, FI_ORDER_WAW);
    REFUSES(fi_rx_context(scalable, 0, &rx, &ep, NULL), rx.caps, FI_TAGGED | FI_DIRECTED_RECV);

    tx.caps = FI_TAGGED;
    OK(fi_tx_context(scalable, 0, &tx, &ep, NULL));
    close_later(&ep->fid);
    SAME(tx.caps, FI_TAGGED | FI_SEND);
    TRUE(tx.msg_order == FI_ORDER_SAS && tx.size == 100 && tx.inject_size == 220);
    OK(fi_rx_context(scalable, 0, &rx, &ep, NULL));
    close_later(&ep->fid);
    SAME(rx.caps, FI_MSG | FI_TAGGED | FI_RECV);
    TRUE(rx.msg_order == FI_ORDER_SAS && rx.size == 200);
}

CASE(narrow_transmit_caps_leave_the_receive_side_whole)
{
    static uint64_t word;

    ask_for_rma(0);
    hints->tx_attr->caps = FI_RMA | FI_WRITE;
    start();
    SAME(info->tx_attr->caps, FI_RMA | FI_WRITE);
    SAME(info->rx_attr->caps, FI_MSG | FI_TAGGED | FI_RECV | FI_RMA | FI_REMOTE_READ | FI_REMOTE_WRITE);
    OK(fi_inject_writedata(a.ep, "12345678", 8, 42, b.address, 0, expose(&word, 8, FI_REMOTE_WRITE)));
    SAME(done(b, NULL).data, 42);
}

CASE(a_directed_receive_hears_every_transmit_context)
{
    hints->caps = FI_TAGGED | FI_NAMED_RX_CTX;
    open_domain();
    struct port sender = open_scalable(3);
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    OK(get_info());
    b = open_port(open_cq());
    OK(fi_enable(b.ep));
    for (int index = 0; index < 3; index++) {
        OK(fi_trecv(b.ep, NULL, 0, NULL, sender.address, 1, 0, CONTEXT(index)));
        OK(fi_tinject(open_context(sender, FI_TRANSMIT, index).ep, NULL, 0, b.address, 1));
        done(b, CONTEXT(index));
    }
}

CASE(every_call_carries_64_bits_of_remote_data)
{
    static uint64_t word;
    const uint64_t wide = 0xfedcba9800000000;

    ask_for_rma(0);
    hints->domain_attr->cq_data_size = 8;
    start();
    SAME(info->domain_attr->cq_data_size, 8);
    uint64_t key = expose(&word, 8, FI_REMOTE_WRITE);
    struct fi_msg_tagged message = {.addr = b.address, .data = wide + 5};
    struct fi_msg_rma write = {.msg_iov = &(struct iovec){(void *)&wide, 8}, .iov_count = 1, .addr = b.address,
                               .rma_iov = &(struct fi_rma_iov){0, 8, key}, .rma_iov_count = 1, .data = wide + 8};
    OK(fi_senddata(a.ep, NULL, 0, NULL, wide, b.address, NULL));
    OK(fi_injectdata(a.ep, NULL, 0, wide + 1, b.address));
    OK(fi_sendmsg(a.ep, &(struct fi_msg){.addr = b.address, .data = wide + 2}, FI_REMOTE_CQ_DATA));
    OK(fi_tsenddata(a.ep, NULL, 0, NULL, wide + 3, b.address, 0, NULL));
    OK(fi_tinjectdata(a.ep, NULL, 0, wide + 4, b.address, 0));
    OK(fi_tsendmsg(a.ep, &message, FI_REMOTE_CQ_DATA));
    for (int i = 0; i < 6; i++) {
        OK(i < 3 ? fi_recv(b.ep, NULL, 0, NULL, ANY, NULL) : fi_trecv(b.ep, NULL, 0, NULL, ANY, 0, 0, NULL));
        SAME(done(b, NULL).data, wide + i);
    }
    OK(fi_writedata(a.ep, &wide, 8, NULL, wide + 6, b.address, 0, key, NULL));
    SAME(done(b, NULL).data, wide + 6);
    OK(fi_inject_writedata(a.ep, &wide, 8, wide + 7, b.address, 0, key));
    SAME(done(b, NULL).data, wide + 7);
    OK(fi_writemsg(a.ep, &write, FI_REMOTE_CQ_DATA));
    SAME(done(b, NULL).data, wide + 8);

    /* Without the flag, the field means nothing. */
    OK(fi_tsendmsg(a.ep, &message, 0));
    OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 0, 0, NULL));
    SAME(done(b, NULL).flags & FI_REMOTE_CQ_DATA, 0);
}

CASE(an_alias_differs_only_in_its_flags)
{
    struct fid_ep *alias = NULL;
    uint64_t flags = FI_TRANSMIT;

    bind_flags |= FI_SELECTIVE_COMPLETION;
    start();
    SAME(fi_ep_alias(a.ep, &alias, FI_COMPLETION), -FI_EINVAL);
    OK(fi_ep_alias(a.ep, &alias, FI_TRANSMIT | FI_COMPLETION));
    close_later(&alias->fid);
    SAME(fi_close(&a.ep->fid), -FI_EBUSY);
    OK(fi_control(&a.ep->fid, FI_GETOPSFLAG, &flags));
    SAME(flags, 0);
    OK(fi_tsend(a.ep, NULL, 0, NULL, b.address, 1, CONTEXT(1)));
    OK(fi_tsend(alias, NULL, 0, NULL, b.address, 1, CONTEXT(2)));
    done(a, CONTEXT(2));
    close_now(&alias->fid);
    flush(a, b);
    nothing_left(a);
}

CASE(a_receive_takes_a_level_of_completion)
{
    hints->rx_attr->op_flags = FI_TRANSMIT_COMPLETE;
    start();
    OK(fi_recvmsg(b.ep, &(struct fi_msg){.addr = ANY, .context = CONTEXT(1)}, FI_TRANSMIT_COMPLETE));
    OK(fi_inject(a.ep, NULL, 0, b.address));
    done(b, CONTEXT(1));
}
