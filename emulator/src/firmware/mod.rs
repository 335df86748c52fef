//! Firmware: the state that commands change, and which command does what.

mod capabilities;
mod mailboxes;
mod objects;
mod pages;
mod port;
mod queue_pairs;

use tagwire_ring::Field;
use tagwire_ring::codes::{any_state_to, opcode, status};
use tagwire_ring::ifc::{nop_in, nop_out, query_issi_out, set_issi_in};

use self::pages::Pages;
use crate::nic::Nic;
use crate::table::Table;

pub(crate) const LOG_COMMAND_SLOTS: u32 = 5;
pub(crate) const LOG_COMMAND_STRIDE: u32 = 6;
/// The pages below hold the init segment and the MSI-X table.
pub(crate) const FIRST_UAR: u32 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    #[default]
    Disabled,
    Enabled,
    Running,
}

#[derive(Debug, Default)]
pub(crate) struct Firmware {
    /// The IOVA of the command queue.
    pub(crate) queue: u64,
    /// A bit for each slot whose doorbell has rung.
    pub(crate) rung: u32,
    /// A bit for each slot whose command waits for pages.
    held: u32,
    pub(crate) heartbeats: u32,
    stage: Stage,
    issi: u32,
    port_is_up: bool,
    pages: Pages,
    uars: Table<(), FIRST_UAR>,
    domains: Table<(), 0x20>,
}

/// Why a command did not succeed.
#[derive(Debug)]
enum Failure {
    /// The driver is at fault: the status to answer, and what it did.
    Wrong(u8, &'static str),
    /// A correct command that this NIC cannot grant, with its status.
    Denied(u8),
    /// It is to be tried again when the driver has answered for pages.
    NeedsPages,
}

type Reply = Result<Vec<u8>, Failure>;

fn require(holds: bool, status: u8, otherwise: &'static str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Wrong(status, otherwise)) }
}

fn parameter(holds: bool, otherwise: &'static str) -> Result<(), Failure> {
    require(holds, status::BAD_PARAM_ERR, otherwise)
}

fn at_least(input: &[u8], len: usize) -> Result<(), Failure> {
    require(input.len() >= len, status::BAD_INP_LEN_ERR, "it is too short")
}

fn modifier(input: &[u8]) -> u16 {
    nop_in::OP_MOD.get(input) as u16
}

fn done() -> Reply {
    Ok(Vec::new())
}

/// A reply of `len` bytes with some fields set.
fn reply(len: usize, fields: &[(Field, u64)]) -> Reply {
    let mut bytes = vec![0; len];
    fields.iter().for_each(|(field, value)| field.set(&mut bytes, *value));
    Ok(bytes)
}

fn created(field: Field, number: u32) -> Reply {
    reply(nop_out::BYTES, &[(field, number.into())])
}

impl Firmware {
    pub(crate) fn has_commands(&self) -> bool {
        self.rung != 0
    }

    pub(crate) fn pages_held(&self) -> usize {
        self.pages.held()
    }
}

impl Nic {
    /// How many objects the driver has created and not destroyed.
    pub(crate) fn objects(&self) -> usize {
        let (host, firmware) = (&self.transport.host, &self.firmware);
        self.objects_in_pages() + host.eqs.len() + firmware.uars.len() + firmware.domains.len()
    }

