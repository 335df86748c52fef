/* Two endpoints in one process, `a` and `b`, and ways to check what they report. */
#pragma once
#define _GNU_SOURCE
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SAME(got, want) same((long long)(got), (long long)(want), #got, __FILE__, __LINE__)
#define TRUE(condition) SAME(!!(condition), 1)
#define OK(call) SAME(call, 0)
#define CONTEXT(number) ((void *)(uintptr_t)(number))
#define ANY FI_ADDR_UNSPEC
#define BOTH (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define PATIENCE_MS 60000

/* Defines a case, which runs in a process of its own. */
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }           \
    static void name(void)

struct port {
    struct fid_ep *ep;
    struct fid_cq *cq;
    fi_addr_t address;
};

/* A case may change these before it opens anything. */
extern struct fi_info *hints;
extern struct fi_cq_attr cq_attr;
extern struct fi_av_attr av_attr;
extern uint64_t bind_flags;

extern struct fi_info *info;
extern struct fid_fabric *fabric;
extern struct fid_domain *domain;
extern struct fid_av *av;
extern struct port a, b;

void add_case(const char *name, void (*run)(void));
void same(long long got, long long want, const char *what, const char *file, int line);

/* The object is closed, newest first, when the case ends or at close_all. */
void close_later(struct fid *fid);
void close_now(struct fid *fid);
void close_all(void);
/* The child has a deadline of its own, and nothing to close yet. */
pid_t fork_case(void);
int get_info(void);
void open_domain(void);
struct fid_cq *open_cq(void);
struct fid_cntr *open_counter(enum fi_wait_obj wait);
fi_addr_t insert(struct fid_ep *ep);
/* An endpoint that is bound to `cq`, if there is one, and is yet to be enabled. */
struct port open_port(struct fid_cq *cq);
void start(void);
/* These two are enabled. A context has a queue of its own. */
struct port open_scalable(size_t contexts);
struct port open_context(struct port scalable, uint64_t direction, int index);

void ask_for_rma(int modes);
/* Registers memory, and gives its key. */
uint64_t expose(void *bytes, size_t len, uint64_t access);

/* The next entry, which must be a success, or a failure with `error`, of this context. */
struct fi_cq_tagged_entry done(struct port port, void *context);
struct fi_cq_err_entry failed(struct port port, void *context, int error);
struct fi_cq_err_entry next_failure(struct port port, void *context);
void nothing_left(struct port port);
/* Returns once all that `from` has sent to `to` has arrived. It uses one completion at `to`. */
void flush(struct port from, struct port to);

unsigned char *filled(size_t len, int seed);
bool holds(const void *bytes, size_t len, int seed);
