//! What a NIC can do, from its capabilities.

use tagwire_ring::codes::{
    caps as group, event, fixed_caps, port_type, roce_l3_type, roce_version, timestamp,
};
use tagwire_ring::ifc::{cmd_hca_cap as cap, device_event_cap, roce_cap};
use tagwire_ring::{Field, PAGE_SHIFT};

use crate::{Atomics, Error};

/// More outstanding READs than this gain nothing on one connection.
const LOG_MAX_READS: u32 = 4;

/// The limits and features of one function.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// Entries in a tag list; 0 if the NIC cannot match tags on RC.
    pub tags: u16,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The base-2 logarithm of the READs that a connection serves at once.
    pub log_reads_served: u8,
    /// Whether it has what a [`crate::Window`] needs.
    pub has_windows: bool,
    /// Nothing unless it has all the atomic operations.
    pub atomics: Option<Atomics>,
    pub(crate) log_reads_issued: u8,
    pub(crate) max_completions: u64,
    pub(crate) max_send_blocks: u64,
    pub(crate) max_shared_buffers: u64,
    pub(crate) virtual_ports: bool,
    pub(crate) wants_owner_id: bool,
    pub(crate) clock_format: u8,
    pub(crate) reports_xrq_errors: bool,
    /// Only an Ethernet port has these.
    pub(crate) roce: Option<RoceCapabilities>,
}

/// What an Ethernet port needs of the driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoceCapabilities {
    /// Entries of the GID table that a path can name.
    pub(crate) gids: u16,
    /// Whether a GID's command names its port.
    pub(crate) numbers_ports: bool,
    /// Whether the function tells the card's own switch which MACs are its own.
    pub(crate) has_l2_table: bool,
}

impl RoceCapabilities {
    /// Reads the `general` capabilities and those for `roce`.
    fn parse(general: &[u8], roce: &[u8]) -> Result<Self, Error> {
        let both = u64::from(roce_l3_type::IPV4_CAP | roce_l3_type::IPV6_CAP);
        if roce_cap::ROCE_VERSION.get(roce) >> roce_version::VERSION_2 & 1 == 0
            || roce_cap::L3_TYPE.get(roce) & both != both
        {
            return Err(Error::Unsupported("RoCEv2 over IPv4 and IPv6"));
        }
        Ok(Self {
            gids: roce_cap::ROCE_ADDRESS_TABLE_SIZE.get(roce).min(256) as u16,
            numbers_ports: cap::NUM_VHCA_PORTS.is_set(general),
            has_l2_table: cap::ESWITCH_MANAGER.is_set(general)
                && cap::LOG_MAX_L2_TABLE.is_set(general),
        })
    }
}

/// Whether the general `caps` are those of an Ethernet port.
pub(crate) fn is_ethernet(caps: &[u8]) -> bool {
    cap::PORT_TYPE.get(caps) == u64::from(port_type::ETH)
}

impl Capabilities {
    /// Reads the general `caps`, and has `query` fetch each further group that they announce.
    pub(crate) fn gather(
        caps: &[u8],
        mut query: impl FnMut(u16) -> Result<Vec<u8>, Error>,
    ) -> Result<Self, Error> {
        let mut all = Self::parse(caps)?;
        if cap::EVENT_CAP.is_set(caps) {
            let events = query(fixed_caps::DEV_EVENT)?;
            let mask = device_event_cap::USER_AFFILIATED_EVENTS.entries(&events).next();
            all.reports_xrq_errors = mask.unwrap_or(0) >> event::XRQ_ERROR & 1 != 0;
        }
        if cap::ATOMIC.is_set(caps) {
            all.atomics = Atomics::parse(&query(group::ATOMIC)?);
        }
        if cap::ROCE.is_set(caps) {
            let roce = query(group::ROCE)?;
            // Whatever the link layer, this group says which clocks a queue pair can have.
            if roce_cap::QP_TS_FORMAT.get(&roce) == u64::from(timestamp::CAP_REAL_TIME) {
                all.clock_format = timestamp::DEFAULT;
            }
            all.roce =
                is_ethernet(caps).then(|| RoceCapabilities::parse(caps, &roce)).transpose()?;
        }
        Ok(all)
    }

    /// Reads the general `caps` alone, and refuses a function that the driver cannot use.
    pub(crate) fn parse(caps: &[u8]) -> Result<Self, Error> {
        if is_ethernet(caps) && !cap::ROCE.is_set(caps) {
            return Err(Error::RoceOff);
        }
        let require = |met: bool, what| if met { Ok(()) } else { Err(Error::Unsupported(what)) };
        let is_known = cap::PORT_TYPE.get(caps) == u64::from(port_type::IB) || is_ethernet(caps);
        require(is_known, "an InfiniBand or Ethernet port")?;
        require(cap::RC.is_set(caps) && cap::UD.is_set(caps), "RC and UD queue pairs")?;
        require(cap::LOG_PG_SZ.get32(caps) <= PAGE_SHIFT, "pages of 4 KiB")?;
        require(cap::MAX_WQE_SZ_SQ.get(caps) >= 512, "work requests of 512 bytes")?;
        require(cap::LOG_MAX_MSG.get(caps) >= 16, "messages of 64 KiB")?;

        let log = |field: Field, most: u32| field.get32(caps).min(most);
        let matches_tags =
            [cap::TAG_MATCHING, cap::RNDV_OFFLOAD_RC].iter().all(|bit| bit.is_set(caps));
        let list_slots = if matches_tags { 1 << log(cap::LOG_TAG_MATCHING_LIST_SZ, 15) } else { 1 };
        Ok(Self {
            tags: list_slots - 1,
            max_message: 1 << log(cap::LOG_MAX_MSG, 30),
            log_reads_served: log(cap::LOG_MAX_RA_RES_QP, LOG_MAX_READS) as u8,
            has_windows: cap::IMAICL.is_set(caps) && !cap::UMR_INDIRECT_MKEY_DISABLED.is_set(caps),
            log_reads_issued: log(cap::LOG_MAX_RA_REQ_QP, LOG_MAX_READS) as u8,
            max_completions: 1 << log(cap::LOG_MAX_CQ_SZ, 22),
            max_send_blocks: 1 << log(cap::LOG_MAX_QP_SZ, 15),
            max_shared_buffers: 1 << log(cap::LOG_MAX_SRQ_SZ, 15),
            virtual_ports: cap::IB_VIRT.is_set(caps),
            wants_owner_id: cap::SW_OWNER_ID.is_set(caps),
            clock_format: timestamp::FREE_RUNNING,
            reports_xrq_errors: false,
            atomics: None,
            roce: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The emulator has no real-time clock, so it cannot show this.
    #[test]
    fn a_queue_pair_asks_for_the_free_running_clock_unless_it_cannot_have_that() {
        let mut caps = [0; cap::BYTES];
        [cap::RC, cap::UD, cap::ROCE].iter().for_each(|bit| bit.set(&mut caps, true));
        cap::MAX_WQE_SZ_SQ.set(&mut caps, 512u16);
        cap::LOG_MAX_MSG.set(&mut caps, 30u8);
        let formats = [0, 1, 2].map(|offered| {
            let query = |asked| {
                assert_eq!(asked, group::ROCE);
                Ok(roce_cap::QP_TS_FORMAT.place(offered).to_be_bytes().to_vec())
            };
            Capabilities::gather(&caps, query).unwrap().clock_format
        });
        assert_eq!(formats, [timestamp::FREE_RUNNING, timestamp::DEFAULT, timestamp::FREE_RUNNING]);
    }
}
