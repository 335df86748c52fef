//! Choosing how an endpoint is opened.

use std::net::Ipv4Addr;
use std::time::Duration;

use tagwire_driver::Path;

use crate::engine::{DEFAULT_SEND_LIMIT, Options};
use crate::ethernet::{self, Chosen};
use crate::host::Host;
use crate::inspect::TagField;
use crate::settings::{
    check_peer_timeout, or_variable, parse_partition, parse_peer_timeout, parse_seconds,
    parse_switch, partition_of,
};
use crate::{
    Buffer, Device, Endpoint, Error, MAX_NAMED_CONTEXTS, MAX_TAG, Offload, ProtectionDomain,
    Region, Rejected, Rights, SettingError,
};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// The settings of an endpoint that is yet to be opened.
///
/// What the program does not set comes from `TAGWIRE_DEVICE`, `TAGWIRE_OFFLOAD`, `TAGWIRE_PKEY`,
/// `TAGWIRE_CONNECT_TIMEOUT`, `TAGWIRE_PEER_TIMEOUT` and the variables for Ethernet that are named
/// below, or is the default.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    device: Option<Device>,
    offload: Option<Offload>,
    connect_timeout: Option<Duration>,
    peer_timeout: Option<Duration>,
    pkey: Option<u16>,
    ethernet: Chosen,
    close_timeout: Duration,
    send_limit: usize,
    receive_limit: usize,
    connections: usize,
    unexpected_budget: usize,
    named_contexts: usize,
    wide_tags: bool,
    protection: Option<ProtectionDomain>,
    remote_rights: Option<Rights>,
    rank: Option<u32>,
    tag_fields: Vec<TagField>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            device: None,
            offload: None,
            connect_timeout: None,
            peer_timeout: None,
            pkey: None,
            ethernet: Chosen::default(),
            close_timeout: Duration::from_secs(10),
            send_limit: DEFAULT_SEND_LIMIT,
            receive_limit: 1 << 20,
            connections: 1024,
            unexpected_budget: 64 << 20,
            named_contexts: 1,
            wide_tags: false,
            protection: None,
            remote_rights: Some(Rights::ReadWrite),
            rank: None,
            tag_fields: Vec::new(),
        }
    }

    /// The NIC. The default is [`Device::auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Which receives go to the NIC. The default is [`Offload::Auto`].
    pub fn offload(self, offload: Offload) -> Self {
        Self { offload: Some(offload), ..self }
    }

    /// How long a peer that is not connected has to answer: 60 s by default, and for ever if zero.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// How long the NIC retries before a silent peer is lost: 8 s by default, and from 1 ms to an
    /// hour. The NIC rounds it up, to less than twice as much. A lost packet costs an eighth of it.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// The InfiniBand partition, by its P_Key with or without the top bit. All peers must agree.
    ///
    /// The default is the first partition of which the port is a full member.
    pub fn pkey(self, pkey: u16) -> Self {
        Self { pkey: Some(pkey), ..self }
    }

    /// On Ethernet, the port's IPv4 address and the length of its subnet's prefix (`TAGWIRE_IP`).
    ///
    /// The default is the port's link-local IPv6 address, which no router forwards. Either all
    /// peers have an IPv4 address, or none has.
    pub fn ipv4(mut self, address: Ipv4Addr, prefix_len: u8) -> Self {
        self.ethernet.ipv4 = Some((address, prefix_len));
        self
    }

    /// On Ethernet, the MAC of the router for peers outside the subnet of [`Builder::ipv4`]
    /// (`TAGWIRE_GATEWAY_MAC`). By default every frame goes to the peer's own MAC.
    pub fn gateway_mac(mut self, mac: [u8; 6]) -> Self {
        self.ethernet.gateway = Some(mac);
        self
    }

    /// On Ethernet, the VLAN, from 0 to 4094 (`TAGWIRE_VLAN`). By default frames have no tag.
    pub fn vlan(mut self, id: u16) -> Self {
        self.ethernet.vlan = Some(id);
        self
    }

    /// On Ethernet, the DSCP of packets, from 0 to 63 (`TAGWIRE_DSCP`). The default is 0.
    pub fn dscp(mut self, dscp: u8) -> Self {
        self.ethernet.dscp = Some(dscp);
        self
    }

    /// On Ethernet, the priority of frames, from 0 to 7 (`TAGWIRE_PRIORITY`). The default is 0.
    pub fn priority(mut self, priority: u8) -> Self {
        self.ethernet.priority = Some(priority);
        self
    }

    /// On Ethernet, the network's IP MTU (`TAGWIRE_MTU`). The default is 1500. A connection
    /// takes the smaller of its two ends' values, and every switch between them must carry that.
    pub fn mtu(mut self, bytes: u16) -> Self {
        self.ethernet.mtu = Some(bytes);
        self
    }

    /// How long closing, or disconnecting from a peer, waits for its sends. The default is 10 s.
    pub fn close_timeout(self, timeout: Duration) -> Self {
        Self { close_timeout: timeout, ..self }
    }

    /// How many sends, reads and writes to one peer may have unread completions. The default is 2^20.
    pub fn send_limit(self, limit: usize) -> Self {
        Self { send_limit: limit, ..self }
    }

    /// How many receives and claims on one context may have unread completions. The default is 2^20.
    pub fn receive_limit(self, limit: usize) -> Self {
        Self { receive_limit: limit, ..self }
    }

    /// How many peers may be connected at once: 1,024 by default, and at most 32,768.
    ///
    /// It is no limit on peers. Past it, idle connections are taken down and made again on demand.
    pub fn connections(self, limit: usize) -> Self {
        Self { connections: limit, ..self }
    }

    /// The memory for messages that arrive before their receives. The default is 64 MiB.
    ///
    /// When it is spent, senders keep their messages until a receive asks for them.
    pub fn unexpected_budget(self, bytes: usize) -> Self {
        Self { unexpected_budget: bytes, ..self }
    }

    /// How many contexts senders can name, by [`crate::Peer::at`]: 1 by default, and at most 64.
    ///
    /// Each has queues, connections, limits and an equal part of the budget to itself, so
    /// threads that keep to one each share no lock. To a peer, each is a sender of its own.
    pub fn named_contexts(self, count: usize) -> Self {
        Self { named_contexts: count, ..self }
    }

    /// Whether tags have all 64 bits instead of 56. All peers must agree.
    ///
    /// The NIC then cannot tell senders apart, so software matches the receives that name one.
    pub fn wide_tags(self, wide: bool) -> Self {
        Self { wide_tags: wide, ..self }
    }

    /// The endpoint's number in its job. `tagwire inspect` calls it by that, at its peers too.
    pub fn rank(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// What the bits of its tags mean, so that `tagwire inspect` can show them by name.
    pub fn tag_fields(self, fields: impl IntoIterator<Item = TagField>) -> Self {
        Self { tag_fields: fields.into_iter().collect(), ..self }
    }

    /// Makes a new protection domain, on the device that an endpoint would have.
    pub fn protection_domain(&self) -> Result<ProtectionDomain, Error> {
        ProtectionDomain::new(self.chosen_domain()?.host().clone())
    }

    /// Puts the endpoint, or the region, in `domain` and on its device.
    pub fn within(self, domain: &ProtectionDomain) -> Self {
        Self { protection: Some(domain.clone()), ..self }
    }

    /// What peers may do through this endpoint, whatever a region allows. The default is all.
    pub fn remote_rights(self, rights: Option<Rights>) -> Self {
        Self { remote_rights: rights, ..self }
    }

    /// Opens the endpoint, and the device unless this process has it open already.
    pub fn open(self) -> Result<Endpoint, Error> {
        self.clone().open_with(|| self.chosen_domain())
    }

    /// Like [`crate::Context::expose`], on the device that an endpoint would have, before one is
    /// open. Peers find the first byte at offset `origin`, such as 0 or its address.
    pub fn expose(
        &self,
        buffer: impl Into<Buffer>,
        rights: Rights,
        origin: u64,
    ) -> Result<Region, Rejected> {
        self.region(buffer.into(), rights, origin, false)
    }

    /// The same for [`crate::Context::expose_counted`].
    pub fn expose_counted(
        &self,
        buffer: impl Into<Buffer>,
        rights: Rights,
        origin: u64,
    ) -> Result<Region, Rejected> {
        self.region(buffer.into(), rights, origin, true)
    }

    fn region(
        &self,
        buffer: Buffer,
        rights: Rights,
        origin: u64,
        is_counted: bool,
    ) -> Result<Region, Rejected> {
        match self.chosen_domain() {
            Ok(domain) => Region::new(&domain, buffer, rights, origin, is_counted),
            Err(error) => Err(Rejected { error, buffer }),
        }
    }

    fn chosen_domain(&self) -> Result<ProtectionDomain, Error> {
        match &self.protection {
            Some(domain) => domain.host().check_process().map(|()| domain.clone()),
            None => Host::open(&self.chosen_device()?).map(ProtectionDomain::default_of),
        }
    }

    fn chosen_device(&self) -> Result<Device, Error> {
        Ok(or_variable(self.device.clone(), "TAGWIRE_DEVICE", str::parse)?.unwrap_or_default())
    }

    /// The same, with defaults where variables would choose the offload or a timeout.
    pub(crate) fn with_defaults(mut self) -> Self {
        self.offload.get_or_insert_default();
        self.connect_timeout.get_or_insert(DEFAULT_CONNECT_TIMEOUT);
        self.peer_timeout.get_or_insert(Path::PEER_TIMEOUT);
        self
    }

    /// The device that the program itself has chosen.
    pub(crate) fn own_device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    /// The connect timeout, unless that is for ever, and the peer timeout.
    pub(crate) fn timeouts(&self) -> Result<(Option<Duration>, Duration), Error> {
        let connect = or_variable(self.connect_timeout, "TAGWIRE_CONNECT_TIMEOUT", parse_seconds)?;
        let connect = Some(connect.unwrap_or(DEFAULT_CONNECT_TIMEOUT)).filter(|it| !it.is_zero());
        let peer = self.peer_timeout.map(check_peer_timeout).transpose()?;
        let peer = or_variable(peer, "TAGWIRE_PEER_TIMEOUT", parse_peer_timeout)?;
        Ok((connect, peer.unwrap_or(Path::PEER_TIMEOUT)))
    }

    pub(crate) fn open_with(
        self,
        domain: impl FnOnce() -> Result<ProtectionDomain, Error>,
    ) -> Result<Endpoint, Error> {
        let (connect_timeout, peer_timeout) = self.timeouts()?;
        let partition = self.pkey.map(partition_of).transpose()?;
        let partition =
            or_variable(partition.map(Some), "TAGWIRE_PKEY", parse_partition)?.flatten();
        let roce = self.ethernet.settings()?;
        let offload = or_variable(self.offload, "TAGWIRE_OFFLOAD", str::parse)?.unwrap_or_default();
        let send_limit = within("the send limit", self.send_limit, 1 << 30, "1 to 2^30")?;
        let receive_limit = within("the receive limit", self.receive_limit, 1 << 30, "1 to 2^30")?;
        let connections = within("the connection limit", self.connections, 1 << 15, "1 to 32768")?;
        let named_contexts =
            within("the named contexts", self.named_contexts, MAX_NAMED_CONTEXTS, "1 to 64")?;
        let prints_stats = or_variable(None, "TAGWIRE_STATS", parse_switch)?.unwrap_or(false);

        let domain = domain()?;
        let host = domain.host();
        let path = |port| {
            Path::new(port, partition, peer_timeout)?
                .with_roce(&host.nic, ethernet::fit_to_device(roce, host.nic.device()))
        };
        let options = Options {
            offload,
            connect_timeout,
            path: host.nic.current_port().and_then(path).map_err(Error::device)?,
            send_limit,
            receive_limit,
            connections,
            unexpected_budget: self.unexpected_budget,
            max_tag: if self.wide_tags { u64::MAX } else { MAX_TAG },
            named_contexts,
            remote_rights: self.remote_rights,
            rank: self.rank,
            helped: host.helper.is_some(),
        };
        Endpoint::on_host(&domain, options, self.close_timeout, prints_stats, self.tag_fields)
    }
}

fn within(
    setting: &'static str,
    value: usize,
    most: usize,
    accepts: &'static str,
) -> Result<usize, SettingError> {
    match value {
        1.. if value <= most => Ok(value),
        _ => Err(SettingError::new(setting, &value.to_string(), accepts)),
    }
}
