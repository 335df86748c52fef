//! What a NIC's atomic operations give back.

use tagwire_hal::Span;
use tagwire_ring::codes::atomic_op;
use tagwire_ring::ifc::atomic_caps;
use tagwire_ring::wqe::Width;

const OPERATIONS: u32 = atomic_op::CMP_SWAP
    | atomic_op::FETCH_ADD
    | atomic_op::EXTENDED_CMP_SWAP
    | atomic_op::EXTENDED_FETCH_ADD;
/// The bit for a size has that size as its value.
const SIZES: u32 = 4 | 8;

/// A NIC has the standard atomic operations, and the masked ones on four and eight bytes.
#[derive(Clone, Copy, Debug)]
pub struct Atomics {
    /// Whether a result of eight bytes is in the host's byte order. All others are big-endian.
    has_host_order: bool,
}

impl Atomics {
    /// Reads the group of capabilities for atomic operations.
    pub(crate) fn parse(caps: &[u8]) -> Option<Self> {
        let has_all = atomic_caps::ATOMIC_OPERATIONS.get32(caps) & OPERATIONS == OPERATIONS
            && atomic_caps::ATOMIC_SIZE_QP.get32(caps) & SIZES == SIZES;
        let has_host_order = atomic_caps::ATOMIC_REQ_8B_ENDIANNESS_MODE.get(caps) == 1;
        has_all.then_some(Self { has_host_order })
    }

    /// The number that an operation of this `width` found, from the buffer for its `result`.
    pub fn found(self, width: Width, result: Span<'_>) -> u64 {
        let mut bytes = [0; 8];
        result.read(0, &mut bytes[8 - width.size()..]);
        match width {
            Width::Eight if self.has_host_order => u64::from_ne_bytes(bytes),
            _ => u64::from_be_bytes(bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The emulator has every operation and the host's order, so it cannot show this.
    #[test]
    fn a_nic_may_lack_masked_operations_or_give_big_endian_results() {
        let mut caps = [0; atomic_caps::BYTES];
        atomic_caps::ATOMIC_SIZE_QP.set(&mut caps, 0x3cu8);
        atomic_caps::ATOMIC_OPERATIONS.set(&mut caps, 3u8);
        assert!(Atomics::parse(&caps).is_none());
        atomic_caps::ATOMIC_OPERATIONS.set(&mut caps, 0xfu8);
        let mut result = 0x1234u64.to_be_bytes();
        let found = Atomics::parse(&caps).unwrap().found(Width::Eight, (&mut result[..]).into());
        assert_eq!(found, 0x1234);
    }
}
