/* What is offered, and opening, binding and closing. */
#include "rig.h"

#include <rdma/fi_collective.h>

/* One wish that cannot be met, on hints that otherwise can. */
#define REFUSED(field, value)                                                                      \
    do {                                                                                           \
        __typeof__(hints->field) before = hints->field;                                            \
        hints->field = (value);                                                                    \
        SAME(get_info(), -FI_ENODATA);                                                             \
        hints->field = before;                                                                     \
    } while (0)

CASE(what_does_not_work_is_not_offered)
{
    REFUSED(caps, FI_MSG | FI_COLLECTIVE);
    REFUSED(caps, FI_TAGGED | FI_HMEM);
    REFUSED(caps, FI_RMA); /* without FI_MR_PROV_KEY */
    REFUSED(caps, FI_ATOMIC);
    REFUSED(addr_format, FI_SOCKADDR_IN);
    REFUSED(ep_attr->type, FI_EP_MSG);
    REFUSED(ep_attr->type, FI_EP_DGRAM);
    REFUSED(ep_attr->rx_ctx_cnt, 65);
    REFUSED(ep_attr->rx_ctx_cnt, FI_SHARED_CONTEXT);
    REFUSED(tx_attr->inject_size, 221);
    REFUSED(tx_attr->msg_order, FI_ORDER_RAW);
    REFUSED(tx_attr->op_flags, FI_COMMIT_COMPLETE);
    REFUSED(rx_attr->size, (1 << 30) + 1);
    REFUSED(domain_attr->cq_data_size, 9);
    REFUSED(domain_attr->max_err_data, 513);
    REFUSED(domain_attr->tclass, FI_TC_SCAVENGER);
    REFUSED(tx_attr->tclass, FI_TC_DSCP | 46);
    REFUSED(ep_attr->protocol_version, 2);
    hints->domain_attr->mr_mode = FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    REFUSED(caps, FI_RMA); /* without FI_MR_ALLOCATED */

    for (int level = FI_THREAD_SAFE; level <= FI_THREAD_ENDPOINT; level++) {
        hints->domain_attr->threading = level;
        OK(get_info());
        SAME(info->domain_attr->threading, level);
    }
    SAME(info->mode | info->tx_attr->mode | info->rx_attr->mode | info->domain_attr->mr_mode, 0);
    SAME(info->domain_attr->av_type, FI_AV_UNSPEC);
    SAME(info->caps & (FI_DIRECTED_RECV | FI_RMA | FI_NAMED_RX_CTX), 0);
}

CASE(a_class_that_only_describes_traffic_gets_best_effort)
{
    hints->tx_attr->tclass = FI_TC_BULK_DATA;
    hints->domain_attr->tclass = FI_TC_LOW_LATENCY;
    start();
    TRUE(info->tx_attr->tclass == FI_TC_BEST_EFFORT && info->domain_attr->tclass == FI_TC_BEST_EFFORT);
}

CASE(what_is_not_supported_says_so)
{
    struct fid_pep *passive;
    struct fid_ep *shared;
    struct fid_cq *cq;
    size_t count;

    start();
    SAME(fi_passive_ep(fabric, info, &passive, NULL), -FI_ENOSYS);
    SAME(fi_srx_context(domain, info->rx_attr, &shared, NULL), -FI_ENOSYS);
    SAME(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_MUTEX_COND}, &cq, NULL), -FI_ENOSYS);
    SAME(fi_barrier(a.ep, 0, NULL), -FI_ENOSYS);
    SAME(fi_connect(a.ep, NULL, NULL, 0), -FI_ENOSYS);
    SAME(fi_getopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &count, &count), -FI_ENOPROTOOPT);
}

