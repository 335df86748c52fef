//! Firmware: the state that commands change, and which command does what.

mod agent;
mod capabilities;
mod keys;
mod mailboxes;
mod objects;
mod pages;
mod placement;
mod port;
mod queue_pairs;
mod reports;
mod shared_queues;
mod transitions;
mod users;

use std::sync::Arc;

use tagwire_ring::Field;
use tagwire_ring::codes::{any_state_to, opcode, status};
use tagwire_ring::ifc::{nop_in, nop_out, query_issi_out, set_issi_in};

use self::capabilities::Choices;
use self::pages::Pages;
use self::placement::Region;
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
    choices: Choices,
    port_is_up: bool,
    /// What the driver has written of the node, if it has.
    description: Option<Vec<u8>>,
    pages: Pages,
    users: Table<(), 1>,
    uars: Table<(), FIRST_UAR>,
    domains: Table<(), 0x20>,
    xrc_domains: Table<(), 0x30>,
    /// Each ring that lies in a region has a reference to it.
    regions: Table<Arc<Region>, 0x50>,
}

/// Why a command did not succeed.
#[derive(Debug)]
enum Failure {
    /// The driver is at fault: the status to answer, and what it did.
    Wrong(u8, &'static str),
    /// A card might grant it. The status to answer, and what is missing here.
    NotEmulated(u8, &'static str),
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

fn emulated(holds: bool, missing: &'static str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(not_emulated(missing)) }
}

fn not_emulated(missing: &'static str) -> Failure {
    Failure::NotEmulated(status::BAD_PARAM_ERR, missing)
}

fn known<T>(object: Option<T>, otherwise: &'static str) -> Result<T, Failure> {
    object.ok_or(Failure::Wrong(status::BAD_RES_ERR, otherwise))
}

fn unused(in_use: bool) -> Result<(), Failure> {
    require(!in_use, status::BAD_RES_STATE_ERR, "another object still uses it")
}

fn below_limit(count: usize, log_limit: u32) -> Result<(), Failure> {
    if count < 1 << log_limit { Ok(()) } else { Err(Failure::Denied(status::LIM_ERR)) }
}

/// Whether none of these `fields` is set in `layout`.
fn clear(layout: &[u8], fields: &[Field]) -> bool {
    !fields.iter().any(|field| field.is_set(layout))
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

/// A reply of `len` bytes whose fields all lie within `outer`.
fn nested(len: usize, outer: Field, fields: &[(Field, u64)]) -> Reply {
    let fields: Vec<_> =
        fields.iter().map(|&(field, value)| (field.within(outer), value)).collect();
    reply(len, &fields)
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
        let Firmware { users, uars, domains, xrc_domains, regions, .. } = &self.firmware;
        let simple = users.len() + uars.len() + domains.len() + xrc_domains.len() + regions.len();
        self.objects_in_pages() + self.transport.host.eqs.len() + simple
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
            opcode::QUERY_ADAPTER => (Stage::Running, Self::query_adapter),
            opcode::QUERY_HCA_VPORT_CONTEXT => (Stage::Running, Self::query_virtual_port),
            opcode::QUERY_HCA_VPORT_GID => (Stage::Running, Self::query_gid),
            opcode::QUERY_HCA_VPORT_PKEY => (Stage::Running, Self::query_partition),
            opcode::MAD_IFC => (Stage::Running, Self::query_agent),
            opcode::QUERY_LAG => (Stage::Running, Self::query_aggregation),
            opcode::CREATE_UCTX => (Stage::Running, Self::create_user),
            opcode::DESTROY_UCTX => (Stage::Running, Self::destroy_user),
            opcode::ALLOC_UAR => (Stage::Running, Self::allocate_uar),
            opcode::DEALLOC_UAR => (Stage::Running, Self::free_uar),
            opcode::ALLOC_PD => (Stage::Running, Self::allocate_domain),
            opcode::DEALLOC_PD => (Stage::Running, Self::free_domain),
            opcode::ALLOC_XRCD => (Stage::Running, Self::allocate_xrc_domain),
            opcode::DEALLOC_XRCD => (Stage::Running, Self::free_xrc_domain),
            opcode::CREATE_UMEM => (Stage::Running, Self::create_region),
            opcode::DESTROY_UMEM => (Stage::Running, Self::destroy_region),
            opcode::CREATE_EQ => (Stage::Running, Self::create_eq),
            opcode::DESTROY_EQ => (Stage::Running, Self::destroy_eq),
            opcode::CREATE_CQ => (Stage::Running, Self::create_cq),
            opcode::MODIFY_CQ => (Stage::Running, Self::resize_cq),
            opcode::DESTROY_CQ => (Stage::Running, Self::destroy_cq),
            opcode::CREATE_MKEY => (Stage::Running, Self::create_key),
            opcode::DESTROY_MKEY => (Stage::Running, Self::destroy_key),
            opcode::CREATE_RMP => (Stage::Running, Self::create_rmp),
            opcode::MODIFY_RMP => (Stage::Running, Self::arm_rmp),
            opcode::QUERY_RMP => (Stage::Running, Self::query_rmp),
            opcode::DESTROY_RMP => (Stage::Running, Self::destroy_rmp),
            opcode::CREATE_XRQ => (Stage::Running, Self::create_xrq),
            opcode::ARM_RQ => (Stage::Running, Self::arm_xrq),
            opcode::QUERY_XRQ => (Stage::Running, Self::query_xrq),
            opcode::DESTROY_XRQ => (Stage::Running, Self::destroy_xrq),
            opcode::CREATE_XRC_SRQ => (Stage::Running, Self::create_xrc_queue),
            opcode::ARM_XRC_SRQ => (Stage::Running, Self::arm_xrc_queue),
            opcode::QUERY_XRC_SRQ => (Stage::Running, Self::query_xrc_queue),
            opcode::DESTROY_XRC_SRQ => (Stage::Running, Self::destroy_xrc_queue),
            opcode::CREATE_QP => (Stage::Running, Self::create_qp),
            opcode::QUERY_QP => (Stage::Running, Self::query_qp),
            opcode::DESTROY_QP => (Stage::Running, Self::destroy_qp),
            opcode::RST2INIT_QP
            | opcode::INIT2INIT_QP
            | opcode::INIT2RTR_QP
            | opcode::RTR2RTS_QP
            | opcode::RTS2RTS_QP => (Stage::Running, Self::advance_qp),
            any_state_to::ERR_QP => (Stage::Running, Self::fail_qp),
            any_state_to::RST_QP => (Stage::Running, Self::reset_qp),
            _ => return Err(Failure::NotEmulated(status::BAD_OP_ERR, "this command")),
        };
        require(self.firmware.stage >= stage, status::BAD_SYS_STATE_ERR, "it comes too early")?;
        self.check_user(input)?;
        handler(self, input)
    }

    fn enable(&mut self, _: &[u8]) -> Reply {
        self.firmware.stage = self.firmware.stage.max(Stage::Enabled);
        done()
    }

    fn disable(&mut self, _: &[u8]) -> Reply {
        let idle = self.firmware.stage == Stage::Enabled && self.firmware.pages.held() == 0;
        require(idle, status::BAD_SYS_STATE_ERR, "firmware still runs, or still has pages")?;
        (self.firmware.stage, self.firmware.issi, self.firmware.choices) = Default::default();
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
        self.firmware.port_is_up = self.config.virtual_function || !self.firmware.choices.link_down;
        done()
    }

    fn tear_down(&mut self, _: &[u8]) -> Reply {
        if let left @ 1.. = self.objects() {
            self.transport.host.breach(format_args!("TEARDOWN_HCA left {left} objects behind"));
        }
        self.forget_objects();
        let firmware = &mut self.firmware;
        (firmware.users, firmware.uars, firmware.domains, firmware.xrc_domains, firmware.regions) =
            Default::default();
        self.firmware.stage = Stage::Enabled;
        done()
    }
}

#[cfg(test)]
mod tests {
    use tagwire_ring::codes::other_opcode;
    use tagwire_ring::command;
    use tagwire_ring::ifc::{alloc_pd_in, create_uctx_in, create_uctx_out, destroy_uctx_in};

    use super::*;
    use crate::Config;
    use crate::clock::Clock;
    use crate::wire::PrivateSubnet;

    fn running() -> Nic {
        let subnet = Box::new(PrivateSubnet::join(&Arc::default()));
        let mut nic = Nic::new(Config::default(), subnet, Clock::Virtual(Arc::default()));
        nic.firmware.stage = Stage::Running;
        nic
    }

    fn execute(nic: &mut Nic, code: u16, fields: &[(Field, u64)]) -> Reply {
        let fields = [fields, &[(nop_in::OPCODE, code.into())]].concat();
        nic.execute(&reply(create_uctx_in::BYTES, &fields)?, usize::MAX)
    }

    #[test]
    fn a_command_is_either_emulated_or_refused_as_unknown() {
        let mut nic = running();
        for code in 0..=u16::MAX {
            let emulated = opcode::name(code) != "unknown" || any_state_to::name(code) != "unknown";
            nic.firmware.stage = Stage::Running;
            let outcome = execute(&mut nic, code, &[]);
            let refused = matches!(outcome, Err(Failure::NotEmulated(status::BAD_OP_ERR, _)));
            assert_eq!(refused, !emulated, "{code:#x}");
        }
        assert_eq!(command::name(other_opcode::ATTACH_TO_MCG), "ATTACH_TO_MCG");
    }

    #[test]
    fn a_user_context_serves_until_it_is_destroyed() {
        let nic = &mut running();
        let user = create_uctx_out::UID.get(&execute(nic, opcode::CREATE_UCTX, &[]).unwrap());
        let allocate = |nic: &mut Nic| execute(nic, opcode::ALLOC_PD, &[(alloc_pd_in::UID, user)]);
        allocate(nic).unwrap();
        execute(nic, opcode::DESTROY_UCTX, &[(destroy_uctx_in::UID, user)]).unwrap();
        assert!(matches!(allocate(nic), Err(Failure::Wrong(status::BAD_RES_ERR, _))));
    }
}
