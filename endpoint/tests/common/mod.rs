//! Endpoints on free-running NICs, for the tests that need threads.

use std::time::Duration;

use tagwire::{Endpoint, Offload, Peer};

pub const LONG: Duration = Duration::from_secs(120);

/// Two endpoints, each with the other as its peer. Each number of `tags` is a NIC of its own.
pub fn pair(tags: [u16; 2], offload: Offload) -> [(Endpoint, Peer); 2] {
    let open = |tags| {
        Endpoint::builder()
            .device(format!("emu:tags={tags}").parse().unwrap())
            .offload(offload)
            .open()
    };
    let [a, b] = tags.map(|tags| open(tags).unwrap());
    let (to_b, to_a) = (a.insert(&b.address()).unwrap(), b.insert(&a.address()).unwrap());
    [(a, to_b), (b, to_a)]
}

pub fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}
