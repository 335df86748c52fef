//! Firmware: its life from `ENABLE_HCA` to `DISABLE_HCA`, and which command does what.

mod agent;
mod capabilities;
mod command_queue;
mod completion_queues;
mod handles;
mod keys;
mod netdev;
mod pages;
mod paths;
mod placement;
mod port;
mod queue_pairs;
mod reply;
mod resources;
mod shared_queues;
mod transitions;
mod vport;

use tagwire_hal::Access;
use tagwire_ring::codes::{any_state_to, event, opcode, status};
use tagwire_ring::command::{self, INLINE};
use tagwire_ring::eqe::Event;
use tagwire_ring::ifc::{cmd_queue_entry, nop_in, query_issi_out, set_issi_in};

use self::capabilities::Capabilities;
use self::command_queue::{Command, CommandQueue};
use self::handles::Handles;
use self::netdev::Netdev;
use self::pages::Pages;
use self::placement::Umems;
use self::port::PortAdmin;
use self::reply::{Failure, Reply, done, parameter, refusal, reply, require};
use self::resources::Resources;
pub(crate) use self::vport::own_mac;
use crate::faults::{CommandFault, Faults, Report};
use crate::hardware::Hardware;

/// How much of each command the trace shows: all of any context, but little of a page list.
const TRACED: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    #[default]
    Disabled,
    Enabled,
    Running,
}

