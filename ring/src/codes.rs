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
        QUERY_HCA_CAP = 0x100, QUERY_ADAPTER = 0x101, INIT_HCA = 0x102, TEARDOWN_HCA = 0x103,
        ENABLE_HCA = 0x104, DISABLE_HCA = 0x105, QUERY_PAGES = 0x107, MANAGE_PAGES = 0x108,
        SET_HCA_CAP = 0x109, QUERY_ISSI = 0x10a, SET_ISSI = 0x10b, CREATE_MKEY = 0x200,
        DESTROY_MKEY = 0x202, CREATE_EQ = 0x301, DESTROY_EQ = 0x302, CREATE_CQ = 0x400,
        DESTROY_CQ = 0x401, MODIFY_CQ = 0x403, CREATE_QP = 0x500, DESTROY_QP = 0x501,
        RST2INIT_QP = 0x502, INIT2RTR_QP = 0x503, RTR2RTS_QP = 0x504, RTS2RTS_QP = 0x505,
        QUERY_QP = 0x50b, MAD_IFC = 0x50d, INIT2INIT_QP = 0x50e, ARM_RQ = 0x703,
        CREATE_XRC_SRQ = 0x705, DESTROY_XRC_SRQ = 0x706, QUERY_XRC_SRQ = 0x707, ARM_XRC_SRQ = 0x708,
        CREATE_XRQ = 0x717, DESTROY_XRQ = 0x718, QUERY_XRQ = 0x719, QUERY_VPORT_STATE = 0x750,
        QUERY_NIC_VPORT_CONTEXT = 0x754, MODIFY_NIC_VPORT_CONTEXT = 0x755, SET_ROCE_ADDRESS = 0x761,
        QUERY_HCA_VPORT_CONTEXT = 0x762, QUERY_HCA_VPORT_GID = 0x764, QUERY_HCA_VPORT_PKEY = 0x765,
        QUERY_VPORT_COUNTER = 0x770, ALLOC_Q_COUNTER = 0x771, DEALLOC_Q_COUNTER = 0x772,
        QUERY_Q_COUNTER = 0x773, ALLOC_PD = 0x800, DEALLOC_PD = 0x801, ALLOC_UAR = 0x802,
        DEALLOC_UAR = 0x803, ACCESS_REG = 0x805, NOP = 0x80d, ALLOC_XRCD = 0x80e,
        DEALLOC_XRCD = 0x80f, ALLOC_TRANSPORT_DOMAIN = 0x816, DEALLOC_TRANSPORT_DOMAIN = 0x817,
        SET_L2_TABLE_ENTRY = 0x829, DELETE_L2_TABLE_ENTRY = 0x82b, QUERY_LAG = 0x842,
        CREATE_TIR = 0x900, MODIFY_TIR = 0x901, DESTROY_TIR = 0x902, CREATE_SQ = 0x904,
        MODIFY_SQ = 0x905, DESTROY_SQ = 0x906, CREATE_RQ = 0x908, MODIFY_RQ = 0x909,
        DESTROY_RQ = 0x90a, CREATE_RMP = 0x90c, MODIFY_RMP = 0x90d, DESTROY_RMP = 0x90e,
        QUERY_RMP = 0x90f, CREATE_TIS = 0x912, DESTROY_TIS = 0x914, CREATE_RQT = 0x916,
        MODIFY_RQT = 0x917, DESTROY_RQT = 0x918, SET_FLOW_TABLE_ROOT = 0x92f,
        CREATE_FLOW_TABLE = 0x930, DESTROY_FLOW_TABLE = 0x931, CREATE_FLOW_GROUP = 0x933,
        DESTROY_FLOW_GROUP = 0x934, SET_FLOW_TABLE_ENTRY = 0x936, DELETE_FLOW_TABLE_ENTRY = 0x938,
        MODIFY_FLOW_TABLE = 0x93c, CREATE_UCTX = 0xa04, DESTROY_UCTX = 0xa06, CREATE_UMEM = 0xa08,
        DESTROY_UMEM = 0xa0a,
    }
    /// Commands that are neither issued nor emulated here, so that a log can name them.
    other_opcode: u16, "MLX5_CMD_OP_" {
        MOD_UPDATE_HEADER_MODIFY_ARGUMENT = 0x1, SET_DRIVER_VERSION = 0x10d,
        QUERY_SF_PARTITION = 0x111, ALLOC_SF = 0x113, DEALLOC_SF = 0x114, SUSPEND_VHCA = 0x115,
        RESUME_VHCA = 0x116, QUERY_VHCA_MIGRATION_STATE = 0x117, SAVE_VHCA_STATE = 0x118,
        LOAD_VHCA_STATE = 0x119, QUERY_MKEY = 0x201, QUERY_SPECIAL_CONTEXTS = 0x203,
        PAGE_FAULT_RESUME = 0x204, ALLOC_MEMIC = 0x205, DEALLOC_MEMIC = 0x206, MODIFY_MEMIC = 0x207,
        QUERY_EQ = 0x303, GEN_EQE = 0x304, QUERY_CQ = 0x402, SQERR2RTS_QP = 0x506,
        SQD_RTS_QP = 0x50c, CREATE_PSV = 0x600, DESTROY_PSV = 0x601, CREATE_SRQ = 0x700,
        DESTROY_SRQ = 0x701, QUERY_SRQ = 0x702, CREATE_DCT = 0x710, DESTROY_DCT = 0x711,
        DRAIN_DCT = 0x712, QUERY_DCT = 0x713, ARM_DCT_FOR_KEY_VIOLATION = 0x714, ARM_XRQ = 0x71a,
        QUERY_XRQ_DC_PARAMS_ENTRY = 0x725, SET_XRQ_DC_PARAMS_ENTRY = 0x726,
        QUERY_XRQ_ERROR_PARAMS = 0x727, RELEASE_XRQ_ERROR = 0x729, MODIFY_XRQ = 0x72a,
        QUERY_ESW_FUNCTIONS = 0x740, MODIFY_VPORT_STATE = 0x751, QUERY_ESW_VPORT_CONTEXT = 0x752,
        MODIFY_ESW_VPORT_CONTEXT = 0x753, QUERY_ROCE_ADDRESS = 0x760,
        MODIFY_HCA_VPORT_CONTEXT = 0x763, QUERY_VNIC_ENV = 0x76f, SET_MONITOR_COUNTER = 0x774,
        ARM_MONITOR_COUNTER = 0x775, SET_PP_RATE_LIMIT = 0x780, QUERY_RATE_LIMIT = 0x781,
        CREATE_SCHEDULING_ELEMENT = 0x782, DESTROY_SCHEDULING_ELEMENT = 0x783,
        QUERY_SCHEDULING_ELEMENT = 0x784, MODIFY_SCHEDULING_ELEMENT = 0x785,
        CREATE_QOS_PARA_VPORT = 0x786, DESTROY_QOS_PARA_VPORT = 0x787,
        CONFIG_INT_MODERATION = 0x804, ATTACH_TO_MCG = 0x806, DETACH_FROM_MCG = 0x807,
        GET_DROPPED_PACKET_LOG = 0x80a, QUERY_MAD_DEMUX = 0x80b, SET_MAD_DEMUX = 0x80c,
        QUERY_CONG_STATUS = 0x822, MODIFY_CONG_STATUS = 0x823, QUERY_CONG_PARAMS = 0x824,
        MODIFY_CONG_PARAMS = 0x825, QUERY_CONG_STATISTICS = 0x826, ADD_VXLAN_UDP_DPORT = 0x827,
        DELETE_VXLAN_UDP_DPORT = 0x828, QUERY_L2_TABLE_ENTRY = 0x82a, SET_WOL_ROL = 0x830,
        QUERY_WOL_ROL = 0x831, CREATE_LAG = 0x840, MODIFY_LAG = 0x841, DESTROY_LAG = 0x843,
        CREATE_VPORT_LAG = 0x844, DESTROY_VPORT_LAG = 0x845, QUERY_TIR = 0x903, QUERY_SQ = 0x907,
        QUERY_RQ = 0x90b, SET_DELAY_DROP_PARAMS = 0x910, MODIFY_TIS = 0x913, QUERY_TIS = 0x915,
        QUERY_RQT = 0x919, QUERY_FLOW_TABLE = 0x932, QUERY_FLOW_GROUP = 0x935,
        QUERY_FLOW_TABLE_ENTRY = 0x937, ALLOC_FLOW_COUNTER = 0x939, DEALLOC_FLOW_COUNTER = 0x93a,
        QUERY_FLOW_COUNTER = 0x93b, ALLOC_PACKET_REFORMAT_CONTEXT = 0x93d,
        DEALLOC_PACKET_REFORMAT_CONTEXT = 0x93e, QUERY_PACKET_REFORMAT_CONTEXT = 0x93f,
        ALLOC_MODIFY_HEADER_CONTEXT = 0x940, DEALLOC_MODIFY_HEADER_CONTEXT = 0x941,
        QUERY_MODIFY_HEADER_CONTEXT = 0x942, FPGA_CREATE_QP = 0x960, FPGA_MODIFY_QP = 0x961,
        FPGA_QUERY_QP = 0x962, FPGA_DESTROY_QP = 0x963, FPGA_QUERY_QP_COUNTERS = 0x964,
        CREATE_GENERAL_OBJECT = 0xa00, MODIFY_GENERAL_OBJECT = 0xa01, QUERY_GENERAL_OBJECT = 0xa02,
        DESTROY_GENERAL_OBJECT = 0xa03, SYNC_STEERING = 0xb00, QUERY_VHCA_STATE = 0xb0d,
        MODIFY_VHCA_STATE = 0xb0e, SYNC_CRYPTO = 0xb12, ALLOW_OTHER_VHCA_ACCESS = 0xb16,
        GENERATE_WQE = 0xb17,
    }
    /// The commands that take a queue pair out of any state.
    any_state_to: u16, "MLX5_CMD_OP_2" { ERR_QP = 0x507, RST_QP = 0x50a }
    /// What firmware answers a command.
    status: u8, "MLX5_CMD_STAT_" {
        OK = 0, INT_ERR = 1, BAD_OP_ERR = 2, BAD_PARAM_ERR = 3, BAD_SYS_STATE_ERR = 4,
        BAD_RES_ERR = 5, RES_BUSY = 6, LIM_ERR = 8, BAD_RES_STATE_ERR = 9, NO_RES_ERR = 0xf,
        BAD_QP_STATE_ERR = 0x10, BAD_INP_LEN_ERR = 0x50, BAD_OUTP_LEN_ERR = 0x51,
    }
    /// The user context of objects that all contexts may use.
    user: u32, "MLX5_" { SHARED_RESOURCE_UID = 0xffff }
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
    /// Groups of capabilities. The modifier of a command on one has it above the lowest bit.
    caps: u16, "MLX5_SET_HCA_CAP_OP_MOD_" { GENERAL_DEVICE = 0, ATOMIC = 3, ROCE = 4 }
    /// Groups of capabilities that can only be read.
    fixed_caps: u16, "MLX5_CAP_" { DEV_EVENT = 0x14 }
    /// Atomic operations, as capabilities.
    atomic_op: u32, "MLX5_ATOMIC_OPS_" {
        CMP_SWAP = 1, FETCH_ADD = 2, EXTENDED_CMP_SWAP = 4, EXTENDED_FETCH_ADD = 8,
    }
    /// The atomic operations that a queue pair serves: the standard ones, masked ones of eight
    /// bytes too, or masked ones of up to eight.
    atomic_mode: u8, "MLX5_ATOMIC_" { MODE_IB_COMP = 1, MODE_CX = 2, MODE_8B = 3 }
    /// Modifiers of `MODIFY_CQ`.
    modify_cq: u16, "MLX5_MODIFY_CQ_IN_OP_MOD_" { RESIZE_CQ = 1 }
    /// Modifiers of `ACCESS_REG`.
    access_register: u16, "MLX5_ACCESS_REGISTER_IN_OP_MOD_" { WRITE = 0, READ = 1 }
    /// Registers behind `ACCESS_REG`.
    register: u16, "MLX5_REG_" {
        PMTU = 0x5003, PTYS = 0x5004, PAOS = 0x5006, PPCNT = 0x5008, PVLC = 0x500f,
        NODE_DESC = 0x6001, HOST_ENDIANNESS = 0x7004, DTOR = 0xc00e,
    }
    /// Link layers.
    port_type: u8, "MLX5_CAP_PORT_TYPE_" { IB = 0, ETH = 1 }
    /// The version of RoCE that a GID is for. As a capability, it is the number of a bit.
    roce_version: u8, "MLX5_ROCE_" { VERSION_1 = 0, VERSION_2 = 2 }
    /// The version of IP that a GID is for, and the capability for each.
    roce_l3_type: u8, "MLX5_ROCE_L3_TYPE_" { IPV4 = 0, IPV6 = 1, IPV4_CAP = 2, IPV6_CAP = 4 }
    /// The header that a datagram came with, on Ethernet.
    roce_header: u8, "MLX5_CQE_ROCE_L3_HEADER_TYPE_" { IPV6 = 1, IPV4 = 2 }
    /// Whether an Ethernet port has a link.
    vport_state: u8, "MLX5_QUERY_VPORT_STATE_OUT_STATE_" { DOWN = 0, UP = 1 }
    /// Logical port states.
    port_state: u8, "IBV_PORT_" { DOWN = 1, INIT = 2, ARMED = 3, ACTIVE = 4 }
    /// Administrative port states.
    port_admin: u8, "MLX5_PORT_" { UP = 1, DOWN = 2 }
    /// How a port has changed.
    port_change: u8, "MLX5_PORT_CHANGE_SUBTYPE_" {
        DOWN = 1, ACTIVE = 4, INITIALIZED = 5, LID = 6, PKEY = 7, GUID = 8, CLIENT_REREG = 9,
    }
    /// Event types.
    event: u8, "MLX5_EVENT_TYPE_" {
        COMP = 0, CQ_ERROR = 4, WQ_CATAS_ERROR = 5, PORT_CHANGE = 9, CMD = 0xa, PAGE_REQUEST = 0xb,
        WQ_INVAL_REQ_ERROR = 0x10, WQ_ACCESS_ERROR = 0x11, SRQ_CATAS_ERROR = 0x12,
        SRQ_LAST_WQE = 0x13, SRQ_RQ_LIMIT = 0x14, XRQ_ERROR = 0x18,
    }
    /// Why a completion queue failed.
    cq_error: u8, "MLX5_CQ_ERROR_SYNDROME_" { CQ_OVERRUN = 1, CQ_ACCESS_VIOLATION_ERROR = 2 }
    /// The interface states that mean that the NIC has stopped.
    interface: u8, "MLX5_INITIAL_SEG_NIC_INTERFACE_" { DISABLED = 1, SW_RESET = 7 }
    /// How a key translates addresses.
    access_mode: u8, "MLX5_MKC_ACCESS_MODE_" { PA = 0, MTT = 1, KLMS = 2 }
    /// What a key allows.
    key_right: u8, "MLX5_PERM_" {
        LOCAL_READ = 4, LOCAL_WRITE = 8, REMOTE_READ = 0x10, REMOTE_WRITE = 0x20, ATOMIC = 0x40,
    }
    /// The parts of a key that a work request changes.
    key_mask: u64, "MLX5_MKEY_MASK_" {
        LEN = 1, START_ADDR = 0x40, PD = 0x80, KEY = 0x2000, QPN = 0x4000, LR = 0x2_0000,
        LW = 0x4_0000, RR = 0x8_0000, RW = 0x10_0000, A = 0x20_0000, FREE = 0x2000_0000,
    }
    /// Flags of a work request that changes a key.
    key_flag: u8, "MLX5_WQE_UMR_CTRL_FLAG_" {
        CHECK_QPN = 8, TRNSLATION_OFFSET = 0x10, CHECK_FREE = 0x20, INLINE = 0x80,
    }
    /// The first byte of a key's context.
    key_state: u8, "MLX5_WQE_MKEY_CONTEXT_" { FREE = 0x40 }
    /// Rights in the low bits of a key's page entry.
    page_right: u64, "MLX5_MTT_PERM_" { READ = 1, WRITE = 2 }
    /// Values in a queue pair's context.
    qp: u8, "MLX5_QPC_" {
        ST_RC = 0, ST_UD = 2, PM_STATE_MIGRATED = 3, OFFLOAD_TYPE_RNDV = 1, MTU_256_BYTES = 1,
        MTU_4K_BYTES = 5, ST_XRC = 3, ST_QP0 = 7, ST_QP1 = 8, ST_REG_UMR = 0xc, STATE_RST = 0,
        STATE_INIT = 1, STATE_RTR = 2, STATE_RTS = 3, STATE_ERR = 6,
    }
    /// Optional parameters of a queue pair's transition.
    optional: u32, "MLX5_QP_OPTPAR_" {
        RRE = 2, RAE = 4, RWE = 8, PKEY_INDEX = 0x10, Q_KEY = 0x20, RNR_TIMEOUT = 0x40,
        PM_STATE = 0x400, PRI_PORT = 0x1_0000,
    }
    /// Where a queue pair's receive buffers come from.
    rq_type: u8, "MLX5_" { NON_ZERO_RQ = 0, SRQ_RQ = 1, ZERO_LEN_RQ = 3 }
    /// Clock formats.
    timestamp: u8, "MLX5_TIMESTAMP_FORMAT_" { FREE_RUNNING = 0, DEFAULT = 1, CAP_REAL_TIME = 1 }
    /// Values in the context of a shared receive queue.
    shared_queue: u8, "MLX5_" {
        WQ_TYPE_LINKED_LIST = 0, WQ_TYPE_CYCLIC = 1, RMPC_STATE_RDY = 1,
        XRQC_TOPOLOGY_TAG_MATCHING = 1, XRQC_OFFLOAD_RNDV = 1,
    }
    /// Work requests.
    work: u8, "MLX5_OPCODE_" {
        NOP = 0, RDMA_WRITE = 8, RDMA_WRITE_IMM = 9, SEND = 0xa, SEND_IMM = 0xb, RDMA_READ = 0x10,
        ATOMIC_CS = 0x11, ATOMIC_FA = 0x12, ATOMIC_MASKED_CS = 0x14, ATOMIC_MASKED_FA = 0x15,
        UMR = 0x25, TAG_MATCHING = 0x28,
    }
    /// Flags of a control segment.
    control: u8, "MLX5_WQE_CTRL_" {
        SOLICITED = 2, CQ_UPDATE = 8, INITIATOR_SMALL_FENCE = 0x20, FENCE = 0x80,
    }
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
        REQ = 0, RESP_WR_IMM = 1, RESP_SEND = 2, RESP_SEND_IMM = 3, RESIZE_CQ = 5, NO_PACKET = 6,
        REQ_ERR = 13, RESP_ERR = 14, INVALID = 15,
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
        REMOTE_ABORTED_ERR = 0x22,
    }
    /// The first byte of a message to a tag-matching queue.
    header_op: u8, "IBV_TMH_" { NO_TAG = 0, RNDV = 1, FIN = 2, EAGER = 3 }
    /// Offsets in a UAR page, and words of a doorbell record.
    doorbell: usize, "MLX5_" {
        CQ_DOORBELL = 0x20, EQ_DOORBEL_OFFSET = 0x40, BF_OFFSET = 0x800, RCV_DBR = 0, SND_DBR = 1,
        CQ_SET_CI = 0, CQ_ARM_DB = 1,
    }
}
