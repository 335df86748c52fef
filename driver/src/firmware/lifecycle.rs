//! Bring-up and teardown.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::PAGE;
use tagwire_ring::codes::{caps, opcode, query_caps, query_pages, register};
use tagwire_ring::ifc::{
    access_register_out, cmd_hca_cap, dtor_reg, init_hca_in, initial_seg, query_hca_cap_out,
    query_issi_out, set_hca_cap_in, set_issi_in,
};
use tagwire_ring::registers::COMMAND_REVISION;

use super::health::{Health, has_vanished, read};
use super::{Channel, Command, Firmware, PagePool, Patience, Timeouts};
use crate::object::Kind;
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

impl<D: Device> Firmware<D> {
    /// Takes a device from reset to running firmware.
    pub(crate) fn start(device: &Arc<D>) -> Result<(Self, Resources), Error> {
        let mut firmware = Self::boot(device)?;
        let resources = firmware.bring_up()?;
        Ok((firmware, resources))
    }

    /// Takes a device from reset to where firmware says what it can do.
    pub(crate) fn boot(device: &Arc<D>) -> Result<Self, Error> {
        wait_until_ready(&**device, Timeouts::USUAL.start)?;
        if read(&**device, initial_seg::CMD_INTERFACE_REV) != COMMAND_REVISION {
            return Err(Error::Unsupported("revision 5 of the command interface"));
        }
        let mut firmware = Self {
            device: Arc::clone(device),
            channel: Channel::new(device)?,
            pages: PagePool::new(),
            page_shortage: None,
            events: None,
            last_wqes: None,
            timeouts: Timeouts::read(&**device),
            notices: Default::default(),
            health: None,
            undo: Vec::new(),
            enabled: false,
            verdict: Default::default(),
        };
        wait_until_ready(&**device, firmware.timeouts.start)?;
        firmware.execute(Command::short(opcode::ENABLE_HCA))?;
        firmware.enabled = true;
        firmware.agree_on_command_set()?;
        firmware.give_startup_pages(query_pages::BOOT_PAGES)?;
        if firmware.timeouts.are_stated {
            let reply = firmware.execute(Command::register(
                register::DTOR,
                false,
                &[0; dtor_reg::BYTES],
            ))?;
            firmware.timeouts =
                firmware.timeouts.with_register(access_register_out::REGISTER_DATA.of(&reply));
        }
        Ok(firmware)
    }

    fn bring_up(&mut self) -> Result<Resources, Error> {
        let endianness = if cfg!(target_endian = "big") { 0x80 } else { 0 };
        let endianness =
            std::array::from_fn::<u8, 16, _>(|at| if at == 0 { endianness } else { 0 });
        self.execute_if_allowed(Command::register(register::HOST_ENDIANNESS, true, &endianness))?;
        let wants_owner_id = self.set_capabilities()?.wants_owner_id;
        self.give_startup_pages(query_pages::INIT_PAGES)?;

        let mut init = Command::new(opcode::INIT_HCA, init_hca_in::BYTES);
        if wants_owner_id {
            let random = [0, 1].map(|half| RandomState::new().hash_one(half).to_ne_bytes());
            init = init.with_bytes(init_hca_in::SW_OWNER_ID, random.as_flattened());
        }
        self.execute(init)?;
        self.undo.push(Command::short(opcode::TEARDOWN_HCA));
        self.health = Some(Health::default());
        let general = self.query_capabilities(caps::GENERAL_DEVICE)?;
        let capabilities = Capabilities::gather(&general, |group| self.query_capabilities(group))?;

        let uar = self.create_for_life(&Kind::UAR, Command::short(opcode::ALLOC_UAR))?;
        if (uar as usize + 1) * PAGE > self.device.bar_len() {
            return Err(Error::impossible("a UAR's index", uar));
        }
        let event_queue = self.create_event_queues(uar, capabilities.reports_xrq_errors)?;
        let domain = self.create_for_life(&Kind::PD, Command::short(opcode::ALLOC_PD))?;
        let local_key = self.create_for_life(&Kind::KEY, key::all_memory(domain))? << 8;
        Ok(Resources { capabilities, uar, event_queue, domain, local_key })
    }