/// What runs a command.
enum Handler {
    /// It is about firmware itself or the port, and is allowed from this stage on.
    Firmware(Stage, fn(&mut Firmware, &mut Hardware, &[u8]) -> Reply),
    /// It is about an object, which only running firmware has.
    Object(fn(&mut Resources<'_>, &[u8]) -> Reply),
}

/// A NIC's firmware. It is handed the hardware that its commands act on.
#[derive(Debug, Default)]
pub(crate) struct Firmware {
    queue: CommandQueue,
    heartbeats: u32,
    stage: Stage,
    issi: u32,
    capabilities: Capabilities,
    port: PortAdmin,
    pages: Pages,
    handles: Handles,
    netdev: Netdev,
    umems: Umems,
}

impl Firmware {
    pub(crate) fn queue(&mut self) -> &mut CommandQueue {
        &mut self.queue
    }

    /// Moves the health counter on.
    pub(crate) fn beat(&mut self) {
        self.heartbeats = self.heartbeats.wrapping_add(1);
    }

    pub(crate) fn heartbeats(&self) -> u32 {
        self.heartbeats
    }

    pub(crate) fn pages_held(&self) -> usize {
        self.pages.held()
    }

    /// How many objects the driver has created and not destroyed.
    pub(crate) fn objects(&self, Hardware { host, transport, .. }: &Hardware) -> usize {
        pages::objects_in_pages(host, transport)
            + host.eqs().len()
            + self.handles.len()
            + self.netdev.len()
            + host.vport().frame_queues.len()
            + self.umems.len()
    }

    /// Runs the command in one slot whose doorbell has rung, and says whether there was one.
    pub(crate) fn run_command(&mut self, hardware: &mut Hardware, faults: &mut Faults) -> bool {
        let Some((slot, iova)) = self.queue.take() else { return false };
        let injected = match faults.of_command() {
            None => None,
            Some(CommandFault::Fail(status)) => Some(status),
            Some(CommandFault::Hang) => return true,
        };
        let host = &mut hardware.host;
        let Ok(entry) = host.iommu().span(iova, cmd_queue_entry::BYTES, Access::ReadWrite) else {
            host.breach(format_args!("the command queue at {iova:#x} is not mapped"));
            return true;
        };
        let mut bytes: [u8; cmd_queue_entry::BYTES] = entry.load(0);
        // The command that creates the queue for these events is polled for, and gets none.
        let is_announced = host.subscriber(event::CMD).is_some();
        let delivered = match Command::fetch(host.iommu(), &bytes) {
            Err(status) => Err(status),
            Ok(command) => {
                let Some(mut reply) = self.answer(hardware, &command, injected) else {
                    self.queue.hold(slot);
                    return true;
                };
                faults.tamper(Report::Reply, &mut reply);
                command.write_reply(hardware.host.iommu(), &reply)
            }
        };
        let host = &mut hardware.host;
        match delivered {
            Ok(start) => {
                cmd_queue_entry::COMMAND_OUTPUT_INLINE_DATA
                    .of_mut(&mut bytes)
                    .copy_from_slice(&start);
            }
            Err(status) => {
                host.breach(format_args!("a command has delivery status {status:#x}"));
                cmd_queue_entry::STATUS.set(&mut bytes, status);
            }
        }
        cmd_queue_entry::OWNERSHIP.set(&mut bytes, false);
        faults.tamper(Report::CommandEntry, &mut bytes);
        if let Ok(entry) = host.iommu().span(iova, bytes.len(), Access::ReadWrite) {
            entry.publish(0, &bytes);
        }
        if is_announced {
            host.raise(Event::Commands(1 << slot));
        }
        true
    }

    /// Runs a command, or fails it with an `injected` status. Gives its reply, unless it has to
    /// wait for pages.
    fn answer(
        &mut self,
        hardware: &mut Hardware,
        command: &Command,
        injected: Option<u8>,
    ) -> Option<Vec<u8>> {
        let (input, room) = (command.input(), command.reply_room());
        let code = nop_in::OPCODE.get(input) as u16;
        if code == opcode::MANAGE_PAGES {
            // Commands that still lack pages after this answer ask again.
            self.pages.end_request();
            self.queue.retry_held();
        }
        let outcome = match injected {
            Some(status) => Err(Failure::Denied(status)),
            None => self.execute(hardware, input, room).and_then(|reply| {
                require(reply.len() <= room, status::BAD_OUTP_LEN_ERR, "its reply does not fit")?;
                Ok(reply)
            }),
        };
        let name = command::name(code);
        let mut reply = match outcome {
            Ok(reply) => reply,
            Err(Failure::Wrong(status, why)) => {
                hardware.host.breach(format_args!("command {name} ({code:#x}) is refused: {why}"));
                refusal(status, why)
            }
            Err(Failure::NotEmulated(status, missing)) => {
                hardware.host.lack(format_args!("{missing}, so {name} ({code:#x}) is refused"));
                refusal(status, missing)
            }
            Err(Failure::Denied(status)) => vec![status],
            Err(Failure::NeedsPages) => return None,
        };
        let traced = input.iter().take(TRACED).map(|byte| format!("{byte:02x}"));
        tagwire_hal::log!(
            tagwire_hal::logging::Level::Trace,
            "command {name} {}",
            traced.collect::<String>()
        );
        reply.resize(room.max(INLINE), 0);
        Some(reply)
    }

    fn execute(&mut self, hardware: &mut Hardware, input: &[u8], reply_room: usize) -> Reply {
        let code = nop_in::OPCODE.get(input) as u16;
        if code == opcode::MANAGE_PAGES {
            require(self.stage >= Stage::Enabled, status::BAD_SYS_STATE_ERR, "it comes too early")?;
            let facts = (
                hardware.config.function_id,
                self.pages_needed(hardware),
                self.queue.has_commands(),
            );
            return self.pages.manage(&hardware.host, facts, input, reply_room);
        }
        let unknown = Failure::NotEmulated(status::BAD_OP_ERR, "this command");
        let handler = Self::handler(code).ok_or(unknown)?;
        let stage = if let Handler::Firmware(stage, _) = handler { stage } else { Stage::Running };
        require(self.stage >= stage, status::BAD_SYS_STATE_ERR, "it comes too early")?;
        self.handles.check_user(input)?;
        match handler {
            Handler::Firmware(_, run) => run(self, hardware, input),
            Handler::Object(run) => {
                let Hardware { config, host, transport, port } = hardware;
                let Self { handles, netdev, umems, pages, capabilities, .. } = self;
                let log_max_qps = capabilities.log_max_qps();
                run(
                    &mut Resources {
                        config,
                        host,
                        transport,
                        port,
                        handles,
                        netdev,
                        umems,
                        pages,
                        log_max_qps,
                    },
                    input,
                )
            }
        }
    }

    fn handler(code: u16) -> Option<Handler> {
        use Handler::{Firmware, Object};
        use Stage::{Disabled, Enabled, Running};
        Some(match code {
            opcode::ENABLE_HCA => Firmware(Disabled, |it, _, _| it.enable()),
            opcode::DISABLE_HCA => Firmware(Enabled, |it, _, _| it.disable()),
            opcode::QUERY_ISSI => Firmware(Enabled, |it, _, _| it.query_issi()),
            opcode::SET_ISSI => Firmware(Enabled, |it, _, input| it.set_issi(input)),
            opcode::QUERY_PAGES => Firmware(Enabled, Self::query_pages),
            opcode::NOP => Firmware(Enabled, |_, _, _| done()),
            opcode::QUERY_HCA_CAP => Firmware(Enabled, Self::query_capabilities),
            opcode::SET_HCA_CAP => Firmware(Enabled, Self::set_capabilities),
            opcode::INIT_HCA => Firmware(Enabled, |it, nic, _| it.initialise(nic)),
            opcode::TEARDOWN_HCA => Firmware(Running, |it, nic, _| it.tear_down(nic)),
            opcode::QUERY_ADAPTER => Firmware(Running, |_, _, _| capabilities::query_adapter()),
            opcode::ACCESS_REG => {
                Firmware(Enabled, |it, nic, input| it.port.access_register(nic, input))
            }
            opcode::QUERY_HCA_VPORT_CONTEXT => {
                Firmware(Running, |it, nic, _| it.port.query_virtual_port(nic))
            }
            opcode::QUERY_HCA_VPORT_GID => {
                Firmware(Running, |_, nic, input| port::query_gid(nic, input))
            }
            opcode::QUERY_HCA_VPORT_PKEY => {
                Firmware(Running, |_, nic, input| port::query_partition(nic, input))
            }
            opcode::MAD_IFC => {
                Firmware(Running, |it, nic, input| agent::query_agent(&it.port, nic, input))
            }
            opcode::QUERY_VPORT_STATE => Firmware(Running, |it, nic, input| {
                vport::query_state(nic, it.port.is_active(&nic.config), input)
            }),
            opcode::QUERY_NIC_VPORT_CONTEXT => {
                Firmware(Running, |_, nic, input| vport::query_context(nic, input))
            }
            opcode::MODIFY_NIC_VPORT_CONTEXT => Firmware(Running, |it, nic, input| {
                vport::modify_context(nic, it.capabilities.offers_roce(&nic.config), input)
            }),
            opcode::SET_ROCE_ADDRESS => {
                Firmware(Running, |_, nic, input| vport::set_gid(nic, input))
            }
            opcode::SET_L2_TABLE_ENTRY => {
                Firmware(Running, |_, nic, input| vport::set_l2_entry(nic, input))
            }
            opcode::DELETE_L2_TABLE_ENTRY => {
                Firmware(Running, |_, nic, input| vport::delete_l2_entry(nic, input))
            }
            opcode::QUERY_LAG => Firmware(Running, |_, _, _| port::query_aggregation()),
            opcode::CREATE_UCTX => Object(|nic, input| nic.handles.create_user(input)),
            opcode::DESTROY_UCTX => Object(|nic, input| nic.handles.destroy_user(input)),
            opcode::ALLOC_UAR => Object(|nic, _| nic.handles.allocate_uar()),
            opcode::DEALLOC_UAR => Object(|nic, input| nic.handles.free_uar(nic.host, input)),
            opcode::ALLOC_PD => Object(|nic, _| nic.handles.allocate_domain()),
            opcode::DEALLOC_PD => {
                Object(|nic, input| nic.handles.free_domain(nic.host, nic.transport, input))
            }
            opcode::ALLOC_XRCD => Object(|nic, _| nic.handles.allocate_xrc_domain()),
            opcode::DEALLOC_XRCD => {
                Object(|nic, input| nic.handles.free_xrc_domain(nic.transport, input))
            }
            opcode::CREATE_UMEM => Object(|nic, input| nic.umems.create(input)),
            opcode::DESTROY_UMEM => Object(|nic, input| nic.umems.destroy(input)),
            opcode::CREATE_EQ => Object(completion_queues::create_eq),
            opcode::DESTROY_EQ => Object(completion_queues::destroy_eq),
            opcode::CREATE_CQ => Object(completion_queues::create_cq),
            opcode::MODIFY_CQ => Object(completion_queues::resize_cq),
            opcode::DESTROY_CQ => Object(completion_queues::destroy_cq),
            opcode::CREATE_MKEY => Object(keys::create_key),
            opcode::DESTROY_MKEY => Object(keys::destroy_key),
            opcode::CREATE_RMP => Object(shared_queues::create_rmp),
            opcode::MODIFY_RMP => Object(shared_queues::arm_rmp),
            opcode::QUERY_RMP => Object(shared_queues::query_rmp),
            opcode::DESTROY_RMP => Object(shared_queues::destroy_rmp),
            opcode::CREATE_XRQ => Object(shared_queues::create_xrq),
            opcode::ARM_RQ => Object(shared_queues::arm_xrq),
            opcode::QUERY_XRQ => Object(shared_queues::query_xrq),
            opcode::DESTROY_XRQ => Object(shared_queues::destroy_xrq),
            opcode::CREATE_XRC_SRQ => Object(shared_queues::create_xrc_queue),
            opcode::ARM_XRC_SRQ => Object(shared_queues::arm_xrc_queue),
            opcode::QUERY_XRC_SRQ => Object(shared_queues::query_xrc_queue),
            opcode::DESTROY_XRC_SRQ => Object(shared_queues::destroy_xrc_queue),
            opcode::CREATE_QP => Object(queue_pairs::create_qp),
            opcode::QUERY_QP => Object(queue_pairs::query_qp),
            opcode::DESTROY_QP => Object(queue_pairs::destroy_qp),
            opcode::RST2INIT_QP
            | opcode::INIT2INIT_QP
            | opcode::INIT2RTR_QP
            | opcode::RTR2RTS_QP
            | opcode::RTS2RTS_QP => Object(transitions::advance_qp),
            any_state_to::ERR_QP => Object(transitions::fail_qp),
            any_state_to::RST_QP => Object(transitions::reset_qp),
            _ if netdev::handles(code) => Object(netdev::execute),
            _ => return None,
        })
    }

    fn enable(&mut self) -> Reply {
        self.stage = self.stage.max(Stage::Enabled);
        done()
    }

    fn disable(&mut self) -> Reply {
        let idle = self.stage == Stage::Enabled && self.pages.held() == 0;
        require(idle, status::BAD_SYS_STATE_ERR, "firmware still runs, or still has pages")?;
        (self.stage, self.issi, self.capabilities) = Default::default();
        done()
    }

    fn query_issi(&self) -> Reply {
        let current = (query_issi_out::CURRENT_ISSI, self.issi.into());
        reply(query_issi_out::BYTES, &[current, (query_issi_out::SUPPORTED_ISSI_DW0, 1 << 1)])
    }

    fn set_issi(&mut self, input: &[u8]) -> Reply {
        parameter(set_issi_in::CURRENT_ISSI.get(input) == 1, "only ISSI 1 is emulated")?;
        self.issi = 1;
        done()
    }

    fn pages_needed(&self, Hardware { host, transport, .. }: &Hardware) -> usize {
        let objects = pages::objects_in_pages(host, transport);
        if self.stage == Stage::Running { pages::needed(objects) } else { 0 }
    }

    fn query_pages(&mut self, hardware: &mut Hardware, input: &[u8]) -> Reply {
        self.pages.query(hardware.config.function_id, self.pages_needed(hardware), input)
    }

    fn query_capabilities(&mut self, hardware: &mut Hardware, input: &[u8]) -> Reply {
        self.capabilities.query(&hardware.config, input)
    }

    fn set_capabilities(&mut self, hardware: &mut Hardware, input: &[u8]) -> Reply {
        self.capabilities.set(&hardware.config, input, self.stage == Stage::Enabled)
    }

    fn initialise(&mut self, hardware: &mut Hardware) -> Reply {
        let ready = self.stage == Stage::Enabled && self.issi == 1;
        require(ready, status::BAD_SYS_STATE_ERR, "firmware runs already, or has no ISSI")?;
        require(self.pages.suffice_to_start(), status::NO_RES_ERR, "start-up pages are missing")?;
        self.stage = Stage::Running;
        // An Ethernet port is down, as Linux leaves one whose interface is not in use.
        let ethernet = hardware.config.ethernet;
        let stays_down = ethernet.is_some() || self.capabilities.keeps_link_down();
        self.port.start(hardware.config.virtual_function || !stays_down);
        hardware.host.vport_mut().is_unlisted = ethernet.is_some_and(|port| port.manages_switch);
        done()
    }

    fn tear_down(&mut self, hardware: &mut Hardware) -> Reply {
        if let left @ 1.. = self.objects(hardware) {
            hardware.host.breach(format_args!("TEARDOWN_HCA left {left} objects behind"));
        }
        hardware.transport.clear();
        hardware.host.reset();
        self.port.stop();
        (self.handles, self.netdev, self.umems) = Default::default();
        self.stage = Stage::Enabled;
        done()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tagwire_ring::Field;
    use tagwire_ring::codes::other_opcode;
    use tagwire_ring::ifc::{alloc_pd_in, create_uctx_in, create_uctx_out, destroy_uctx_in};

    use super::*;
    use crate::clock::Clock;
    use crate::config::Config;
    use crate::host::Host;
    use crate::port::Port;
    use crate::subnet::PrivateSubnet;
    use crate::transport::Transport;

    type Nic = (Firmware, Hardware);

    fn running() -> Nic {
        let hardware = Hardware {
            config: Config::default(),
            host: Host::default(),
            transport: Transport::new(Clock::Virtual(Arc::default())).unwrap(),
            port: Port::new(
                Box::new(PrivateSubnet::join(&Arc::default()).unwrap()),
                Clock::Virtual(Arc::default()),
            ),
        };
        (Firmware { stage: Stage::Running, ..Firmware::default() }, hardware)
    }

    fn execute((firmware, hardware): &mut Nic, code: u16, fields: &[(Field, u64)]) -> Reply {
        let fields = [fields, &[(nop_in::OPCODE, code.into())]].concat();
        firmware.execute(hardware, &reply(create_uctx_in::BYTES, &fields)?, usize::MAX)
    }

    #[test]
    fn a_command_is_either_emulated_or_refused_as_unknown() {
        let mut nic = running();
        for code in 0..=u16::MAX {
            let emulated = opcode::name(code) != "unknown" || any_state_to::name(code) != "unknown";
            nic.0.stage = Stage::Running;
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
