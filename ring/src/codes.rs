//! Opcodes, statuses and other numbers with a fixed meaning.
//!
//! A group's prefix and a constant's name together give its name in Linux or
//! rdma-core, so that `make guest-test` can compare every value with theirs.

/// One number, for comparison with an outside source.
#[derive(Debug)]
pub struct Code {
    /// Its name in Linux or rdma-core.
    pub name: &'static str,
    /// Our value.
    pub value: u64,
}

macro_rules! codes {
    ($($(#[$doc:meta])* $group:ident: $type:ty, $prefix:literal {
        $($name:ident = $value:literal),* $(,)?
    })*) => {
        $(
            $(#[$doc])*
            pub mod $group {
                $(
                    #[doc = concat!("`", $prefix, stringify!($name), "`.")]
                    pub const $name: $type = $value;
                )*

                /// The name of `code`, for messages.
                pub fn name(code: $type) -> &'static str {
                    [$(($name, stringify!($name))),*]
                        .into_iter()
                        .find(|known| known.0 == code)
                        .map_or("unknown", |known| known.1)
                }
            }
        )*

        /// Every group in this module.
        pub const ALL: &[&[Code]] = &[$(&[$(Code {
            name: concat!($prefix, stringify!($name)),
            value: $group::$name as u64,
        }),*]),*];
    };
}

