//! Layouts of the init segment, commands and events.
//!
//! A module is `name[bytes] { FIELD bit offset/width }`. The names are those of
//! `mlx5_ifc.h`, so that `make guest-test` can compare every line with it.

use crate::Field;

/// One layout, for comparison with an outside source.
#[derive(Debug)]
pub struct Layout {
    /// The structure's name in `mlx5_ifc.h`, without prefix and suffix.
    pub name: &'static str,
    /// Its size, without a trailing array.
    pub bytes: usize,
    /// The fields that tagwire uses.
    pub fields: &'static [(&'static str, Field)],
}

macro_rules! layouts {
    ($($name:ident[$bytes:literal] { $($field:ident $offset:literal/$width:literal),* $(,)? })*) => {
        $(
            #[doc = concat!("`mlx5_ifc_", stringify!($name), "_bits`.")]
            pub mod $name {
                /// The layout's size, without a trailing array.
                pub const BYTES: usize = $bytes;
                $(
                    #[doc = concat!(stringify!($width), " bits at ", stringify!($offset), ".")]
                    pub const $field: crate::Field = crate::Field { offset: $offset, width: $width };
                )*
            }
        )*

        /// Every layout in this module.
        pub const ALL: &[Layout] = &[$(Layout {
            name: stringify!($name),
            bytes: $name::BYTES,
            fields: &[$((stringify!($field), $name::$field)),*],
        }),*];
    };
}

