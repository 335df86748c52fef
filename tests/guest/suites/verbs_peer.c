/* The stock end of the interop suite: plain libibverbs, and nothing of tagwire's.
 *
 * Usage: verbs_peer DEVICE
 *
 * It prints its address, reads the other end's, and then obeys one order for
 * each line. cli/examples/interop/main.rs gives them, and says what each means. */
#include <endian.h>
#include <errno.h>
#include <infiniband/tm_types.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                       \
    do {                                                                                         \
        if (!(condition)) {                                                                      \
            fprintf(stderr, "verbs_peer.c:%d: not %s (errno %d)\n", __LINE__, #condition, errno); \
            exit(1);                                                                             \
        }                                                                                        \
    } while (0)

enum { REGION = 1 << 18, BUFFER = 1 << 14, BUFFERS = 40, MAX_INLINE = 64, LIMIT_SECONDS = 120 };
enum pair { PLAIN, SENDER, RECEIVER, PAIRS };

struct headers {
    struct ibv_tmh tag;
    struct ibv_rvh rendezvous;
};

/* All that is registered. The region does not begin at a page, as a user's seldom does. */
static struct {
    struct headers outgoing;
    uint8_t region[REGION];
    uint8_t buffers[PAIRS * BUFFERS][BUFFER];
} memory;

static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_mr *registration;
static struct ibv_cq_ex *sends, *arrivals;
static struct ibv_srq *list;
static struct ibv_qp *pairs[PAIRS];
static struct ibv_port_attr port;
static uint64_t peer_region;
static uint32_t peer_key, unexpected_count;

struct completion {
    uint64_t id;
    enum ibv_wc_opcode opcode;
    unsigned flags;
    uint32_t len, immediate;
    struct ibv_wc_tm_info tag;
};

static struct completion await(struct ibv_cq_ex *queue) {
    time_t deadline = time(NULL) + LIMIT_SECONDS;
    int error;
    while ((error = ibv_start_poll(queue, &(struct ibv_poll_cq_attr){0})) == ENOENT) {
        REQUIRE(time(NULL) < deadline);
        usleep(200);
    }
    REQUIRE(error == 0);
    if (queue->status != IBV_WC_SUCCESS) fprintf(stderr, "%s\n", ibv_wc_status_str(queue->status));
    REQUIRE(queue->status == IBV_WC_SUCCESS);
    struct completion done = {
        .id = queue->wr_id,
        .opcode = ibv_wc_read_opcode(queue),
        .flags = ibv_wc_read_wc_flags(queue),
        .len = ibv_wc_read_byte_len(queue),
        .immediate = be32toh(ibv_wc_read_imm_data(queue)),
    };
    ibv_wc_read_tm_info(queue, &done.tag);
    ibv_end_poll(queue);
    return done;
}

static struct ibv_sge segment(void *start, uint32_t len) {
    return (struct ibv_sge){(uintptr_t)start, len, registration->lkey};
}

static void post_buffer(uint64_t index) {
    struct ibv_sge buffer = segment(memory.buffers[index], BUFFER);
    struct ibv_recv_wr request = {.wr_id = index, .sg_list = &buffer, .num_sge = 1}, *bad;
    enum pair owner = index / BUFFERS;
    REQUIRE(0 == (owner == RECEIVER ? ibv_post_srq_recv(list, &request, &bad)
                                    : ibv_post_recv(pairs[owner], &request, &bad)));
}

static void open_device(const char *name) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    REQUIRE(devices);
    for (struct ibv_device **device = devices; *device; device++)
        if (!strcmp(ibv_get_device_name(*device), name)) context = ibv_open_device(*device);
    ibv_free_device_list(devices);
    REQUIRE(context && ibv_query_port(context, 1, &port) == 0 && port.state == IBV_PORT_ACTIVE);
    REQUIRE(domain = ibv_alloc_pd(context));
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    REQUIRE(registration = ibv_reg_mr(domain, &memory, sizeof memory, rights));
}

static void create_queues(void) {
    struct ibv_cq_init_attr_ex queue = {
        .cqe = 255,
        .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_TM_INFO,
    };
    REQUIRE((sends = ibv_create_cq_ex(context, &queue)) && (arrivals = ibv_create_cq_ex(context, &queue)));
    struct ibv_srq_init_attr_ex shared = {
        .attr = {.max_wr = BUFFERS, .max_sge = 1},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM,
        .srq_type = IBV_SRQT_TM,
        .pd = domain,
        .cq = ibv_cq_ex_to_cq(arrivals),
        .tm_cap = {.max_num_tags = 7, .max_ops = 8},
    };
    REQUIRE(list = ibv_create_srq_ex(context, &shared));

    struct ibv_qp_cap ordinary = {
        .max_send_wr = 4, .max_send_sge = 2, .max_recv_wr = BUFFERS, .max_recv_sge = 1, .max_inline_data = MAX_INLINE};
    for (enum pair pair = 0; pair < PAIRS; pair++) {
        /* With no send queue, the receiver leaves its send side to the NIC. */
        struct ibv_qp_init_attr shape = {
            .qp_type = IBV_QPT_RC,
            .send_cq = ibv_cq_ex_to_cq(pair == RECEIVER ? arrivals : sends),
            .recv_cq = ibv_cq_ex_to_cq(arrivals),
            .srq = pair == RECEIVER ? list : NULL,
            .cap = pair == RECEIVER ? (struct ibv_qp_cap){0} : ordinary,
        };
        REQUIRE(pairs[pair] = ibv_create_qp(domain, &shape));
    }
}