    fn agree_on_command_set(&mut self) -> Result<(), Error> {
        let reply =
            self.execute(Command::short(opcode::QUERY_ISSI).reply(query_issi_out::BYTES))?;
        if query_issi_out::SUPPORTED_ISSI_DW0.get32(&reply) & 1 << ISSI == 0 {
            return Err(Error::Unsupported("version 1 of the command set (ISSI)"));
        }
        self.execute(Command::short(opcode::SET_ISSI).with(set_issi_in::CURRENT_ISSI, ISSI))
            .map(drop)
    }

    pub(crate) fn query_capabilities(&mut self, group: u16) -> Result<Vec<u8>, Error> {
        let query =
            Command::short(opcode::QUERY_HCA_CAP).modifier(group << 1 | query_caps::GET_CUR);
        let reply = self.execute(query.reply(query_hca_cap_out::BYTES))?;
        Ok(query_hca_cap_out::CAPABILITY.of(&reply)[..cmd_hca_cap::BYTES].to_vec())
    }

    fn set_capabilities(&mut self) -> Result<Capabilities, Error> {
        let mut caps = self.query_capabilities(caps::GENERAL_DEVICE)?;
        let parsed = Capabilities::parse(&caps)?;
        cmd_hca_cap::CMDIF_CHECKSUM.set(&mut caps, 0u8);
        // The whole BAR is mapped, so UARs can lie 4 KiB apart on any host.
        cmd_hca_cap::LOG_UAR_PAGE_SZ.set(&mut caps, 0u8);
        // The smallest table, as Linux chooses.
        cmd_hca_cap::PKEY_TABLE_SIZE.set(&mut caps, 0u8);
        let set = Command::new(opcode::SET_HCA_CAP, set_hca_cap_in::BYTES);
        self.execute(set.with_bytes(set_hca_cap_in::CAPABILITY, &caps))?;
        Ok(parsed)
    }

    /// Creates an object that lasts until teardown, and gives its number.
    pub(super) fn create_for_life(&mut self, kind: &Kind, command: Command) -> Result<u32, Error> {
        let number = kind.number_in(&self.execute(command)?);
        self.undo.push(kind.destroy(number));
        Ok(number)
    }

    fn tear_down(&mut self) -> Result<(), Error> {
        self.destroy_last_wqe_queue()?;
        while let Some(command) = self.undo.pop() {
            if self.undo.is_empty() {
                self.health = None;
            }
            // The event queue's memory must outlast it, but its doorbell must not.
            let doomed_events = self.events.take_if(|_| command.name() == "DESTROY_EQ");
            self.execute(command)?;
            drop(doomed_events);
        }
        let limit = self.timeouts.page_return;
        let mut patience = Patience::new(&*self.device, limit);
        while !self.take_all_pages()? {
            if !patience.wait(&*self.device) {
                return Err(Error::Timeout { what: "returning its pages", limit });
            }
        }
        if self.enabled {
            self.execute(Command::short(opcode::DISABLE_HCA))?;
        }
        Ok(())
    }
}

impl<D: Device> Drop for Firmware<D> {
    fn drop(&mut self) {
        if let Err(error) = self.tear_down() {
            self.stop(format!("its teardown failed: {error}"));
        }
    }
}

fn wait_until_ready(device: &impl Device, limit: Duration) -> Result<(), Error> {
    let mut patience = Patience::new(device, limit);
    while read(device, initial_seg::INITIALIZING) != 0 {
        if has_vanished(device) {
            return Err(Error::Stopped("it does not answer on the PCI bus".into()));
        }
        if !patience.wait(device) {
            return Err(Error::Timeout { what: "starting its firmware", limit });
        }
    }
    Ok(())
}