CASE(mistakes_are_refused_and_change_nothing)
{
    char bytes[221] = "";
    struct iovec part = {bytes, sizeof bytes};
    struct fi_msg_tagged message = {.msg_iov = &part, .iov_count = 1};

    start();
    struct port bare = open_port(NULL);
    SAME(fi_enable(bare.ep), -FI_ENOCQ);
    SAME(fi_send(bare.ep, bytes, 1, NULL, b.address, NULL), -FI_EOPBADSTATE);
    SAME(fi_ep_bind(a.ep, &b.cq->fid, FI_RECV), -FI_EOPBADSTATE);
    SAME(fi_close(&a.cq->fid), -FI_EBUSY);
    SAME(fi_close(&av->fid), -FI_EBUSY);
    SAME(fi_close(&domain->fid), -FI_EBUSY);
    SAME(fi_tinject(a.ep, bytes, sizeof bytes, b.address, 0), -FI_EMSGSIZE);
    SAME(fi_tsendmsg(a.ep, &message, FI_INJECT), -FI_EMSGSIZE);
    SAME(fi_tsendmsg(a.ep, &message, FI_TRIGGER), -FI_EBADFLAGS);
    SAME(fi_trecvmsg(a.ep, &message, FI_CLAIM), -FI_EINVAL);
    SAME(fi_tsend(a.ep, bytes, 1, NULL, b.address, 1ull << 56, NULL), -FI_EINVAL);
    SAME(fi_tsend(a.ep, bytes, 1, NULL, 77, 0, NULL), -FI_EINVAL);
    SAME(fi_tsend(a.ep, bytes, 1, NULL, ANY, 0, NULL), -FI_EINVAL);
    SAME(fi_tsend(a.ep, NULL, 1, NULL, b.address, 0, NULL), -FI_EINVAL);
    SAME(fi_tinject(a.ep, NULL, 1, b.address, 0), -FI_EINVAL);
    SAME(fi_av_remove(av, &b.address, 1, FI_MORE), -FI_EBADFLAGS);
    flush(a, b);
    nothing_left(a);
}

CASE(a_bad_variable_keeps_the_domain_shut)
{
    struct fid_domain *other;

    start();
    setenv("FI_TAGWIRE_OFFLOAD", "sometimes", 1);
    SAME(fi_domain(fabric, info, &other, NULL), -FI_EINVAL);
    setenv("FI_TAGWIRE_OFFLOAD", " OFF ", 1);
    OK(fi_domain(fabric, info, &other, NULL));
    OK(fi_close(&other->fid));
}

CASE(a_removed_number_goes_to_the_next_address)
{
    char names[3][32], text[128];
    fi_addr_t numbers[3];
    int errors[3];
    size_t len = 0;

    start();
    SAME(fi_getname(&a.ep->fid, NULL, &len), -FI_ETOOSMALL);
    SAME(len, sizeof *names);
    flush(a, b);
    for (int i = 0; i < 3; i++)
        OK(fi_av_lookup(av, i ? b.address : a.address, names[i], &len));
    len = sizeof text;
    OK(strncmp(fi_av_straddr(av, names[0], text, &len), "tagwire://", 10));
    SAME(len, strlen(text) + 1);

    OK(fi_av_remove(av, &b.address, 1, 0));
    SAME(fi_tinject(a.ep, NULL, 0, b.address, 0), -FI_EINVAL);
    names[1][9] ^= 1;
    SAME(fi_av_insert(av, names, 3, numbers, FI_SYNC_ERR, errors), 2);
    TRUE(numbers[0] == b.address && numbers[1] == FI_ADDR_NOTAVAIL && numbers[2] == 2);
    TRUE(errors[0] == 0 && errors[1] == FI_EINVAL);
    a.address = numbers[0];
    flush(a, a);
    for (int i = 0; i < 3000; i++) {
        b.address = insert(b.ep);
        if (i % 250 == 3)
            flush(a, b);
    }
}

CASE(sizes_in_the_endpoints_own_info_are_exact)
{
    open_domain();
    info->tx_attr->size = 3;
    info->rx_attr->size = 5;
    a = open_port(open_cq());
    OK(fi_enable(a.ep));
    for (int i = 0; i <= 3; i++)
        SAME(fi_tsend(a.ep, NULL, 0, NULL, a.address, 1, NULL), i < 3 ? 0 : -FI_EAGAIN);
    for (int i = 0; i <= 5; i++)
        SAME(fi_trecv(a.ep, NULL, 0, NULL, ANY, 2, 0, NULL), i < 5 ? 0 : -FI_EAGAIN);
    done(a, NULL);
    OK(fi_tsend(a.ep, NULL, 0, NULL, a.address, 1, NULL));
    SAME(fi_tsend(a.ep, NULL, 0, NULL, a.address, 1, NULL), -FI_EAGAIN);
}