layouts! {
    initial_seg[16396] {
        FW_REV_MINOR 0x0/16, FW_REV_MAJOR 0x10/16, CMD_INTERFACE_REV 0x20/16,
        FW_REV_SUBMINOR 0x30/16, CMDQ_PHY_ADDR_63_32 0x80/32, CMDQ_PHY_ADDR_31_12 0xa0/20,
        LOG_CMDQ_SIZE 0xb8/4, LOG_CMDQ_STRIDE 0xbc/4, COMMAND_DOORBELL_VECTOR 0xc0/32,
        INITIALIZING 0xfe0/1, HEALTH_BUFFER 0x1000/512, HEALTH_COUNTER 0x8088/24,
    }
    health_buffer[64] { FW_VERSION 0x180/32, RFR 0x1c0/1, SYND 0x1e8/8, EXT_SYND 0x1f0/16 }
    cmd_queue_entry[64] {
        TYPE 0x0/8, INPUT_LENGTH 0x20/32, INPUT_MAILBOX_POINTER_63_32 0x40/32,
        COMMAND_INPUT_INLINE_DATA 0x80/128,
        COMMAND_OUTPUT_INLINE_DATA 0x100/128, OUTPUT_MAILBOX_POINTER_63_32 0x180/32,
        OUTPUT_LENGTH 0x1c0/32, TOKEN 0x1e0/8,
        SIGNATURE 0x1e8/8, STATUS 0x1f8/7, OWNERSHIP 0x1ff/1,
    }
    cmd_if_box[576] {
        MAILBOX_DATA 0x0/4096, NEXT_POINTER_63_32 0x1180/32,
        BLOCK_NUMBER 0x11c0/32, TOKEN 0x11e8/8,
    }
    nop_in[16] { OPCODE 0x0/16, OP_MOD 0x30/16 }
    nop_out[16] { STATUS 0x0/8, SYNDROME 0x20/32 }
    eqe[64] { EVENT_TYPE 0x8/8, EVENT_SUB_TYPE 0x18/8, EVENT_DATA 0x100/224, OWNER 0x1ff/1 }
    comp_event[28] { CQ_NUMBER 0xc8/24 }
    cq_error[28] { CQN 0x8/24, SYNDROME 0x58/8 }
    qp_events[28] { QPN_RQN_SQN 0xc8/24 }
    pages_req_event[28] { FUNCTION_ID 0x10/16, NUM_PAGES 0x20/32 }
    cmd_inter_comp_event[28] { COMMAND_COMPLETION_VECTOR 0x0/32 }
    port_state_change_event[28] { PORT_NUM 0x40/4 }
    query_issi_out[112] { CURRENT_ISSI 0x50/16, SUPPORTED_ISSI_DW0 0x360/32 }
    set_issi_in[16] { CURRENT_ISSI 0x50/16 }
    query_pages_out[16] { FUNCTION_ID 0x50/16, NUM_PAGES 0x60/32 }
    manage_pages_in[16] { FUNCTION_ID 0x50/16, INPUT_NUM_ENTRIES 0x60/32, PAS 0x80/0 }
    manage_pages_out[16] { OUTPUT_NUM_ENTRIES 0x40/32, PAS 0x80/0 }
    access_register_in[16] { REGISTER_ID 0x50/16, REGISTER_DATA 0x80/0 }
    access_register_out[16] { REGISTER_DATA 0x80/0 }
    paos_reg[16] { LOCAL_PORT 0x8/8, ADMIN_STATUS 0x14/4, OPER_STATUS 0x1c/4, ASE 0x20/1 }
    pmtu_reg[16] { LOCAL_PORT 0x8/8, MAX_MTU 0x20/16, ADMIN_MTU 0x40/16, OPER_MTU 0x60/16 }
    ptys_reg[64] {
        LOCAL_PORT 0x8/8, IB_LINK_WIDTH_OPER 0x140/16, IB_PROTO_OPER 0x150/16,
        ETH_PROTO_CAPABILITY 0x60/32, ETH_PROTO_OPER 0x120/32,
    }
    pvlc_reg[16] { LOCAL_PORT 0x8/8, VL_HW_CAP 0x3c/4, VL_OPERATIONAL 0x7c/4 }
    default_timeout[4] { TO_MULTIPLIER 0x0/3, TO_VALUE 0xc/20 }
    dtor_reg[64] {
        HEALTH_POLL_TO 0xa0/32, FLUSH_ON_ERR_TO 0x100/32, TEAR_DOWN_TO 0x140/32,
        RECLAIM_PAGES_TO 0x180/32,
    }
    set_node_in[64] { NODE_DESCRIPTION 0x0/512 }
    query_hca_cap_out[4112] { CAPABILITY 0x80/32768 }
    set_hca_cap_in[4112] { CAPABILITY 0x80/32768 }
    cmd_hca_cap[256] {
        LOG_MAX_SRQ_SZ 0x80/8, LOG_MAX_QP_SZ 0x88/8, LOG_MAX_QP 0x9b/5, LOG_MAX_SRQ 0xab/5,
        LOG_MAX_CQ_SZ 0xc8/8, LOG_MAX_CQ 0xdb/5, LOG_MAX_EQ_SZ 0xe0/8, LOG_MAX_MKEY 0xea/6,
        LOG_MAX_EQ 0xfc/4, LOG_MAX_RA_REQ_QP 0x14a/6, LOG_MAX_RA_RES_QP 0x15a/6,
        PKEY_TABLE_SIZE 0x190/16, IB_VIRT 0x1a2/1, DISABLE_LINK_UP 0x1b4/1,
        PORT_TYPE 0x1b6/2, NUM_PORTS 0x1b8/8, LOG_MAX_MSG 0x1c3/5, CQE_VERSION 0x1fc/4,
        UMR_MODIFY_ENTITY_SIZE_DISABLED 0x207/1, CMDIF_CHECKSUM 0x210/2, ATOMIC 0x21e/1,
        CQ_OI 0x220/1, CQ_RESIZE 0x221/1, XRC 0x23c/1, UD 0x23d/1, RC 0x23f/1, UAR_SZ 0x24a/6,
        UMEM_UID_0 0x252/1, LOG_PG_SZ 0x258/8, LOG_BF_REG_SIZE 0x26b/5, MAX_WQE_SZ_SQ 0x290/16,
        MAX_WQE_SZ_RQ 0x2b0/16, LOG_MAX_PD 0x32b/5, LOG_MAX_XRCD 0x33b/5, LOG_MAX_RMP 0x383/5,
        LOG_MAX_WQ_SZ 0x3db/5, LOG_MAX_UCTX 0x463/5,
        LOG_MAX_UMEM 0x46b/5, LOG_UAR_PAGE_SZ 0x490/16, TAG_MATCHING 0x5f0/1,
        RNDV_OFFLOAD_RC 0x5f1/1, LOG_TAG_MATCHING_LIST_SZ 0x5f3/5, LOG_MAX_XRQ 0x5fb/5,
        SW_OWNER_ID 0x61e/1, EVENT_CAP 0x90/1, ROCE 0x21d/1, ROCE_RW_SUPPORTED 0x3a1/1,
        ESWITCH_MANAGER 0x1a7/1, LOG_MAX_L2_TABLE 0x483/5, NUM_VHCA_PORTS 0x610/8,
        NIC_FLOW_TABLE 0x1a6/1, ETH_NET_OFFLOADS 0x21c/1, LOG_MAX_RQT_SIZE 0x393/5,
        LOG_MAX_CURRENT_MC_LIST 0x3f3/5, LOG_MAX_CURRENT_UC_LIST 0x3fb/5,
        REPEATED_BLOCK_DISABLED 0x206/1, UMR_INDIRECT_MKEY_DISABLED 0x209/1, IMAICL 0x231/1,
    }
    device_event_cap[64] { USER_AFFILIATED_EVENTS 0x0/256, USER_UNAFFILIATED_EVENTS 0x100/256 }
    roce_cap[256] {
        SW_R_ROCE_SRC_UDP_PORT 0x4/1, QP_TS_FORMAT 0x1e/2, L3_TYPE 0x8c/4, ROCE_VERSION 0x98/8,
        R_ROCE_MAX_SRC_UDP_PORT 0xc0/16, R_ROCE_MIN_SRC_UDP_PORT 0xd0/16,
        ROCE_ADDRESS_TABLE_SIZE 0xf0/16,
    }
    per_protocol_networking_offload_caps[256] {
        CSUM_CAP 0x0/1, VLAN_CAP 0x1/1, SELF_LB_EN_MODIFIABLE 0x8/1, MAX_LSO_CAP 0xb/5,
        RSS_IND_TBL_CAP 0x14/4,
    }
    flow_table_nic_cap[4096] { FLOW_TABLE_PROPERTIES_NIC_RECEIVE 0x200/512 }
    flow_table_prop_layout[64] {
        FT_SUPPORT 0x0/1, FLOW_MODIFY_EN 0x3/1, MODIFY_ROOT 0x4/1, IDENTIFIED_MISS_TABLE_MODE 0x5/1,
        FLOW_TABLE_MODIFY 0x6/1, LOG_MAX_FT_SIZE 0x22/6, MAX_FT_LEVEL 0x38/8,
    }
    atomic_caps[256] {
        ATOMIC_REQ_8B_ENDIANNESS_MODE 0x40/2, SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1 0x46/1,
        ATOMIC_OPERATIONS 0x90/16, ATOMIC_SIZE_QP 0xb0/16,
    }
    query_adapter_out[272] { QUERY_ADAPTER_STRUCT 0x80/2048 }
    query_adapter_param_block[256] {
        IEEE_VENDOR_ID 0xc8/24, VSD_VENDOR_ID 0xf0/16, VSD_CONTD_PSID 0x780/128,
    }
    init_hca_in[32] { SW_OWNER_ID 0x80/128 }
    query_hca_vport_context_out[528] { HCA_VPORT_CONTEXT 0x80/4096 }
    hca_vport_context[512] {
        GRH_REQUIRED 0x103/1, PORT_PHYSICAL_STATE 0x110/4, PORT_STATE 0x118/4, VPORT_STATE 0x11c/4,
        SYSTEM_IMAGE_GUID 0x140/64, PORT_GUID 0x180/64, NODE_GUID 0x1c0/64, LID 0x300/16,
    }
    query_hca_vport_gid_in[16] { GID_INDEX 0x70/16 }
    query_hca_vport_gid_out[16] { GIDS_NUM 0x60/16, GID 0x80/0 }
    query_hca_vport_pkey_in[16] { PKEY_INDEX 0x70/16 }
    query_hca_vport_pkey_out[16] { PKEY 0x80/0 }
    mac_address_layout[8] { MAC_ADDR_47_32 0x10/16 }
    nic_vport_context[256] {
        ROCE_EN 0x1f/1, MTU 0x130/16, SYSTEM_IMAGE_GUID 0x140/64, PORT_GUID 0x180/64,
        NODE_GUID 0x1c0/64, PERMANENT_ADDRESS 0x7a0/64,
    }
    query_nic_vport_context_in[16] { OTHER_VPORT 0x40/1 }
    query_nic_vport_context_out[272] { NIC_VPORT_CONTEXT 0x80/2048 }
    modify_nic_vport_field_select[4] {
        MTU 0x19/1, PROMISC 0x1b/1, ADDRESSES_LIST 0x1d/1, ROCE_EN 0x1e/1,
    }
    modify_nic_vport_context_in[512] { FIELD_SELECT 0x60/32, NIC_VPORT_CONTEXT 0x800/2048 }
    query_vport_state_out[16] { ADMIN_STATE 0x78/4, STATE 0x7c/4 }
    roce_addr_layout[32] {
        SOURCE_L3_ADDRESS 0x0/128, VLAN_VALID 0x83/1, VLAN_ID 0x84/12, SOURCE_MAC_47_32 0x90/16,
        ROCE_L3_TYPE 0xd4/4, ROCE_VERSION 0xd8/8,
    }
    set_roce_address_in[48] {
        ROCE_ADDRESS_INDEX 0x40/16, VHCA_PORT_NUM 0x5c/4, ROCE_ADDRESS 0x80/256,
    }
    set_l2_table_entry_in[64] { TABLE_INDEX 0xa8/24, MAC_ADDRESS 0x100/64 }
    delete_l2_table_entry_in[64] { TABLE_INDEX 0xa8/24 }
    pkey[4] { PKEY 0x10/16 }
    mad_ifc_in[272] { PORT 0x58/8, MAD 0x80/2048 }
    mad_ifc_out[272] { RESPONSE_MAD_PACKET 0x80/2048 }
    query_lag_out[16] {}
    uctx[48] { CAP 0x0/32 }
    create_uctx_in[64] { UCTX 0x80/384 }
    create_uctx_out[16] { UID 0x50/16 }
    destroy_uctx_in[16] { UID 0x50/16 }
    alloc_uar_out[16] { UAR 0x48/24 }
    dealloc_uar_in[16] { UAR 0x48/24 }
    alloc_pd_in[16] { UID 0x10/16 }
    alloc_pd_out[16] { PD 0x48/24 }
    dealloc_pd_in[16] { PD 0x48/24 }
    alloc_xrcd_out[16] { XRCD 0x48/24 }
    dealloc_xrcd_in[16] { XRCD 0x48/24 }
    umem[32] { LOG_PAGE_SIZE 0x9b/5, PAGE_OFFSET 0xa0/32, NUM_OF_MTT 0xc0/64, MTT 0x100/0 }
    create_umem_in[48] { UMEM 0x80/256 }
    create_umem_out[16] { UMEM_ID 0x48/24 }
    destroy_umem_in[16] { UMEM_ID 0x48/24 }
    eqc[64] {
        PAGE_OFFSET 0x54/6, LOG_EQ_SIZE 0x63/5, UAR_PAGE 0x68/24, INTR 0xb4/12,
        LOG_PAGE_SIZE 0xc3/5,
    }
    create_eq_in[272] { EQ_CONTEXT_ENTRY 0x80/512, EVENT_BITMASK 0x2c0/256, PAS 0x880/0 }
    create_eq_out[16] { EQ_NUMBER 0x58/8 }
    destroy_eq_in[16] { EQ_NUMBER 0x58/8 }
    cqc[64] {
        DBR_UMEM_VALID 0x6/1, CQE_SZ 0x8/3, CC 0xb/1, OI 0xe/1, CQE_COMP_EN 0x11/1,
        PAGE_OFFSET 0x54/6, LOG_CQ_SIZE 0x63/5, UAR_PAGE 0x68/24, CQ_PERIOD 0x84/12,
        CQ_MAX_COUNT 0x90/16, C_EQN_OR_APU_ELEMENT 0xa0/32, LOG_PAGE_SIZE 0xc3/5, DBR_ADDR 0x1c0/64,
    }
    create_cq_in[272] { CQ_CONTEXT 0x80/512, CQ_UMEM_VALID 0x2e0/1, PAS 0x880/0 }
    create_cq_out[16] { CQN 0x48/24 }
    modify_cq_in[272] { CQN 0x48/24, CQ_CONTEXT 0x80/512, CQ_UMEM_VALID 0x2e0/1, PAS 0x880/0 }
    destroy_cq_in[16] { CQN 0x48/24 }
    mkc[64] {
        FREE 0x1/1, ACCESS_MODE_4_2 0x3/3, UMR_EN 0x10/1, A 0x11/1, RW 0x12/1, RR 0x13/1, LW 0x14/1,
        LR 0x15/1, ACCESS_MODE_1_0 0x16/2, QPN 0x20/24, MKEY_7_0 0x38/8, LENGTH64 0x60/1,
        BSF_EN 0x61/1, PD 0x68/24, START_ADDR 0x80/64, LEN 0xc0/64,
        TRANSLATIONS_OCTWORD_SIZE 0x1a0/32, LOG_PAGE_SIZE 0x1da/6,
    }
    create_mkey_in[272] {
        PG_ACCESS 0x60/1, MKEY_UMEM_VALID 0x61/1, MEMORY_KEY_MKEY_ENTRY 0x80/512,
        TRANSLATIONS_OCTWORD_ACTUAL_SIZE 0x300/32, KLM_PAS_MTT 0x880/0,
    }
    create_mkey_out[16] { MKEY_INDEX 0x48/24 }
    destroy_mkey_in[16] { MKEY_INDEX 0x48/24 }
    ads[44] {
        PKEY_INDEX 0x10/16, GRH 0x28/1, MLID 0x29/7, RLID 0x30/16, ACK_TIMEOUT 0x40/5,
        SRC_ADDR_INDEX 0x48/8, STAT_RATE 0x54/4, HOP_LIMIT 0x58/8, TCLASS 0x64/8,
        FLOW_LABEL 0x6c/20, RGID_RIP 0x80/128, DSCP 0x10a/6, UDP_SPORT 0x110/16, ETH_PRIO 0x121/3,
        SL 0x124/4, VHCA_PORT_NUM 0x128/8, RMAC_47_32 0x130/16,
    }
    qpc[232] {
        STATE 0x0/4, ST 0x8/8, PM_STATE 0x13/2, OFFLOAD_TYPE 0x18/4, WQ_SIGNATURE 0x20/1,
        PD 0x28/24, MTU 0x40/3, LOG_MSG_MAX 0x43/5, LOG_RQ_SIZE 0x49/4, LOG_RQ_STRIDE 0x4d/3,
        NO_SQ 0x50/1, LOG_SQ_SIZE 0x51/4, TS_FORMAT 0x58/2, UAR_PAGE 0x68/24, USER_INDEX 0x88/24,
        LOG_PAGE_SIZE 0xa3/5, REMOTE_QPN 0xa8/24, PRIMARY_ADDRESS_PATH 0xc0/352,
        LOG_ACK_REQ_FREQ 0x380/4, LOG_SRA_MAX 0x388/3, RETRY_COUNT 0x38d/3, RNR_RETRY 0x390/3,
        NEXT_SEND_PSN 0x3c8/24, CQN_SND 0x3e8/24, LOG_RRA_MAX 0x488/3, ATOMIC_MODE 0x48c/4,
        RRE 0x490/1, RWE 0x491/1,
        RAE 0x492/1, PAGE_OFFSET 0x494/6, CD_SLAVE_RECEIVE 0x49d/1, CD_SLAVE_SEND 0x49e/1,
        CD_MASTER 0x49f/1, MIN_RNR_NAK 0x4a3/5, NEXT_RCV_PSN 0x4a8/24, XRCD 0x4c8/24,
        CQN_RCV 0x4e8/24, DBR_ADDR 0x500/64, Q_KEY 0x540/32, RQ_TYPE 0x565/3,
        SRQN_RMPN_XRQN 0x568/24, DBR_UMEM_VALID 0x683/1, LATENCY_SENSITIVE 0x23/1, FRE 0x394/1,
    }
    create_qp_in[272] {
        QPC 0xc0/1856, WQ_UMEM_OFFSET 0x800/64, WQ_UMEM_ID 0x840/32, WQ_UMEM_VALID 0x860/1,
        PAS 0x880/0,
    }
    create_qp_out[16] { QPN 0x48/24 }
    rst2init_qp_in[272] { QPN 0x48/24, QPC 0xc0/1856 }
    init2init_qp_in[272] { QPN 0x48/24, OPT_PARAM_MASK 0x80/32, QPC 0xc0/1856 }
    init2rtr_qp_in[272] { QPN 0x48/24, OPT_PARAM_MASK 0x80/32, QPC 0xc0/1856 }
    rtr2rts_qp_in[272] { QPN 0x48/24, OPT_PARAM_MASK 0x80/32, QPC 0xc0/1856 }
    rts2rts_qp_in[272] { QPN 0x48/24, OPT_PARAM_MASK 0x80/32, QPC 0xc0/1856 }
    qp_2err_in[16] { QPN 0x48/24 }
    qp_2rst_in[16] { QPN 0x48/24 }
    query_qp_in[16] { QPN 0x48/24 }
    query_qp_out[464] { QPC 0xc0/1856 }
    destroy_qp_in[16] { QPN 0x48/24 }
    wq[192] {
        WQ_TYPE 0x0/4, WQ_SIGNATURE 0x4/1, PAGE_OFFSET 0x2b/5, LWM 0x30/16, PD 0x48/24,
        UAR_PAGE 0x68/24, DBR_ADDR 0x80/64,
        LOG_WQ_STRIDE 0x10c/4, LOG_WQ_PG_SZ 0x113/5, LOG_WQ_SZ 0x11b/5,
        DBR_UMEM_VALID 0x120/1, WQ_UMEM_VALID 0x121/1, DBR_UMEM_ID 0x140/32, WQ_UMEM_ID 0x160/32,
        WQ_UMEM_OFFSET 0x180/64, PAS 0x600/0,
    }
    sqc[240] { CQN 0x48/24, WQ 0x180/1536 }
    create_sq_in[272] { CTX 0x100/1920 }
    create_sq_out[16] { SQN 0x48/24 }
    destroy_sq_in[16] { SQN 0x48/24 }
    query_q_counter_in[32] { COUNTER_SET_ID 0xf8/8 }
    dealloc_q_counter_in[16] { COUNTER_SET_ID 0x58/8 }
    destroy_flow_table_in[64] { TABLE_ID 0xa8/24 }
    destroy_flow_group_in[64] { GROUP_ID 0xc0/32 }
    rmpc[240] { STATE 0x8/4, BASIC_CYCLIC_RCV_WQE 0x20/1, WQ 0x180/1536 }
    create_rmp_in[272] { CTX 0x100/1920 }
    create_rmp_out[16] { RMPN 0x48/24 }
    modify_rmp_in[272] { RMPN 0x48/24, BITMASK 0x80/64, CTX 0x100/1920 }
    rmp_bitmask[8] { LWM 0x3f/1 }
    query_rmp_in[16] { RMPN 0x48/24 }
    query_rmp_out[272] { RMP_CONTEXT 0x100/1920 }
    destroy_rmp_in[16] { RMPN 0x48/24 }
    tag_matching_topology_context[16] {
        LOG_MATCHING_LIST_SZ 0x0/4, APPEND_NEXT_INDEX 0x10/16, SW_PHASE_CNT 0x20/16,
        HW_PHASE_CNT 0x30/16,
    }
    xrqc[320] {
        TOPOLOGY 0x14/4, OFFLOAD 0x1c/4, USER_INDEX 0x28/24, CQN 0x48/24,
        TAG_MATCHING_TOPOLOGY_CONTEXT 0x100/128, WQ 0x400/1536,
    }
    create_xrq_in[336] { XRQ_CONTEXT 0x80/2560 }
    create_xrq_out[16] { XRQN 0x48/24 }
    arm_rq_in[16] { SRQ_NUMBER 0x48/24, LWM 0x70/16 }
    query_xrq_in[16] { XRQN 0x48/24 }
    query_xrq_out[336] { XRQ_CONTEXT 0x80/2560 }
    destroy_xrq_in[16] { XRQN 0x48/24 }
    xrc_srqc[64] {
        LOG_XRC_SRQ_SIZE 0x4/4, WQ_SIGNATURE 0x20/1, LOG_RQ_STRIDE 0x25/3, XRCD 0x28/24,
        PAGE_OFFSET 0x40/6, DBR_UMEM_VALID 0x47/1, CQN 0x48/24, LOG_PAGE_SIZE 0x82/6,
        USER_INDEX 0x88/24, PD 0xc8/24, LWM 0xe0/16, DB_RECORD_ADDR_H 0x140/32,
    }
    create_xrc_srq_in[272] {
        XRC_SRQ_CONTEXT_ENTRY 0x80/512, XRC_SRQ_UMEM_VALID 0x2e0/1, PAS 0x880/0,
    }
    create_xrc_srq_out[16] { XRC_SRQN 0x48/24 }
    arm_xrc_srq_in[16] { XRC_SRQN 0x48/24, LWM 0x70/16 }
    query_xrc_srq_in[16] { XRC_SRQN 0x48/24 }
    query_xrc_srq_out[272] { XRC_SRQ_CONTEXT_ENTRY 0x80/512 }
    destroy_xrc_srq_in[16] { XRC_SRQN 0x48/24 }
}

/// Groups of capabilities that Linux numbers only by their place in a list, so that only its
/// Ethernet driver's start checks them.
pub mod unnumbered {
    /// For [`super::per_protocol_networking_offload_caps`].
    pub const ETHERNET_OFFLOADS: u16 = 1;
    /// For [`super::flow_table_nic_cap`].
    pub const FLOW_TABLE: u16 = 7;
}

/// Fields that place a ring in a registered region. Linux leaves them reserved,
/// so only rdma-core's traffic over VFIO checks them.
pub mod unnamed {
    use crate::Field;

    /// In [`super::cqc`].
    pub const CQC_DBR_UMEM_ID: Field = Field { offset: 0x20, width: 32 };
    /// In [`super::create_cq_in`].
    pub const CQ_UMEM_OFFSET: Field = Field { offset: 0x280, width: 64 };
    /// In [`super::create_cq_in`].
    pub const CQ_UMEM_ID: Field = Field { offset: 0x2c0, width: 32 };
    /// In [`super::qpc`].
    pub const QPC_DBR_UMEM_ID: Field = Field { offset: 0x720, width: 32 };
}
