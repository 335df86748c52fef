//! The options that follow `emu:` in a device's name.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tagwire_emulator::{Config, Ethernet, FaultPlan, Net, PlanError};

use crate::SettingError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EmulatorOptions {
    pub(crate) tags: u16,
    pub(crate) ethernet: bool,
    pub(crate) net: Option<Net>,
    pub(crate) capture: Option<PathBuf>,
    pub(crate) faults: FaultPlan,
}

impl Default for EmulatorOptions {
    fn default() -> Self {
        let Config { tags, faults, .. } = Config::default();
        Self { tags, ethernet: false, net: None, capture: None, faults }
    }
}

/// The text of each option that was given.
#[derive(Default)]
struct Given<'a> {
    tags: Option<&'a str>,
    link: Option<&'a str>,
    net: Option<&'a str>,
    shm: Option<&'a str>,
    silence: Option<&'a str>,
    capture: Option<&'a str>,
    faults: Option<String>,
}

impl<'a> Given<'a> {
    /// A plan has commas of its own, so all after `faults=` but the other options belongs to it.
    fn split(text: &'a str) -> Option<Self> {
        let mut given = Self::default();
        for option in text.split(',').filter(|option| !option.trim().is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or(("", option));
            let place = match (&*name.trim().to_ascii_lowercase(), &mut given.faults) {
                ("tags", _) => &mut given.tags,
                ("link", _) => &mut given.link,
                ("net", _) => &mut given.net,
                ("shm", _) => &mut given.shm,
                ("silence", _) => &mut given.silence,
                ("capture", _) => &mut given.capture,
                (_, Some(plan)) => {
                    *plan += &format!(",{option}");
                    continue;
                }
                ("faults", plan) => {
                    *plan = Some(value.into());
                    continue;
                }
                _ => return None,
            };
            if place.replace(value.trim()).is_some() || value.trim().is_empty() {
                return None;
            }
        }
        Some(given)
    }
}

impl EmulatorOptions {
    /// Gives none if the mistake is one that the list of all options explains.
    pub(crate) fn parse(text: &str) -> Result<Option<Self>, SettingError> {
        let Some(given) = Given::split(text) else { return Ok(None) };
        let refuse = |name: &str, value: &str, accepts: &str| {
            SettingError::new("the device", &format!("emu:{name}={value}"), accepts)
        };
        let mut options = Self { capture: given.capture.map(Into::into), ..Self::default() };
        match given.tags.map(str::parse) {
            None => {}
            Some(Ok(tags @ ..=Config::MAX_TAGS)) => options.tags = tags,
            Some(_) => return Ok(None),
        }
        options.ethernet = match given.link.map(str::to_ascii_lowercase).as_deref() {
            None => false,
            Some("infiniband" | "ib") if given.net.is_none() => false,
            Some("ethernet" | "eth" | "roce") => given.net.is_none(),
            Some(link) if given.net.is_some() => {
                return Err(refuse("link", link, "only link=ethernet beside net="));
            }
            Some(_) => return Ok(None),
        };
        options.net = given.net.map(Net::on);
        if let Some(text) = given.shm {
            let refusal = || refuse("shm", text, "shm=on or shm=off, beside net=");
            let net = options.net.as_mut().ok_or_else(refusal)?;
            net.shares_memory = crate::settings::parse_switch(text).map_err(|_| refusal())?;
        }
        if let Some(text) = given.silence {
            let refusal =
                || refuse("silence", text, "a time such as 90s, 10min or 2h, beside net=");
            let net = options.net.as_mut().ok_or_else(refusal)?;
            net.max_silence = parse_time(text).ok_or_else(refusal)?;
        }
        options.faults = given.faults.unwrap_or_default().parse().map_err(|error: PlanError| {
            refuse("faults", &error.item, &format!("in a fault plan {}", error.accepts))
        })?;
        Ok(Some(options))
    }

    pub(crate) fn config(&self) -> Config {
        let mut config = Config::default();
        (config.tags, config.faults) = (self.tags, self.faults);
        (config.net, config.capture) = (self.net.clone(), self.capture.clone());
        config.ethernet = self.ethernet.then(Ethernet::default);
        config
    }
}

/// A bare number is seconds.
fn parse_time(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let seconds = match &*unit.to_ascii_lowercase() {
        "ms" => 0.001,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return None,
    };
    let time = Duration::try_from_secs_f64(number.trim().parse::<f64>().ok()? * seconds).ok();
    time.filter(|time| !time.is_zero())
}

/// Text that parses to the same options.
impl fmt::Display for EmulatorOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tags, ethernet, net, capture, faults } = self;
        let mut all = vec![format!("tags={tags}")];
        all.extend(ethernet.then(|| "link=ethernet".into()));
        if let Some(Net { interface, shares_memory, max_silence, .. }) = net {
            all.push(format!("net={interface}"));
            all.extend((!shares_memory).then(|| "shm=off".into()));
            let is_usual = *max_silence == Net::on("").max_silence;
            all.extend((!is_usual).then(|| format!("silence={}s", max_silence.as_secs_f64())));
        }
        all.extend(capture.iter().map(|path| format!("capture={}", path.display())));
        all.extend((!faults.is_empty()).then(|| format!("faults={faults}")));
        f.write_str(&all.join(","))
    }
}
