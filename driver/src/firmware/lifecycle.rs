//! Bring-up and teardown.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::PAGE;
use tagwire_ring::codes::{caps, opcode, query_caps, query_pages, register};
use tagwire_ring::ifc::{
    access_register_out, atomic_caps, cmd_hca_cap, dtor_reg, init_hca_in, initial_seg,
    query_hca_cap_out, query_issi_out, query_pages_out, roce_cap, set_hca_cap_in, set_issi_in,
};
use tagwire_ring::registers::COMMAND_REVISION;

use super::backoff::TimedWait;
use super::command::Command;
use super::control::Firmware;
use super::health::{has_vanished, read};
use super::kind::Kind;
use super::timeouts::Timeouts;
use crate::capabilities::is_ethernet;
use crate::{Capabilities, Error, key};

/// The version of the command set that is spoken here.
const ISSI: u32 = 1;

/// What bring-up makes, for all queues to share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Resources {
    pub(crate) capabilities: Capabilities,
    pub(crate) uar: u32,
    pub(crate) event_queue: u32,
    pub(crate) domain: u32,
    pub(crate) local_key: u32,
}

/// An enabled function, which undoes its bring-up when it is dropped.
pub(crate) struct Hca<D: Device> {
    firmware: Firmware<D>,
    /// The commands that undo bring-up, to be run last first.
    undo: Vec<Command>,
}

impl<D: Device> Hca<D> {
    /// Takes a device from reset to where firmware says what it can do.
    pub(crate) fn boot(device: &Arc<D>) -> Result<Self, Error> {
        wait_until_ready(&**device, Timeouts::USUAL.start)?;
        if read(&**device, initial_seg::CMD_INTERFACE_REV) != COMMAND_REVISION {
            return Err(Error::Unsupported("revision 5 of the command interface"));
        }
        let timeouts = Timeouts::read(&**device);
        let firmware = Firmware::new(device, timeouts)?;
        wait_until_ready(&**device, timeouts.start)?;
        firmware.execute(Command::short(opcode::ENABLE_HCA))?;
        let hca = Self { firmware, undo: Vec::new() };
        hca.agree_on_command_set()?;
        hca.give_startup_pages(query_pages::BOOT_PAGES)?;
        if timeouts.are_stated {
            let query = Command::register(register::DTOR, false, &[0; dtor_reg::BYTES]);
            let reply = hca.firmware.execute(query)?;
            let stated = access_register_out::REGISTER_DATA.of(&reply);
            hca.firmware.set_timeouts(timeouts.with_register(stated));
        }
        Ok(hca)
    }

    #[inline]
    pub(crate) fn firmware(&self) -> &Firmware<D> {
        &self.firmware
    }

    /// Goes on from [`Hca::boot`] to running firmware.
    pub(crate) fn bring_up(&mut self) -> Result<Resources, Error> {
        let endianness = if cfg!(target_endian = "big") { 0x80 } else { 0 };
        let endianness =
            std::array::from_fn::<u8, 16, _>(|at| if at == 0 { endianness } else { 0 });
        self.firmware.execute_if_allowed(Command::register(
            register::HOST_ENDIANNESS,
            true,
            &endianness,
        ))?;
        let wants_owner_id = self.set_capabilities()?.wants_owner_id;
        self.give_startup_pages(query_pages::INIT_PAGES)?;

        let mut init = Command::new(opcode::INIT_HCA, init_hca_in::BYTES);
        if wants_owner_id {
            let random = [0, 1].map(|half| RandomState::new().hash_one(half).to_ne_bytes());
            init = init.with_bytes(init_hca_in::SW_OWNER_ID, random.as_flattened());
        }
        self.firmware.execute(init)?;
        self.undo.push(Command::short(opcode::TEARDOWN_HCA));
        self.firmware.expect_heartbeat(true);
        let general = self.query_capabilities(caps::GENERAL_DEVICE)?;
        let capabilities = Capabilities::gather(&general, |group| self.query_capabilities(group))?;

        let uar = self.create_for_life(&Kind::UAR, Command::short(opcode::ALLOC_UAR))?;
        if (uar as usize + 1) * PAGE > self.firmware.device().bar_len() {
            return Err(Error::impossible("a UAR's index", uar));
        }
        let event_queue = self.create_event_queues(uar, capabilities.reports_xrq_errors)?;
        let domain = self.create_for_life(&Kind::PD, Command::short(opcode::ALLOC_PD))?;
        let local_key = self.create_for_life(&Kind::KEY, key::all_memory(domain))? << 8;
        Ok(Resources { capabilities, uar, event_queue, domain, local_key })
    }

