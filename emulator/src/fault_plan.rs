//! Which faults a NIC is to have, and when, as users write it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

const MILLION: u32 = 1_000_000;
const LONGEST: Duration = Duration::from_secs(86_400);

/// Something that goes wrong with a NIC, its link or its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A packet is late. Those behind it from the same NIC wait, except over UDP.
    Delay,
    /// A packet is lost.
    Loss,
    /// A message is answered with receiver-not-ready.
    NotReady,
    /// Firmware fails a command without running it.
    CommandError,
    /// Firmware never answers a command.
    CommandHang,
    /// A completion queue fails.
    CqError,
    /// The link goes down, and returns.
    LinkDown,
    /// Firmware dies, and asks for the function to be reset.
    Fatal,
    /// The function leaves the PCI bus for good.
    Vanish,
    /// The host refuses a DMA mapping.
    MapError,
    /// Firmware pauses: commands wait and the health counter stands still, but traffic goes on.
    Stall,
    /// A receive is aborted, which spends a buffer, and its message is sent again.
    Abort,
    /// The subnet manager gives the port another address.
    Renumber,
    /// Firmware takes its time over a command, as a card's does. Traffic goes on.
    SlowCommand,
    /// A packet from a network arrives twice.
    Duplicate,
    /// A packet from a network is late, and others overtake it.
    Reorder,
}

impl Fault {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Delay,
        Self::Loss,
        Self::NotReady,
        Self::CommandError,
        Self::CommandHang,
        Self::CqError,
        Self::LinkDown,
        Self::Fatal,
        Self::Vanish,
        Self::MapError,
        Self::Stall,
        Self::Abort,
        Self::Renumber,
        Self::SlowCommand,
        Self::Duplicate,
        Self::Reorder,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Delay => "delay",
            Self::Loss => "loss",
            Self::NotReady => "rnr",
            Self::CommandError => "command-error",
            Self::CommandHang => "command-hang",
            Self::CqError => "cq-error",
            Self::LinkDown => "link-down",
            Self::Fatal => "fatal",
            Self::Vanish => "vanish",
            Self::MapError => "map-error",
            Self::Stall => "stall",
            Self::Abort => "abort",
            Self::Renumber => "renumber",
            Self::SlowCommand => "slow-command",
            Self::Duplicate => "duplicate",
            Self::Reorder => "reorder",
        }
    }

    /// How long it lasts unless the plan says, if it is a kind that has a length.
    fn usual_length(self) -> Option<Duration> {
        match self {
            Self::Delay => Some(Duration::from_millis(1)),
            Self::LinkDown => Some(Duration::from_millis(100)),
            Self::Stall => Some(Duration::from_secs(10)),
            Self::SlowCommand => Some(Duration::from_millis(5)),
            Self::Duplicate | Self::Reorder => Some(Duration::from_micros(100)),
            _ => None,
        }
    }
}

/// Its name in a plan.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    /// On this many occasions in a million.
    Chance(u32),
    /// On the occasion with this number, from 1.
    At(u64),
    /// Once, as soon as the NIC is this old.
    After(Duration),
}

impl Trigger {
    pub(crate) fn draw(millionths: u32, rng: &mut fastrand::Rng) -> bool {
        rng.u32(..MILLION) < millionths
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Rule {
    trigger: Trigger,
    length: Option<Duration>,
}

/// The faults of one NIC. It parses from a list such as
/// `loss=1%,delay=5%/2ms,link-down@3s/500ms,vanish@10000,seed=7`.
///
/// After a [`Fault`]'s name, `=` gives its chance, and `@` the one occasion or
/// the time at which it strikes. A kind that takes time may add `/` and its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FaultPlan {
    seed: u64,
    rules: [Option<Rule>; Fault::ALL.len()],
}

impl FaultPlan {
    /// Whether it has no fault.
    pub fn is_empty(&self) -> bool {
        self.rules.iter().all(Option::is_none)
    }

    /// Has its chances fall differently for each `number`.
    pub fn mix_into_seed(&mut self, number: u64) {
        self.seed ^= number;
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed
    }

    pub(crate) fn trigger(&self, fault: Fault) -> Option<Trigger> {
        self.rules[fault as usize].map(|rule| rule.trigger)
    }

    pub(crate) fn length(&self, fault: Fault) -> Duration {
        let given = self.rules[fault as usize].and_then(|rule| rule.length);
        given.or(fault.usual_length()).unwrap_or_default()
    }