static void connect_pair(struct ibv_qp *pair, uint16_t lid, uint32_t qpn, uint32_t its_psn, uint32_t our_psn) {
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = port.active_mtu,
        .ah_attr = {.dlid = lid, .port_num = 1},
        .dest_qp_num = qpn,
        .rq_psn = its_psn,
        .sq_psn = our_psn,
        .max_dest_rd_atomic = 1,
        .max_rd_atomic = 1,
        .min_rnr_timer = 12,
        .timeout = 18,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    REQUIRE(!ibv_modify_qp(pair, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    to.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(pair, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    to.qp_state = IBV_QPS_RTS;
    REQUIRE(!ibv_modify_qp(pair, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                          IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void meet(void) {
    printf("%u %u %u %u %" PRIuPTR " %u\n", port.lid, pairs[PLAIN]->qp_num, pairs[SENDER]->qp_num,
           pairs[RECEIVER]->qp_num, (uintptr_t)memory.region, registration->rkey);
    unsigned lid, qpns[PAIRS], its_psn, our_psn;
    /* Its sender talks to our receiver, and its receiver to our sender. */
    REQUIRE(8 == scanf("%u %u %u %u %" SCNu64 " %u %u %u", &lid, &qpns[PLAIN], &qpns[RECEIVER], &qpns[SENDER],
                       &peer_region, &peer_key, &its_psn, &our_psn));
    for (enum pair pair = 0; pair < PAIRS; pair++) connect_pair(pairs[pair], lid, qpns[pair], its_psn, our_psn);
    for (int index = 0; index < PAIRS * BUFFERS; index++) post_buffer(index);
}

/* Runs a request with so many bytes of the outgoing headers, and then of the region. */
static void run(enum pair pair, struct ibv_send_wr request, uint32_t header_len, uint32_t len) {
    struct ibv_sge segments[2];
    if (header_len) segments[request.num_sge++] = segment(&memory.outgoing, header_len);
    if (len) segments[request.num_sge++] = segment(memory.region, len);
    bool inlines = request.opcode != IBV_WR_RDMA_READ && header_len + len <= MAX_INLINE;
    request.sg_list = segments;
    request.send_flags = IBV_SEND_SIGNALED | (inlines ? IBV_SEND_INLINE : 0);
    struct ibv_send_wr *bad;
    REQUIRE(ibv_post_send(pairs[pair], &request, &bad) == 0);
    await(sends);
}

static void access_peer(enum pair pair, enum ibv_wr_opcode opcode, uint64_t address, uint32_t key, uint32_t len) {
    run(pair, (struct ibv_send_wr){.opcode = opcode, .wr.rdma = {address, key}}, 0, len);
}

static void send_tagged(enum ibv_tmh_op opcode, uint64_t tag, uint32_t header_len, uint32_t len) {
    memory.outgoing.tag = (struct ibv_tmh){.opcode = opcode, .app_ctx = htobe32(tag), .tag = htobe64(tag)};
    run(SENDER, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, header_len, len);
}

/* Takes a message from an ordinary buffer, and gives the buffer back. */
static struct completion receive(uint8_t bytes[BUFFER]) {
    struct completion done = await(arrivals);
    REQUIRE(done.id < PAIRS * BUFFERS && done.len <= BUFFER);
    memcpy(bytes, memory.buffers[done.id], done.len);
    post_buffer(done.id);
    return done;
}

static struct headers headers_of(const uint8_t *bytes, uint64_t tag) {
    struct headers headers;
    memcpy(&headers, bytes, sizeof headers);
    REQUIRE(be64toh(headers.tag.tag) == tag && be32toh(headers.tag.app_ctx) == (uint32_t)tag);
    return headers;
}

static void fill(uint8_t *bytes, uint64_t tag, uint32_t len) {
    memset(bytes, 0, REGION);
    for (uint32_t at = 0; at < len; at++) bytes[at] = (at + (uint8_t)tag) % 251 + 1;
}

static void add_to_list(uint64_t tag) {
    struct ibv_sge buffer = segment(memory.region, REGION);
    uint64_t mask = ~UINT64_C(0xff);
    struct ibv_ops_wr request = {
        .opcode = IBV_WR_TAG_ADD,
        .flags = IBV_OPS_SIGNALED | IBV_OPS_TM_SYNC,
        .tm = {.unexpected_cnt = unexpected_count, .add = {tag, &buffer, 1, tag & mask, mask}},
    }, *bad;
    REQUIRE(ibv_post_srq_ops(list, &request, &bad) == 0);
    REQUIRE(await(arrivals).opcode == IBV_WC_TM_ADD);
}

static void take_matched(uint64_t tag, uint32_t len) {
    struct completion done = await(arrivals);
    REQUIRE(done.opcode == IBV_WC_TM_RECV && done.flags & IBV_WC_TM_MATCH && done.id == tag);
    REQUIRE(done.tag.tag == tag && done.tag.priv == (uint32_t)tag);
    if (!(done.flags & IBV_WC_TM_DATA_VALID)) done = await(arrivals);
    REQUIRE(done.flags & IBV_WC_TM_DATA_VALID && done.id == tag && done.len == len);
}

static void take_unexpected(uint64_t tag, uint32_t len) {
    static uint8_t bytes[BUFFER];
    struct completion done = receive(bytes);
    REQUIRE(done.opcode == IBV_WC_TM_RECV && !(done.flags & IBV_WC_TM_MATCH));
    unexpected_count++;
    struct headers headers = headers_of(bytes, tag);
    if (headers.tag.opcode == IBV_TMH_EAGER) {
        REQUIRE(done.len == sizeof headers.tag + len);
        memcpy(memory.region, bytes + sizeof headers.tag, len);
        return;
    }
    struct ibv_rvh source = memory.outgoing.rendezvous = headers.rendezvous;
    REQUIRE(headers.tag.opcode == IBV_TMH_RNDV && be32toh(source.len) == len);
    access_peer(SENDER, IBV_WR_RDMA_READ, be64toh(source.va), be32toh(source.rkey), len);
    send_tagged(IBV_TMH_FIN, tag, sizeof headers, 0);
}

static void obey(const char *order, uint64_t tag, uint32_t len) {
    static uint8_t scratch[REGION];
    bool has_immediate = len % 2;
    if (!strcmp(order, "Fill")) {
        fill(memory.region, tag, len);
    } else if (!strcmp(order, "Check")) {
        fill(scratch, tag, len);
        REQUIRE(memcmp(memory.region, scratch, REGION) == 0);
    } else if (!strcmp(order, "Send")) {
        enum ibv_wr_opcode opcode = has_immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
        run(PLAIN, (struct ibv_send_wr){.opcode = opcode, .imm_data = htobe32(tag)}, 0, len);
    } else if (!strcmp(order, "Receive")) {
        struct completion done = receive(memory.region);
        REQUIRE(done.opcode == IBV_WC_RECV && done.len == len);
        REQUIRE(done.flags & IBV_WC_WITH_IMM ? has_immediate && done.immediate == (uint32_t)tag : !has_immediate);
    } else if (!strcmp(order, "Write")) {
        access_peer(PLAIN, IBV_WR_RDMA_WRITE, peer_region, peer_key, len);
    } else if (!strcmp(order, "Read")) {
        access_peer(PLAIN, IBV_WR_RDMA_READ, peer_region, peer_key, len);
    } else if (!strcmp(order, "List")) {
        add_to_list(tag);
    } else if (!strcmp(order, "Eager")) {
        send_tagged(IBV_TMH_EAGER, tag, sizeof memory.outgoing.tag, len);
    } else if (!strcmp(order, "Rendezvous")) {
        memory.outgoing.rendezvous =
            (struct ibv_rvh){htobe64((uintptr_t)memory.region), htobe32(registration->rkey), htobe32(len)};
        send_tagged(IBV_TMH_RNDV, tag, sizeof memory.outgoing, 0);
    } else if (!strcmp(order, "Matched")) {
        take_matched(tag, len);
    } else if (!strcmp(order, "Unexpected")) {
        take_unexpected(tag, len);
    } else {
        REQUIRE(!strcmp(order, "Fin") && receive(scratch).len >= sizeof(struct ibv_tmh));
        REQUIRE(headers_of(scratch, tag).tag.opcode == IBV_TMH_FIN);
    }
}

static void close_device(void) {
    for (enum pair pair = 0; pair < PAIRS; pair++) REQUIRE(!ibv_destroy_qp(pairs[pair]));
    REQUIRE(!ibv_destroy_srq(list));
    REQUIRE(!ibv_destroy_cq(ibv_cq_ex_to_cq(sends)) && !ibv_destroy_cq(ibv_cq_ex_to_cq(arrivals)));
    REQUIRE(!ibv_dereg_mr(registration) && !ibv_dealloc_pd(domain) && !ibv_close_device(context));
}

int main(int count, char **arguments) {
    REQUIRE(count == 2);
    setlinebuf(stdout);
    open_device(arguments[1]);
    create_queues();
    meet();
    char order[16];
    uint64_t tag;
    uint32_t len;
    while (puts("done"), scanf("%15s %" SCNu64 " %u", order, &tag, &len) == 3) {
        REQUIRE(len <= REGION);
        obey(order, tag, len);
    }
    close_device();
}