    fn agree_on_command_set(&self) -> Result<(), Error> {
        let reply = self
            .firmware
            .execute(Command::short(opcode::QUERY_ISSI).reply(query_issi_out::BYTES))?;
        if query_issi_out::SUPPORTED_ISSI_DW0.get32(&reply) & 1 << ISSI == 0 {
            return Err(Error::Unsupported("version 1 of the command set (ISSI)"));
        }
        self.firmware
            .execute(Command::short(opcode::SET_ISSI).with(set_issi_in::CURRENT_ISSI, ISSI))
            .map(drop)
    }

    pub(crate) fn query_capabilities(&self, group: u16) -> Result<Vec<u8>, Error> {
        self.query_group(group, query_caps::GET_CUR)
    }

    /// `which` chooses between a group's current values and its largest.
    fn query_group(&self, group: u16, which: u16) -> Result<Vec<u8>, Error> {
        let query = Command::short(opcode::QUERY_HCA_CAP).modifier(group << 1 | which);
        let reply = self.firmware.execute(query.reply(query_hca_cap_out::BYTES))?;
        Ok(query_hca_cap_out::CAPABILITY.of(&reply)[..cmd_hca_cap::BYTES].to_vec())
    }

    fn set_capabilities(&self) -> Result<Capabilities, Error> {
        let mut caps = self.query_capabilities(caps::GENERAL_DEVICE)?;
        let is_ethernet = is_ethernet(&caps);
        // The last driver may have left RoCE off.
        if is_ethernet && cmd_hca_cap::ROCE_RW_SUPPORTED.is_set(&caps) {
            let most = self.query_group(caps::GENERAL_DEVICE, query_caps::GET_MAX)?;
            cmd_hca_cap::ROCE.set(&mut caps, cmd_hca_cap::ROCE.get(&most));
        }
        let parsed = Capabilities::parse(&caps)?;
        cmd_hca_cap::CMDIF_CHECKSUM.set(&mut caps, 0u8);
        // The whole BAR is mapped, so UARs can lie 4 KiB apart on any host.
        cmd_hca_cap::LOG_UAR_PAGE_SZ.set(&mut caps, 0u8);
        // The smallest table, as Linux chooses.
        cmd_hca_cap::PKEY_TABLE_SIZE.set(&mut caps, 0u8);
        self.set_group(caps::GENERAL_DEVICE, &caps)?;
        if cmd_hca_cap::ATOMIC.is_set(&caps) {
            self.choose_atomic_byte_order()?;
        }
        if is_ethernet {
            self.choose_source_ports()?;
        }
        Ok(parsed)
    }

    /// Asks for results in the host's byte order where the NIC has that, as Linux does.
    fn choose_atomic_byte_order(&self) -> Result<(), Error> {
        let offered = self.query_capabilities(caps::ATOMIC)?;
        if !atomic_caps::SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1.is_set(&offered) {
            return Ok(());
        }
        let mut wanted = [0; cmd_hca_cap::BYTES];
        atomic_caps::ATOMIC_REQ_8B_ENDIANNESS_MODE.set(&mut wanted, 1u8);
        self.set_group(caps::ATOMIC, &wanted)
    }

