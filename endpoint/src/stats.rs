//! Counters.

/// What an endpoint has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Messages that the NIC paired with a receive.
    pub matched_hardware: u64,
    /// Messages that software paired with a receive or a claim.
    pub matched_software: u64,
    /// Messages that had to wait for their receive.
    pub unexpected: u64,
    /// Messages sent whole, at once.
    pub sent_eager: u64,
    /// Messages left for the receiver's NIC to read.
    pub sent_rendezvous: u64,
    /// Messages announced first, and copied across once matched.
    pub sent_announced: u64,
    /// Receives kept in software because there is no tag list, or offload is off.
    pub declined_no_list: u64,
    /// Receives kept in software as too small to gain.
    pub declined_small: u64,
    /// Receives kept in software as unregistered, and too small to be worth mapping.
    pub declined_unregistered: u64,
    /// Receives kept in software because their buffer could not be mapped.
    pub declined_mapping: u64,
    /// Receives kept in software because the NIC cannot tell their source from others.
    pub declined_source: u64,
    /// Receives that had to wait for a place in the NIC's list.
    pub declined_list_full: u64,
    /// Receives that had to wait behind an older one in software.
    pub declined_order: u64,
}
