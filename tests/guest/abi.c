/*
 * The other half of ring/examples/abi.rs: the same lines, from Linux's and
 * rdma-core's headers. abi.sh generates the two files that are included here.
 */
#include <infiniband/mlx5dv.h>
#include <infiniband/tm_types.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

/* In these structures a byte stands for a bit. */
typedef unsigned char u8;
#define BIT(n) (1u << (n))
#define BIT_ULL(n) (1ull << (n))
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#include <linux/mlx5/mlx5_ifc.h>

#include "extracted.h"

#define IFC(name) struct mlx5_ifc_##name##_bits
#define WIDTH(type, member) sizeof(((type *)0)->member)
#define SIZE(name) printf(#name " %zu\n", sizeof(IFC(name)) / 8);
#define FIELD(name, field) \
    printf(#name "." #field " %zu %zu\n", offsetof(IFC(name), field), WIDTH(IFC(name), field));
#define ARRAY(name, field) printf(#name "." #field " %zu 0\n", offsetof(IFC(name), field));
#define CODE(name) printf(#name " %llu\n", (unsigned long long)THEIR_##name);
#define MAD(base, type, member) \
    printf("mad %zu %zu\n", base + offsetof(struct type, member), WIDTH(struct type, member))

#define QPN 0xa1a2a3u
#define COUNTER 0xb1b2u
#define WORD 0xc1c2c3c4u
#define KEY 0xd1d2d3d4u
#define ADDRESS 0xe1e2e3e4e5e6e7e8u
#define TAG 0xf1f2f3f4f5f6f7f8u
#define SLOT 0x9192u
#define LEN 0x71727374u

static void show(const char *name, const void *bytes, size_t len)
{
    printf("%s ", name);
    for (size_t i = 0; i < len; i++)
        printf("%02x", ((const u8 *)bytes)[i]);
    putchar('\n');
}

static void show_request(const char *name, void *wqe, size_t len, int opcode, int flags, uint32_t imm)
{
    mlx5dv_set_ctrl_seg(wqe, COUNTER, opcode, 0, QPN, flags, len / 16, 0, htobe32(imm));
    show(name, wqe, len);
}

static void work_requests(void)
{
    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_inl_data_seg count;
        char bytes[12];
        struct mlx5_wqe_data_seg data;
    } send = {.count = {htobe32(6 | MLX5_INLINE_SEG)}, .bytes = "inline"};
    mlx5dv_set_data_seg(&send.data, LEN, KEY, ADDRESS);
    show_request("send", &send, sizeof send, MLX5_OPCODE_SEND_IMM, MLX5_WQE_CTRL_CQ_UPDATE, WORD);

    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_datagram_seg to;
        struct mlx5_wqe_data_seg data;
    } datagram = {.data = send.data};
    u8 gid[16] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}, mac[6] = {21, 22, 23, 24, 25, 26};
    mlx5dv_set_dgram_seg(&datagram.to, 0, QPN, 1, 0, 0, SLOT, mac, 0x81, 1, 1 << 30, gid);
    datagram.to.av.key.qkey.qkey = htobe32(KEY);
    show_request("datagram", &datagram, sizeof datagram, MLX5_OPCODE_SEND, MLX5_WQE_CTRL_CQ_UPDATE, 0);

    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_raddr_seg remote;
        struct mlx5_wqe_data_seg data;
    } read = {.remote = {.raddr = htobe64(TAG), .rkey = htobe32(WORD)}, .data = send.data};
    show_request("read", &read, sizeof read, MLX5_OPCODE_RDMA_READ,
                 MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_FENCE, 0);
    show_request("write", &read, sizeof read, MLX5_OPCODE_RDMA_WRITE_IMM, MLX5_WQE_CTRL_CQ_UPDATE, KEY);

    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_raddr_seg remote;
        struct mlx5_wqe_atomic_seg operands;
        struct mlx5_wqe_data_seg data;
    } swap = {.remote = read.remote,
              .operands = {.swap_add = htobe64(ADDRESS), .compare = htobe64(TAG)},
              .data = send.data};
    show_request("swap", &swap, sizeof swap, MLX5_OPCODE_ATOMIC_CS, MLX5_WQE_CTRL_CQ_UPDATE, 0);

    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_umr_ctrl_seg what;
        struct mlx5_wqe_mkey_context_seg key;
        struct mlx5_wqe_umr_klm_seg table[4];
    } change = {.what = {.flags = 0xb8, .klm_octowords = htobe16(4), .mkey_mask = htobe64(TAG)},
                .key = {.free = MLX5_WQE_MKEY_CONTEXT_FREE,
                        .access_flags = 0x7c,
                        .qpn_mkey = htobe32(WORD),
                        .flags_pd = htobe32(QPN),
                        .start_addr = htobe64(ADDRESS),
                        .len = htobe64(~TAG)},
                .table = {{.byte_count = htobe32(LEN), .mkey = htobe32(KEY), .address = htobe64(ADDRESS)}}};
    show_request("change", &change, sizeof change, MLX5_OPCODE_UMR, MLX5_WQE_CTRL_CQ_UPDATE, KEY);

    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_data_seg data;
    } behind = {.data = send.data};
    show_request("behind", &behind, sizeof behind, MLX5_OPCODE_SEND,
                 MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE, 0);

    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_tm_seg list;
        struct mlx5_wqe_data_seg data;
    } op = {.list = {.opcode = THEIR_MLX5_TM_OPCODE_APPEND << 4,
                     .flags = THEIR_MLX5_SRQ_FLAG_TM_CQE_REQ | THEIR_MLX5_SRQ_FLAG_TM_SW_CNT,
                     .index = htobe16(SLOT),
                     .sw_cnt = htobe16(COUNTER),
                     .append_tag = htobe64(TAG),
                     .append_mask = htobe64(ADDRESS)}};
    mlx5dv_set_data_seg(&op.data, 0, MLX5_INVALID_LKEY, 0);
    show_request("append", &op, sizeof op, MLX5_OPCODE_TAG_MATCHING, 0, 0);
    op.list = (struct mlx5_wqe_tm_seg){.opcode = THEIR_MLX5_TM_OPCODE_REMOVE << 4,
                                       .flags = THEIR_MLX5_SRQ_FLAG_TM_CQE_REQ,
                                       .index = htobe16(SLOT)};
    show_request("remove", &op, sizeof op - sizeof op.data, MLX5_OPCODE_TAG_MATCHING, 0, 0);
}

