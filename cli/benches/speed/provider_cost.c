/*
 * provider_cost inject|send|receive WINDOW MESSAGES
 *
 * Passes windows of 8-byte messages between two endpoints, by the calls that Open MPI makes.
 * The named part runs inside `counted`, for callgrind.
 */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(holds) ((holds) ? (void)0 : (fprintf(stderr, "failed: %s\n", #holds), exit(1)))

enum { WIDEST = 64, WARM_UP = 16384, TAG = 7, RANK = 1 };

static struct side {
    struct fid_ep *ep;
    struct fid_cq *cq;
    fi_addr_t address;
    uint64_t words[WIDEST];
} sender, receiver;
static int window;

static void open_side(struct side *side, struct fid_domain *domain, struct fi_info *info, struct fid_av *av)
{
    char name[64];
    size_t len = sizeof name;

    MUST(!fi_endpoint(domain, info, &side->ep, NULL));
    MUST(!fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &side->cq, NULL));
    MUST(!fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
    MUST(!fi_ep_bind(side->ep, &av->fid, 0));
    MUST(!fi_enable(side->ep));
    MUST(!fi_getname(&side->ep->fid, name, &len));
    MUST(fi_av_insert(av, name, 1, &side->address, 0, NULL) == 1);
}

static void post_receives(void)
{
    for (int i = 0; i < window; i++)
        MUST(!fi_trecv(receiver.ep, receiver.words + i, 8, NULL, sender.address, TAG, 0, NULL));
}

static void inject(void)
{
    for (int i = 0; i < window; i++)
        MUST(!fi_tinjectdata(sender.ep, sender.words + i, 8, RANK, receiver.address, TAG));
}

static void post_sends(void)
{
    for (int i = 0; i < window; i++)
        MUST(!fi_tsenddata(sender.ep, sender.words + i, 8, NULL, RANK, receiver.address, TAG, NULL));
}

static void complete(struct side *side)
{
    struct fi_cq_tagged_entry entries[WIDEST];
    for (ssize_t left = window, got; left > 0; left -= got > 0 ? got : 0)
        MUST((got = fi_cq_read(side->cq, entries, WIDEST)) > 0 || got == -FI_EAGAIN);
}

static int finds_nothing(struct side *side)
{
    return fi_cq_read(side->cq, &(struct fi_cq_tagged_entry){0}, 1) == -FI_EAGAIN;
}

static void complete_receives(void) { complete(&receiver); }
static void complete_sends(void) { complete(&sender); }

__attribute__((noipa)) void counted(void (*work)(void))
{
    work();
    /* Or the call would become a jump. */
    __asm__ volatile("");
}

static void step(int is_counted, void (*work)(void))
{
    is_counted ? counted(work) : work();
}

int main(int argc, char **argv)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;

    MUST(argc == 4 && (window = atoi(argv[2])) > 0 && window <= WIDEST);
    int sends = !strcmp(argv[1], "send"), receives = !strcmp(argv[1], "receive");
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->fabric_attr->prov_name = strdup("tagwire");
    MUST(!fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info));
    MUST(!fi_fabric(info->fabric_attr, &fabric, NULL));
    MUST(!fi_domain(fabric, info, &domain, NULL));
    MUST(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_MAP}, &av, NULL));
    open_side(&sender, domain, info, av);
    open_side(&receiver, domain, info, av);

    for (int first = -WARM_UP; first < atoi(argv[3]); first += window) {
        for (int i = 0; i < window; i++)
            sender.words[i] = (uint64_t)(first + i);
        step(first >= 0 && receives, post_receives);
        /* A receiver polls in vain while it waits, which no message is charged for. */
        MUST(finds_nothing(&receiver) && (!sends || finds_nothing(&sender)));
        step(first >= 0 && !receives, sends ? post_sends : inject);
        step(first >= 0 && receives, complete_receives);
        if (sends)
            step(first >= 0, complete_sends);
        MUST(!memcmp(sender.words, receiver.words, sizeof sender.words));
    }
    MUST(!fi_close(&sender.ep->fid) && !fi_close(&receiver.ep->fid));
    return 0;
}
