//! When an operation began, for a snapshot.

use std::time::Duration;

/// The time of the engine's last tick, which costs an operation one copy and no look at the clock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stamp(u32);

impl Stamp {
    /// With this, ages of up to a year and a half are right.
    const UNIT_MILLISECONDS: u128 = 25;
    /// The top bit is left to a record that has no other room for a flag.
    const FLAG: u32 = 1 << 31;

    pub(crate) fn at(time: Duration) -> Self {
        Self((time.as_millis() / Self::UNIT_MILLISECONDS) as u32 & !Self::FLAG)
    }

    /// The seconds from this until `now`.
    pub(crate) fn age(self, now: Self) -> f64 {
        let units = now.0.wrapping_sub(self.0) & !Self::FLAG;
        f64::from(units) * Self::UNIT_MILLISECONDS as f64 / 1000.0
    }

    #[inline]
    pub(crate) fn with_flag(self, flag: bool) -> Self {
        Self(self.0 | if flag { Self::FLAG } else { 0 })
    }

    #[inline]
    pub(crate) fn has_flag(self) -> bool {
        self.0 & Self::FLAG != 0
    }
}