    /// Has the NIC use each path's own UDP source port, where it can.
    fn choose_source_ports(&self) -> Result<(), Error> {
        let (mut roce, bit) =
            (self.query_capabilities(caps::ROCE)?, roce_cap::SW_R_ROCE_SRC_UDP_PORT);
        if bit.is_set(&roce) || !bit.is_set(&self.query_group(caps::ROCE, query_caps::GET_MAX)?) {
            return Ok(());
        }
        bit.set(&mut roce, true);
        self.set_group(caps::ROCE, &roce)
    }

    fn set_group(&self, group: u16, values: &[u8]) -> Result<(), Error> {
        let set = Command::new(opcode::SET_HCA_CAP, set_hca_cap_in::BYTES).modifier(group << 1);
        self.firmware.execute(set.with_bytes(set_hca_cap_in::CAPABILITY, values)).map(drop)
    }

    /// Runs `command` now, and `undo` at teardown.
    pub(crate) fn do_for_life(&mut self, command: Command, undo: Command) -> Result<(), Error> {
        self.firmware.execute(command).map(|_| self.undo.push(undo))
    }

    /// Creates an object that lasts until teardown, and gives its number.
    fn create_for_life(&mut self, kind: &Kind, command: Command) -> Result<u32, Error> {
        let number = kind.number_in(&self.firmware.execute(command)?);
        self.undo.push(kind.destroy(number));
        Ok(number)
    }

    /// Gives firmware what it needs for one stage of bring-up.
    fn give_startup_pages(&self, stage: u16) -> Result<(), Error> {
        let reply = self.firmware.execute(Command::short(opcode::QUERY_PAGES).modifier(stage))?;
        let function = query_pages_out::FUNCTION_ID.get(&reply) as u16;
        let wanted = query_pages_out::NUM_PAGES.get32(&reply).cast_signed();
        self.firmware.give_pages(function, wanted.try_into().unwrap_or(0))
    }

    /// Creates both event queues, and gives the number of the general one.
    fn create_event_queues(&mut self, uar: u32, xrq_errors: bool) -> Result<u32, Error> {
        let command = self.firmware.prepare_events(uar, xrq_errors)?;
        let number = self.create_for_life(&Kind::EQ, command)?;
        self.firmware.start_events(number);
        self.firmware.wait(|| self.firmware.poll_last_wqe_room(uar)).map(|()| number)
    }

    fn tear_down(&mut self) -> Result<(), Error> {
        let (firmware, device) = (&self.firmware, &**self.firmware.device());
        firmware.finish_commands()?;
        firmware.destroy_last_wqe_queue()?;
        while let Some(command) = self.undo.pop() {
            if self.undo.is_empty() {
                firmware.expect_heartbeat(false);
            }
            if command.name() == "DESTROY_EQ" {
                firmware.destroy_event_queue(command)?;
            } else {
                firmware.execute(command)?;
            }
        }
        let limit = firmware.timeouts().page_return;
        let mut wait = TimedWait::new(device, limit);
        while !firmware.take_all_pages()? {
            if !wait.pause(device) {
                return Err(Error::Timeout { what: "returning its pages", limit });
            }
        }
        firmware.execute(Command::short(opcode::DISABLE_HCA)).map(drop)
    }
}

impl<D: Device> Drop for Hca<D> {
    fn drop(&mut self) {
        if let Err(error) = self.tear_down() {
            self.firmware.stop(format!("its teardown failed: {error}"));
        }
    }
}

fn wait_until_ready(device: &impl Device, limit: Duration) -> Result<(), Error> {
    let mut wait = TimedWait::new(device, limit);
    while read(device, initial_seg::INITIALIZING) != 0 {
        if has_vanished(device) {
            return Err(Error::Stopped("it does not answer on the PCI bus".into()));
        }
        if !wait.pause(device) {
            return Err(Error::Timeout { what: "starting its firmware", limit });
        }
    }
    Ok(())
}