static void show_completion(const char *name, struct mlx5_cqe64 cqe, int opcode, int tag_op)
{
    /* The header has getters for the last byte, so search for the byte that they agree with. */
    int solicited = !strcmp(name, "unexpected");
    while (mlx5dv_get_cqe_opcode(&cqe) != opcode || !mlx5dv_get_cqe_owner(&cqe) ||
           mlx5dv_get_cqe_se(&cqe) != solicited)
        cqe.op_own++;
    cqe.app = tag_op ? THEIR_MLX5_CQE_APP_TAG_MATCHING : 0;
    cqe.app_op = tag_op;
    cqe.sop_drop_qpn |= htobe32(QPN);
    cqe.srqn_uidx = cqe.flags_rqpn = htobe32(QPN);
    cqe.slid = htobe16(SLOT);
    show(name, &cqe, sizeof cqe);
}

static void completions(void)
{
    struct mlx5_cqe64 cqe = {.wqe_counter = htobe16(COUNTER),
                             .sop_drop_qpn = htobe32(MLX5_OPCODE_RDMA_READ << 24)};
    show_completion("sent", cqe, MLX5_CQE_REQ, 0);

    struct mlx5_err_cqe error = {.syndrome = 0x85, .wqe_counter = htobe16(COUNTER)};
    memcpy(&cqe, &error, sizeof cqe);
    show_completion("failed", cqe, MLX5_CQE_REQ_ERR, 0);

    struct mlx5_cqe64 arrival = {.byte_cnt = htobe32(LEN), .imm_inval_pkey = htobe32(WORD)};
    cqe = arrival;
    cqe.wqe_counter = htobe16(COUNTER);
    show_completion("unexpected", cqe, MLX5_CQE_RESP_SEND_IMM, THEIR_MLX5_CQE_APP_OP_TM_UNEXPECTED);

    cqe = arrival;
    cqe.app_info = htobe16(SLOT);
    cqe.tmh = (struct ibv_tmh){.opcode = IBV_TMH_EAGER, .app_ctx = htobe32(KEY), .tag = htobe64(TAG)};
    show_completion("matched", cqe, MLX5_CQE_RESP_SEND_IMM, THEIR_MLX5_CQE_APP_OP_TM_CONSUMED_MSG);

    memset(&cqe, 0, sizeof cqe);
    cqe.tm_cqe.success = htobe32(MLX5_TMC_SUCCESS);
    cqe.tm_cqe.hw_phase_cnt = htobe16(COUNTER);
    show_completion("removed", cqe, MLX5_CQE_NO_PACKET, THEIR_MLX5_CQE_APP_OP_TM_REMOVE);
}

static void other_structures(void)
{
    struct mlx5_wqe_xrc_seg queue = {.xrc_srqn = htobe32(QPN)};
    show("queue", &queue, sizeof queue);
    struct mlx5_wqe_srq_next_seg link = {.next_wqe_index = htobe16(SLOT)};
    show("link", &link, sizeof link);
    struct ibv_rvh source = {.va = htobe64(ADDRESS), .rkey = htobe32(KEY), .len = htobe32(LEN)};
    show("rendezvous", &source, sizeof source);
    printf("interface_state %d\n", 1 << THEIR_MLX5_NIC_IFC_OFFSET);
    printf("timeouts %zu %zu\n", offsetof(struct mlx5_init_seg, cmd_exec_to),
           offsetof(struct mlx5_init_seg, cmd_q_init_to));
    printf("attributes %d %d %d\n", IB_SMP_ATTR_NODE_INFO, IB_SMP_ATTR_PORT_INFO, IB_SMP_ATTR_PKEY_TABLE);

    size_t data = offsetof(struct ib_smp, data);
    MAD(0, ib_smp, status);
    MAD(0, ib_smp, attr_id);
    MAD(0, ib_smp, attr_mod);
    MAD(data, ib_node_info, port_guid);
    MAD(data, ib_port_info, gid_prefix);
    MAD(data, ib_port_info, lid);
    MAD(data, ib_port_info, linkspeed_portstate);
    MAD(data, ib_port_info, neighbormtu_mastersmsl);
    MAD(0, ib_smp, data);
}

int main(void)
{
#include "questions.h"
    work_requests();
    completions();
    other_structures();
    return 0;
}
