//! Counters.

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What an endpoint has done since it was opened, and what it holds now.
        ///
        /// With named contexts, each figure is the sum over all of them.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Stats {
            pub(crate) fn plus(self, other: Self) -> Self {
                Self { $($name: self.$name + other.$name,)* }
            }
        }
    };
}

counters! {
    /// Messages that the NIC paired with a receive.
    matched_hardware,
    /// Messages that software paired with a receive or a claim.
    matched_software,
    /// Messages that had to wait for their receive.
    unexpected,
    /// Messages sent without waiting for a receive: whole, or in fragments.
    sent_eager,
    /// Messages left for the receiver's NIC to read.
    sent_rendezvous,
    /// Messages announced first, and copied across once matched.
    sent_announced,
    /// One-sided reads that were accepted.
    reads,
    /// One-sided writes that were accepted.
    writes,
    /// Atomic operations that were accepted. One on an array counts once.
    atomics,
    /// Entries that the NIC has written to the completion queue.
    nic_completions,
    /// Unregistered buffers that were mapped.
    mappings,
    /// Unregistered buffers that the mapping cache had mapped already.
    mapping_hits,
    /// The time that mapping and unmapping took.
    mapping_microseconds,
    /// Receives kept in software because there is no tag list, or offload is off.
    declined_no_list,
    /// Receives kept in software as too small to gain. One that is sized on arrival counts as empty.
    declined_small,
    /// Receives kept in software as vectored, as sized on arrival, or as unregistered and quicker
    /// to copy than to map.
    declined_unregistered,
    /// Receives kept in software because their buffer could not be mapped.
    declined_mapping,
    /// Receives kept in software because the NIC cannot tell their source from others.
    declined_source,
    /// Receives that had to wait for a place in the NIC's list.
    declined_list_full,
    /// Receives that had to wait behind an older one in software.
    declined_order,
    /// Calls that were told to try again by [`crate::Limit::Sends`].
    again_sends,
    /// Calls that were told to try again by [`crate::Limit::Receives`].
    again_receives,
    /// Calls that were told to try again by [`crate::Limit::Injects`].
    again_injects,
    /// Receives that have no message yet.
    posted_receives,
    /// The most that `posted_receives` has been.
    posted_receives_peak,
    /// Messages that have no receive yet.
    waiting_messages,
    /// The most that `waiting_messages` has been.
    waiting_messages_peak,
    /// The part of the budget for unexpected messages that they take.
    held_bytes,
    /// The most that `held_bytes` has been.
    held_bytes_peak,
    /// Sends and one-sided operations that have not finished, and injects that wait at the sender.
    unfinished_sends,
    /// Completions that wait to be read.
    unread_completions,
    /// Unregistered memory that is mapped for operations in flight.
    pinned_bytes,
    /// Unregistered memory that the device's mapping cache keeps mapped, for any of its endpoints.
    cached_bytes,
    /// Keys that let a receiver read one message, and have not been revoked yet.
    lent_keys,
    /// Endpoints that it knows: those that are inserted, and others until they are forgotten.
    peers,
    /// Peers that it is in contact with, connected or not.
    associations,
    /// Connections that are in use.
    connections,
    /// Connections that it has taken down to make room for others.
    evictions,
    /// Commands that the NIC's firmware has answered, for any of its endpoints.
    firmware_commands,
    /// Packets that came to an emulated NIC through shared memory, for any of its endpoints.
    packets_shared_memory,
    /// Packets that came to it over UDP.
    packets_udp,
    /// Packets that it sent, or asked for, again over UDP.
    packets_retransmitted,
}