    fn add(&mut self, item: &str) -> Result<(), &'static str> {
        let (head, length) = item.split_once('/').map_or((item, None), |(a, b)| (a, Some(b)));
        let (name, when) = head.split_at(head.find(['=', ':', '@']).unwrap_or(head.len()));
        if name == "seed" {
            let seed = item.strip_prefix("seed").and_then(|rest| rest.strip_prefix(['=', ':']));
            self.seed = seed.and_then(|seed| seed.parse().ok()).ok_or("a seed such as seed=7")?;
            return Ok(());
        }
        let is_named =
            |fault: &&Fault| fault.name().replace('-', "") == name.replace(['-', '_'], "");
        let &fault = Fault::ALL.iter().find(is_named).ok_or(
            "the faults delay, loss, rnr, command-error, command-hang, cq-error, link-down, \
             fatal, vanish, map-error, stall, abort, renumber, slow-command, duplicate and \
             reorder, and seed=N, with commas between them",
        )?;
        let trigger = match when.split_at_checked(1) {
            None => Trigger::Chance(MILLION / 100),
            Some(("@", moment)) => parse_moment(moment).ok_or(
                "after @ a count from 1, such as 500, or a time of up to a day, such as 2s",
            )?,
            Some((_, chance)) => Trigger::Chance(
                parse_chance(chance).ok_or("a chance of 0, or from 0.0001% to 100%")?,
            ),
        };
        let length = length.map(|length| {
            fault.usual_length().ok_or(
                "a length only for delay, link-down, stall, slow-command, duplicate and reorder",
            )?;
            parse_time(length).ok_or("after / a time of up to a day, such as 50us, 2ms or 1.5s")
        });
        let rule = Rule { trigger, length: length.transpose()? };
        self.rules[fault as usize].replace(rule).map_or(Ok(()), |_| Err("each fault only once"))
    }
}

fn parse_chance(text: &str) -> Option<u32> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / whole)?;
    let millionths = (share * f64::from(MILLION)).round() as u32;
    ((0.0..=1.0).contains(&share) && (millionths > 0 || share == 0.0)).then_some(millionths)
}

fn parse_moment(text: &str) -> Option<Trigger> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.map(Trigger::At).or_else(|| parse_time(text).map(Trigger::After))
}

fn parse_time(text: &str) -> Option<Duration> {
    let units = [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)];
    let in_unit = |(unit, nanos)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * nanos);
    let nanos = units.into_iter().find_map(in_unit).filter(|&nanos| nanos >= 0.0)?;
    Some(Duration::from_nanos(nanos.round() as u64)).filter(|&time| time <= LONGEST)
}

/// What is wrong with the text of a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a fault plan cannot have {item:?}; it accepts {accepts}")]
#[non_exhaustive]
pub struct PlanError {
    /// The part that is wrong.
    pub item: String,
    /// What would be right.
    pub accepts: &'static str,
}

impl FromStr for FaultPlan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let compact: String = text.to_lowercase().split_whitespace().collect();
        let mut plan = Self::default();
        for item in compact.split([',', '+', ';']).filter(|item| !matches!(*item, "" | "none")) {
            plan.add(item).map_err(|accepts| PlanError { item: item.into(), accepts })?;
        }
        Ok(plan)
    }
}

/// Text that parses to the same plan.
impl fmt::Display for FaultPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (fault, rule) in Fault::ALL.iter().zip(self.rules) {
            let Some(Rule { trigger, length }) = rule else { continue };
            match trigger {
                Trigger::Chance(millionths) => {
                    write!(f, "{fault}={}%", f64::from(millionths) / 1e4)
                }
                Trigger::At(count) => write!(f, "{fault}@{count}"),
                Trigger::After(time) => write!(f, "{fault}@{time:?}"),
            }?;
            length.map_or(Ok(()), |length| write!(f, "/{length:?}"))?;
            f.write_str(",")?;
        }
        write!(f, "seed={}", self.seed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plans_are_read_as_people_type_them_and_print_as_they_parse() {
        for (typed, meant) in [
            (" Loss = 0.5 %, SEED=7", "loss=0.5%,seed=7"),
            ("rnr:0.25+delay", "delay=1%,rnr=25%,seed=0"),
            ("link_down@1.5s/300ms;vanish@40", "link-down@1.5s/300ms,vanish@40,seed=0"),
            ("delay=0.0001%/50us,cqerror@1", "delay=0.0001%/50µs,cq-error@1,seed=0"),
            ("none", "seed=0"),
        ] {
            let plan: FaultPlan = typed.parse().unwrap();
            assert_eq!((plan.to_string().as_str(), meant.parse()), (meant, Ok(plan)));
        }
    }

    #[test]
    fn a_bad_plan_names_the_part_that_is_wrong_and_what_would_be_right() {
        for (item, accepts) in [
            ("lose=1%", "map-error"),
            ("loss=5", "100%"),
            ("loss=nan", "100%"),
            ("loss=1e-9", "0.0001%"),
            ("loss=1%/2ms", "only for delay"),
            ("delay/2", "2ms"),
            ("link-down/1e9s", "up to a day"),
            ("fatal@0", "from 1"),
            ("fatal@-1s", "from 1"),
            ("seed=é", "seed=7"),
            ("rnr=2%", "only once"),
        ] {
            let error = format!("rnr,{item}").parse::<FaultPlan>().unwrap_err();
            assert!(error.item == item && error.accepts.contains(accepts), "{error}");
        }
    }
}
