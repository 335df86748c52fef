/*
 * fi_checks: the parts of libfabric's interface that fi_probe leaves out.
 *
 *   cc -std=c11 -O2 -Wall -Wextra -pthread *.c -lfabric -o fi_checks
 *   tagwire run -- ./fi_checks [CASE...]
 *
 * It prints "CASE result=WORD" for each case, and fails unless all are ok.
 */
#include "rig.h"

#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

struct fi_info *hints, *info;
struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
struct fi_av_attr av_attr;
uint64_t bind_flags = FI_TRANSMIT | FI_RECV;
struct fid_fabric *fabric;
struct fid_domain *domain;
struct fid_av *av;
struct port a, b;

static struct {
    const char *name;
    void (*run)(void);
} cases[128];
static struct fid *opened[64];
static size_t case_count, opened_count;

void add_case(const char *name, void (*run)(void))
{
    TRUE(case_count < COUNT(cases));
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void same(long long got, long long want, const char *what, const char *file, int line)
{
    if (got == want)
        return;
    fprintf(stderr, "%s:%d: %s is %lld (%#llx), not %lld (%#llx)\n", file, line, what, got, got, want, want);
    _exit(1);
}

void close_later(struct fid *fid)
{
    TRUE(opened_count < COUNT(opened));
    opened[opened_count++] = fid;
}

void close_now(struct fid *fid)
{
    size_t at = 0;
    while (opened[at] != fid)
        TRUE(++at < opened_count);
    memmove(&opened[at], &opened[at + 1], (--opened_count - at) * sizeof *opened);
    OK(fi_close(fid));
}

void close_all(void)
{
    while (opened_count > 0)
        OK(fi_close(opened[--opened_count]));
}

pid_t fork_case(void)
{
    pid_t child = fork();
    TRUE(child >= 0);
    if (child == 0) {
        alarm(2 * PATIENCE_MS / 1000);
        opened_count = 0;
    }
    return child;
}

int get_info(void)
{
    fi_freeinfo(info);
    info = NULL;
    return fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info);
}

void open_domain(void)
{
    OK(get_info());
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    close_later(&fabric->fid);
    OK(fi_domain(fabric, info, &domain, NULL));
    close_later(&domain->fid);
    OK(fi_av_open(domain, &av_attr, &av, NULL));
    close_later(&av->fid);
}

struct fid_cq *open_cq(void)
{
    struct fid_cq *cq;
    OK(fi_cq_open(domain, &cq_attr, &cq, NULL));
    close_later(&cq->fid);
    return cq;
}

struct fid_cntr *open_counter(enum fi_wait_obj wait)
{
    struct fid_cntr *counter;
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = wait}, &counter, NULL));
    close_later(&counter->fid);
    return counter;
}

fi_addr_t insert(struct fid_ep *ep)
{
    char name[64];
    size_t len = sizeof name;
    fi_addr_t address;
    OK(fi_getname(&ep->fid, name, &len));
    SAME(fi_av_insert(av, name, 1, &address, 0, NULL), 1);
    return address;
}

struct port open_port(struct fid_cq *cq)
{
    struct port port = {.cq = cq};
    OK(fi_endpoint(domain, info, &port.ep, NULL));
    close_later(&port.ep->fid);
    OK(fi_ep_bind(port.ep, &av->fid, 0));
    if (cq)
        OK(fi_ep_bind(port.ep, &cq->fid, bind_flags));
    port.address = insert(port.ep);
    return port;
}

void start(void)
{
    open_domain();
    a = open_port(open_cq());
    b = open_port(open_cq());
    OK(fi_enable(a.ep));
    OK(fi_enable(b.ep));
}

struct port open_scalable(size_t contexts)
{
    struct port port = {0};
    info->ep_attr->tx_ctx_cnt = info->ep_attr->rx_ctx_cnt = contexts;
    OK(fi_scalable_ep(domain, info, &port.ep, NULL));
    info->ep_attr->tx_ctx_cnt = info->ep_attr->rx_ctx_cnt = 1;
    close_later(&port.ep->fid);
    OK(fi_scalable_ep_bind(port.ep, &av->fid, 0));
    OK(fi_enable(port.ep));
    port.address = insert(port.ep);
    return port;
}