codes! {
    /// Firmware commands.
    opcode: u16, "MLX5_CMD_OP_" {
        QUERY_HCA_CAP = 0x100, INIT_HCA = 0x102, TEARDOWN_HCA = 0x103, ENABLE_HCA = 0x104,
        DISABLE_HCA = 0x105, QUERY_PAGES = 0x107, MANAGE_PAGES = 0x108, SET_HCA_CAP = 0x109,
        QUERY_ISSI = 0x10a, SET_ISSI = 0x10b, CREATE_MKEY = 0x200, DESTROY_MKEY = 0x202,
        CREATE_EQ = 0x301, DESTROY_EQ = 0x302, CREATE_CQ = 0x400, DESTROY_CQ = 0x401,
        CREATE_QP = 0x500, DESTROY_QP = 0x501, RST2INIT_QP = 0x502, INIT2RTR_QP = 0x503,
        RTR2RTS_QP = 0x504, MAD_IFC = 0x50d, CREATE_XRQ = 0x717, DESTROY_XRQ = 0x718,
        QUERY_HCA_VPORT_CONTEXT = 0x762, QUERY_HCA_VPORT_GID = 0x764, ALLOC_PD = 0x800,
        DEALLOC_PD = 0x801, ALLOC_UAR = 0x802, DEALLOC_UAR = 0x803, ACCESS_REG = 0x805,
        NOP = 0x80d, CREATE_RMP = 0x90c, DESTROY_RMP = 0x90e,
    }
    /// The command that moves a queue pair from any state to the error state.
    any_state_to: u16, "MLX5_CMD_OP_2" { ERR_QP = 0x507 }
    /// What firmware answers a command.
    status: u8, "MLX5_CMD_STAT_" {
        OK = 0, INT_ERR = 1, BAD_OP_ERR = 2, BAD_PARAM_ERR = 3, BAD_SYS_STATE_ERR = 4,
        BAD_RES_ERR = 5, RES_BUSY = 6, LIM_ERR = 8, BAD_RES_STATE_ERR = 9, NO_RES_ERR = 0xf,
        BAD_QP_STATE_ERR = 0x10, BAD_INP_LEN_ERR = 0x50, BAD_OUTP_LEN_ERR = 0x51,
    }
    /// The type of a command entry.
    transport: u8, "MLX5_PCI_CMD_" { XPORT = 7 }
    /// Modifiers of `QUERY_PAGES`.
    query_pages: u16, "MLX5_QUERY_PAGES_IN_OP_MOD_" { BOOT_PAGES = 1, INIT_PAGES = 2 }
    /// Modifiers of `MANAGE_PAGES`.
    manage_pages: u16, "MLX5_MANAGE_PAGES_IN_OP_MOD_" {
        ALLOCATION_FAIL = 0, ALLOCATION_SUCCESS = 1, HCA_RETURN_PAGES = 2,
    }
    /// Modifiers of `QUERY_HCA_CAP` for the general capabilities.
    query_caps: u16, "HCA_CAP_OPMOD_" { GET_MAX = 0, GET_CUR = 1 }
    /// Modifiers of `ACCESS_REG`.
    access_register: u16, "MLX5_ACCESS_REGISTER_IN_OP_MOD_" { WRITE = 0, READ = 1 }
    /// Registers behind `ACCESS_REG`.
    register: u16, "MLX5_REG_" { PMTU = 0x5003, PAOS = 0x5006, HOST_ENDIANNESS = 0x7004 }
    /// Link layers.
    port_type: u8, "MLX5_CAP_PORT_TYPE_" { IB = 0, ETH = 1 }
    /// Logical port states.
    port_state: u8, "IBV_PORT_" { DOWN = 1, INIT = 2, ARMED = 3, ACTIVE = 4 }
    /// Administrative port states.
    port_admin: u8, "MLX5_PORT_" { UP = 1, DOWN = 2 }
    /// Event types.
    event: u8, "MLX5_EVENT_TYPE_" {
        COMP = 0, CQ_ERROR = 4, WQ_CATAS_ERROR = 5, PORT_CHANGE = 9, PAGE_REQUEST = 0xb,
        WQ_INVAL_REQ_ERROR = 0x10, WQ_ACCESS_ERROR = 0x11, SRQ_CATAS_ERROR = 0x12,
        SRQ_LAST_WQE = 0x13, XRQ_ERROR = 0x18,
    }
    /// Why a completion queue failed.
    cq_error: u8, "MLX5_CQ_ERROR_SYNDROME_" { CQ_OVERRUN = 1, CQ_ACCESS_VIOLATION_ERROR = 2 }
    /// The interface states that mean that the NIC has stopped.
    interface: u8, "MLX5_INITIAL_SEG_NIC_INTERFACE_" { DISABLED = 1, SW_RESET = 7 }
    /// How a key translates addresses.
    access_mode: u8, "MLX5_MKC_ACCESS_MODE_" { PA = 0, MTT = 1 }
    /// Rights in the low bits of a key's page entry.
    page_right: u64, "MLX5_MTT_PERM_" { READ = 1, WRITE = 2 }
    /// Values in a queue pair's context.
    qp: u8, "MLX5_QPC_" {
        ST_RC = 0, ST_UD = 2, PM_STATE_MIGRATED = 3, OFFLOAD_TYPE_RNDV = 1, MTU_256_BYTES = 1,
        MTU_4K_BYTES = 5,
    }
    /// Optional parameters of a queue pair's transition.
    optional: u32, "MLX5_QP_OPTPAR_" { RRE = 2, RWE = 8 }
    /// Where a queue pair's receive buffers come from.
    rq_type: u8, "MLX5_" { NON_ZERO_RQ = 0, SRQ_RQ = 1, ZERO_LEN_RQ = 3 }
    /// Clock formats.
    timestamp: u8, "MLX5_TIMESTAMP_FORMAT_" { FREE_RUNNING = 0, DEFAULT = 1, CAP_REAL_TIME = 1 }
    /// Values in the context of a shared receive queue.
    shared_queue: u8, "MLX5_" {
        WQ_TYPE_LINKED_LIST = 0, RMPC_STATE_RDY = 1, XRQC_TOPOLOGY_TAG_MATCHING = 1,
        XRQC_OFFLOAD_RNDV = 1,
    }
    /// Work requests.
    work: u8, "MLX5_OPCODE_" {
        NOP = 0, RDMA_WRITE = 8, SEND = 0xa, SEND_IMM = 0xb, RDMA_READ = 0x10, TAG_MATCHING = 0x28,
    }
    /// Flags of a control segment.
    control: u8, "MLX5_WQE_CTRL_" { CQ_UPDATE = 8, FENCE = 0x80 }
    /// Marks inside segments.
    segment: u32, "MLX5_" {
        INLINE_SEG = 0x8000_0000, INVALID_LKEY = 0x100, EXTENDED_UD_AV = 0x8000_0000,
        TMC_SUCCESS = 0x8000_0000,
    }
    /// Operations on a tag list.
    list_op: u8, "MLX5_TM_OPCODE_" { NOP = 0, APPEND = 1, REMOVE = 2 }
    /// Flags of an operation on a tag list.
    list_flag: u8, "MLX5_SRQ_FLAG_TM_" { SW_CNT = 0x40, CQE_REQ = 0x80 }
    /// Completion opcodes.
    completion: u8, "MLX5_CQE_" {
        REQ = 0, RESP_SEND = 2, RESP_SEND_IMM = 3, NO_PACKET = 6, REQ_ERR = 13, RESP_ERR = 14,
        INVALID = 15,
    }
    /// The offload that a completion reports on.
    app: u8, "MLX5_CQE_APP_" { TAG_MATCHING = 1 }
    /// What a tag-matching completion reports.
    tag_op: u8, "MLX5_CQE_APP_OP_TM_" {
        CONSUMED = 1, EXPECTED = 2, UNEXPECTED = 3, NO_TAG = 4, APPEND = 5, REMOVE = 6, NOOP = 7,
        CONSUMED_SW_RDNV = 9, CONSUMED_MSG = 0xa, CONSUMED_MSG_SW_RDNV = 0xb,
        MSG_COMPLETION_CANCELED = 0xc,
    }
    /// Why a work request failed.
    syndrome: u8, "MLX5_CQE_SYNDROME_" {
        LOCAL_LENGTH_ERR = 1, LOCAL_QP_OP_ERR = 2, LOCAL_PROT_ERR = 4, WR_FLUSH_ERR = 5,
        BAD_RESP_ERR = 0x10, REMOTE_INVAL_REQ_ERR = 0x12, REMOTE_ACCESS_ERR = 0x13,
        REMOTE_OP_ERR = 0x14, TRANSPORT_RETRY_EXC_ERR = 0x15, RNR_RETRY_EXC_ERR = 0x16,
    }
    /// The first byte of a message to a tag-matching queue.
    header_op: u8, "IBV_TMH_" { NO_TAG = 0, RNDV = 1, FIN = 2, EAGER = 3 }
    /// Offsets in a UAR page, and words of a doorbell record.
    doorbell: usize, "MLX5_" {
        CQ_DOORBELL = 0x20, EQ_DOORBEL_OFFSET = 0x40, BF_OFFSET = 0x800, RCV_DBR = 0, SND_DBR = 1,
        CQ_SET_CI = 0, CQ_ARM_DB = 1,
    }
}