CASE(domains_share_the_device_and_tags_can_have_all_bits)
{
    hints->ep_attr->mem_tag_format = UINT64_MAX;
    start();
    struct port first = a;
    start();
    OK(fi_trecv(first.ep, NULL, 0, NULL, ANY, UINT64_MAX >> 1, 0, CONTEXT(1)));
    OK(fi_trecv(first.ep, NULL, 0, NULL, ANY, UINT64_MAX, 0, CONTEXT(2)));
    OK(fi_tinject(b.ep, NULL, 0, insert(first.ep), UINT64_MAX));
    SAME(done(first, CONTEXT(2)).tag, UINT64_MAX);
}

/* Whichever context sends, each message reaches the context that it names and no other. */
static void named_contexts(uint64_t caps)
{
    enum { CONTEXTS = 3 };
    struct port tx[CONTEXTS], rx[CONTEXTS];
    struct fid_ep *scalable, *extra;

    hints->caps = FI_TAGGED | FI_NAMED_RX_CTX | caps;
    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = CONTEXTS;
    av_attr.rx_ctx_bits = 2;
    open_domain();
    for (int c = 0; c < CONTEXTS; c++)
        tx[c].cq = open_cq(), rx[c].cq = open_cq();
    OK(fi_scalable_ep(domain, info, &scalable, NULL));
    close_later(&scalable->fid);
    OK(fi_scalable_ep_bind(scalable, &av->fid, 0));
    OK(fi_enable(scalable));
    fi_addr_t address = insert(scalable);
    for (int c = 0; c < CONTEXTS; c++) {
        OK(fi_tx_context(scalable, c, info->tx_attr, &tx[c].ep, NULL));
        OK(fi_rx_context(scalable, c, info->rx_attr, &rx[c].ep, NULL));
        for (int receives = 0; receives < 2; receives++) {
            struct port port = receives ? rx[c] : tx[c];
            close_later(&port.ep->fid);
            OK(fi_ep_bind(port.ep, &port.cq->fid, receives ? FI_RECV : FI_TRANSMIT));
            OK(fi_enable(port.ep));
        }
    }
    SAME(fi_rx_context(scalable, CONTEXTS, NULL, &extra, NULL), -FI_EINVAL);
    SAME(fi_close(&scalable->fid), -FI_EBUSY);

    for (int from = 0; from < CONTEXTS; from++) {
        for (int to = 0; to < CONTEXTS; to++)
            OK(fi_trecv(rx[to].ep, NULL, 0, NULL, address, 0, 0xff, CONTEXT(to)));
        for (int to = CONTEXTS - 1; to >= 0; to--) {
            OK(fi_tsend(tx[from].ep, NULL, 0, NULL, fi_rx_addr(address, to, 2), to, CONTEXT(9)));
            SAME(done(rx[to], CONTEXT(to)).tag, to);
            done(tx[from], CONTEXT(9));
        }
    }
    close_all();
}

CASE(senders_name_contexts)
{
    named_contexts(0);
    named_contexts(FI_DIRECTED_RECV);
}

CASE(a_closed_peer_is_an_error_with_a_text)
{
    char text[512];

    start();
    struct port gone = {.cq = b.cq};
    OK(fi_endpoint(domain, info, &gone.ep, NULL));
    OK(fi_ep_bind(gone.ep, &av->fid, 0));
    OK(fi_ep_bind(gone.ep, &gone.cq->fid, bind_flags));
    OK(fi_enable(gone.ep));
    gone.address = insert(gone.ep);
    OK(fi_tsend(a.ep, filled(100000, 1), 100000, NULL, gone.address, 1, CONTEXT(1)));
    flush(a, gone);
    OK(fi_close(&gone.ep->fid));

    struct fi_cq_err_entry entry = failed(a, CONTEXT(1), FI_ECONNRESET);
    SAME(entry.flags, FI_SEND | FI_TAGGED);
    TRUE(strstr(fi_cq_strerror(a.cq, entry.prov_errno, entry.err_data, text, sizeof text), "has closed"));
    SAME(fi_tinject(a.ep, NULL, 0, gone.address, 0), -FI_ECONNRESET);
    flush(a, b);
}