    fn execute(&mut self, input: &[u8], reply_room: usize) -> Reply {
        type Handler = fn(&mut Nic, &[u8]) -> Reply;
        let (stage, handler): (Stage, Handler) = match nop_in::OPCODE.get(input) as u16 {
            opcode::ENABLE_HCA => (Stage::Disabled, Self::enable),
            opcode::DISABLE_HCA => (Stage::Enabled, Self::disable),
            opcode::QUERY_ISSI => (Stage::Enabled, Self::query_issi),
            opcode::SET_ISSI => (Stage::Enabled, Self::set_issi),
            opcode::QUERY_PAGES => (Stage::Enabled, Self::query_pages),
            opcode::MANAGE_PAGES if self.firmware.stage >= Stage::Enabled => {
                return self.manage_pages(input, reply_room);
            }
            opcode::MANAGE_PAGES | opcode::NOP => (Stage::Enabled, |_, _| done()),
            opcode::ACCESS_REG => (Stage::Enabled, Self::access_register),
            opcode::QUERY_HCA_CAP => (Stage::Enabled, Self::query_capabilities),
            opcode::SET_HCA_CAP => (Stage::Enabled, Self::set_capabilities),
            opcode::INIT_HCA => (Stage::Enabled, Self::initialise),
            opcode::TEARDOWN_HCA => (Stage::Running, Self::tear_down),
            opcode::QUERY_HCA_VPORT_CONTEXT => (Stage::Running, Self::query_virtual_port),
            opcode::QUERY_HCA_VPORT_GID => (Stage::Running, Self::query_gid),
            opcode::MAD_IFC => (Stage::Running, Self::query_agent),
            opcode::ALLOC_UAR => (Stage::Running, Self::allocate_uar),
            opcode::DEALLOC_UAR => (Stage::Running, Self::free_uar),
            opcode::ALLOC_PD => (Stage::Running, Self::allocate_domain),
            opcode::DEALLOC_PD => (Stage::Running, Self::free_domain),
            opcode::CREATE_EQ => (Stage::Running, Self::create_eq),
            opcode::DESTROY_EQ => (Stage::Running, Self::destroy_eq),
            opcode::CREATE_CQ => (Stage::Running, Self::create_cq),
            opcode::DESTROY_CQ => (Stage::Running, Self::destroy_cq),
            opcode::CREATE_MKEY => (Stage::Running, Self::create_key),
            opcode::DESTROY_MKEY => (Stage::Running, Self::destroy_key),
            opcode::CREATE_RMP => (Stage::Running, Self::create_rmp),
            opcode::DESTROY_RMP => (Stage::Running, Self::destroy_rmp),
            opcode::CREATE_XRQ => (Stage::Running, Self::create_xrq),
            opcode::DESTROY_XRQ => (Stage::Running, Self::destroy_xrq),
            opcode::CREATE_QP => (Stage::Running, Self::create_qp),
            opcode::DESTROY_QP => (Stage::Running, Self::destroy_qp),
            opcode::RST2INIT_QP => (Stage::Running, Self::initialise_qp),
            opcode::INIT2RTR_QP => (Stage::Running, Self::make_qp_receive),
            opcode::RTR2RTS_QP => (Stage::Running, Self::make_qp_send),
            any_state_to::ERR_QP => (Stage::Running, Self::fail_qp),
            _ => return Err(Failure::Wrong(status::BAD_OP_ERR, "it is not emulated")),
        };
        require(self.firmware.stage >= stage, status::BAD_SYS_STATE_ERR, "it comes too early")?;
        handler(self, input)
    }

    fn enable(&mut self, _: &[u8]) -> Reply {
        self.firmware.stage = self.firmware.stage.max(Stage::Enabled);
        done()
    }

    fn disable(&mut self, _: &[u8]) -> Reply {
        let idle = self.firmware.stage == Stage::Enabled && self.firmware.pages.held() == 0;
        require(idle, status::BAD_SYS_STATE_ERR, "firmware still runs, or still has pages")?;
        (self.firmware.stage, self.firmware.issi) = (Stage::Disabled, 0);
        done()
    }

    fn query_issi(&mut self, _: &[u8]) -> Reply {
        let current = (query_issi_out::CURRENT_ISSI, self.firmware.issi.into());
        reply(query_issi_out::BYTES, &[current, (query_issi_out::SUPPORTED_ISSI_DW0, 1 << 1)])
    }

    fn set_issi(&mut self, input: &[u8]) -> Reply {
        parameter(set_issi_in::CURRENT_ISSI.get(input) == 1, "only ISSI 1 is emulated")?;
        self.firmware.issi = 1;
        done()
    }

    fn initialise(&mut self, _: &[u8]) -> Reply {
        let ready = self.firmware.stage == Stage::Enabled && self.firmware.issi == 1;
        require(ready, status::BAD_SYS_STATE_ERR, "firmware runs already, or has no ISSI")?;
        require(
            self.firmware.pages.suffice_to_start(),
            status::NO_RES_ERR,
            "start-up pages are missing",
        )?;
        self.firmware.stage = Stage::Running;
        self.firmware.port_is_up = self.config.virtual_function;
        done()
    }

    fn tear_down(&mut self, _: &[u8]) -> Reply {
        if let left @ 1.. = self.objects() {
            self.transport.host.breach(format_args!("TEARDOWN_HCA left {left} objects behind"));
        }
        self.forget_objects();
        (self.firmware.uars, self.firmware.domains) = Default::default();
        self.firmware.stage = Stage::Enabled;
        done()
    }
}
