//! Giving up on what has not paid for buffers of some size, and trying it again now and then.

/// After this many losses in a row, only one buffer in [`RETRY_EVERY`] is tried.
const TOLERATED: u16 = 3;
pub(crate) const RETRY_EVERY: u16 = 256;

/// By the logarithm of the size: the losses in a row, and then the buffers passed over since.
pub(crate) struct Backoff([u16; usize::BITS as usize]);

impl Default for Backoff {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Backoff {
    fn count(&mut self, len: usize) -> &mut u16 {
        &mut self.0[len.max(1).ilog2() as usize]
    }

    pub(crate) fn allows(&mut self, len: usize) -> bool {
        let count = self.count(len);
        if *count < TOLERATED {
            return true;
        }
        *count = TOLERATED + (*count - TOLERATED + 1) % RETRY_EVERY;
        *count == TOLERATED
    }

    pub(crate) fn note(&mut self, len: usize, has_paid: bool) {
        let count = self.count(len);
        *count = if has_paid { 0 } else { *count + u16::from(*count < TOLERATED) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    #[test]
    fn tries_become_rare_until_one_pays() {
        let mut backoff = Backoff::default();
        let mut tried = |buffers, pays| {
            let try_one = |_: &u16| backoff.allows(LEN).then(|| backoff.note(LEN, pays)).is_some();
            (0..buffers).filter(try_one).count() as u16
        };
        assert_eq!(tried(1000, true), 1000);
        assert_eq!(tried(TOLERATED + 4 * RETRY_EVERY, false), TOLERATED + 4);
        assert_eq!(tried(RETRY_EVERY + 1000, true), 1001);
    }

    #[test]
    fn a_retry_is_one_buffer_even_if_many_are_posted_before_it_ends() {
        let mut backoff = Backoff([TOLERATED; _]);
        assert_eq!((0..2 * RETRY_EVERY).filter(|_| backoff.allows(LEN)).count(), 2);
    }
}