struct port open_context(struct port scalable, uint64_t direction, int index)
{
    struct port port = {.cq = open_cq(), .address = scalable.address};
    OK(direction == FI_RECV ? fi_rx_context(scalable.ep, index, NULL, &port.ep, NULL)
                            : fi_tx_context(scalable.ep, index, NULL, &port.ep, NULL));
    close_later(&port.ep->fid);
    OK(fi_ep_bind(port.ep, &port.cq->fid, direction | (bind_flags & FI_SELECTIVE_COMPLETION)));
    OK(fi_enable(port.ep));
    return port;
}

void ask_for_rma(int modes)
{
    hints->caps |= FI_RMA;
    hints->domain_attr->mr_mode = FI_MR_PROV_KEY | FI_MR_ALLOCATED | modes;
}

uint64_t expose(void *bytes, size_t len, uint64_t access)
{
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){bytes, len}, .iov_count = 1, .access = access};
    struct fid_mr *region;
    OK(fi_mr_regattr(domain, &attr, 0, &region));
    close_later(&region->fid);
    return fi_mr_key(region);
}

struct fi_cq_tagged_entry done(struct port port, void *context)
{
    struct fi_cq_tagged_entry entry;
    SAME(fi_cq_sread(port.cq, &entry, 1, NULL, PATIENCE_MS), 1);
    SAME(entry.op_context, context);
    return entry;
}

struct fi_cq_err_entry next_failure(struct port port, void *context)
{
    /* From libfabric 1.20 on, the entry is a word longer than older headers have it. */
    struct {
        struct fi_cq_err_entry entry;
        fi_addr_t source;
    } room = {0};
    struct fi_cq_tagged_entry unused;
    SAME(fi_cq_sread(port.cq, &unused, 1, NULL, PATIENCE_MS), -FI_EAVAIL);
    SAME(fi_cq_readerr(port.cq, &room.entry, 0), 1);
    SAME(room.entry.op_context, context);
    return room.entry;
}

struct fi_cq_err_entry failed(struct port port, void *context, int error)
{
    struct fi_cq_err_entry entry = next_failure(port, context);
    SAME(entry.err, error);
    return entry;
}

void nothing_left(struct port port)
{
    struct fi_cq_tagged_entry entry;
    SAME(fi_cq_sread(port.cq, &entry, 1, NULL, 20), -FI_EAGAIN);
}

void flush(struct port from, struct port to)
{
    struct fi_msg_tagged mark = {.addr = ANY, .tag = 0xf1005, .context = &mark};
    OK(fi_trecvmsg(to.ep, &mark, FI_COMPLETION));
    OK(fi_tinject(from.ep, NULL, 0, to.address, mark.tag));
    done(to, &mark);
}

static unsigned char byte(int seed, size_t at)
{
    return (unsigned char)(((uint32_t)seed * 977 + (uint32_t)at + 1) * 0x9e3779b1u >> 24);
}

unsigned char *filled(size_t len, int seed)
{
    unsigned char *bytes = malloc(len + 1);
    TRUE(bytes);
    for (size_t at = 0; at < len; at++)
        bytes[at] = byte(seed, at);
    return bytes;
}

bool holds(const void *bytes, size_t len, int seed)
{
    size_t at = 0;
    while (at < len && ((const unsigned char *)bytes)[at] == byte(seed, at))
        at++;
    return at == len;
}

int main(int argc, char **argv)
{
    int ran = 0, failures = 0;

    for (size_t i = 0; i < case_count; i++) {
        int status;
        bool chosen = argc == 1;
        for (int arg = 1; arg < argc; arg++)
            chosen |= strcmp(argv[arg], cases[i].name) == 0;
        if (!chosen)
            continue;
        if (fork_case() == 0) {
            hints = fi_allocinfo();
            hints->caps = FI_MSG | FI_TAGGED;
            hints->ep_attr->type = FI_EP_RDM;
            hints->fabric_attr->prov_name = strdup("tagwire");
            cases[i].run();
            close_all();
            exit(0);
        }
        TRUE(wait(&status) > 0);
        printf("%s result=%s\n", cases[i].name, status ? "failed" : "ok");
        fflush(stdout);
        ran++;
        failures += status != 0;
    }
    return ran == 0 || ran < argc - 1 ? 2 : failures > 0;
}
