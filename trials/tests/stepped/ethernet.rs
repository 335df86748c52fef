//! The driver on an emulated Ethernet port, without an endpoint.

use std::sync::Arc;
use std::time::Duration;

use tagwire_driver::{
    CompletionQueue, DatagramQueue, Destination, Error, EthernetAddress, Nic, Path, QueuePair,
    Remote, RoceSettings,
};
use tagwire_emulator::{Config, EmulatedDevice, Ethernet, Fault, Inspector, Net, Simulation};
use tagwire_ring::codes::roce_header;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome, RawCqe};
use tagwire_ring::ethernet::Mac;
use tagwire_ring::ifc::{ads, qpc};

const GATEWAY: Mac = Mac([0x0c, 0x42, 0xa1, 0, 0, 1]);
const PEER: Mac = Mac([0x0c, 0x42, 0xa1, 0, 0, 2]);

struct Port {
    nic: Arc<Nic<EmulatedDevice>>,
    inspector: Inspector,
    simulation: Simulation,
}

impl Port {
    fn new() -> Self {
        let mut config = Config::default();
        config.ethernet = Some(Ethernet::default());
        Self::with(config)
    }

    fn with(config: Config) -> Self {
        let simulation = Simulation::new(1);
        let device = simulation.add_nic(config).unwrap();
        Self { inspector: device.inspector(), nic: Nic::open(device).unwrap(), simulation }
    }

    fn path(&self, settings: RoceSettings) -> Result<Path, Error> {
        Path::new(self.nic.port(), None, Path::PEER_TIMEOUT)?.with_roce(&self.nic, settings)
    }

    fn queue(&self, settings: RoceSettings) -> CompletionQueue<EmulatedDevice> {
        CompletionQueue::on_path(&self.nic, 256, self.path(settings).unwrap()).unwrap()
    }

    /// Connects a queue pair, and gives the MAC in its path.
    fn next_hop(&self, settings: RoceSettings, to: EthernetAddress) -> Result<Mac, Error> {
        let (cq, psn, address) = (self.queue(settings), Psn::default(), to.into());
        let mut pair = QueuePair::<_, ()>::one_sided(&cq, 16)?;
        let remote =
            Remote { address, qpn: 1, mtu: 5, log_reads_served: 0, its_psn: psn, our_psn: psn };
        pair.connect(&remote)?;
        let context = self.inspector.qp_contexts().remove(0);
        Ok(Mac::read(ads::RMAC_47_32, qpc::PRIMARY_ADDRESS_PATH.of(&context)))
    }

    /// Sends a datagram to itself, under the IPv4 address `to`. Gives its completion if it arrives.
    fn loop_back(&self, settings: RoceSettings, to: Option<[u8; 4]>) -> Option<RawCqe> {
        let mut cq = self.queue(settings);
        let mut datagrams = DatagramQueue::new(&cq, 7).unwrap();
        let mac = self.nic.port().address.ethernet().unwrap().mac;
        let to = Destination::from(EthernetAddress { mac, ipv4: to.map(Into::into) });
        datagrams.send(to, datagrams.qpn(), b"hello");
        while self.simulation.step() {}
        std::iter::from_fn(|| cq.poll())
            .find(|raw| matches!(Cqe::parse(raw).unwrap().outcome, Outcome::Received { .. }))
    }
}

fn at(address: [u8; 4], prefix: u8) -> RoceSettings {
    RoceSettings { ipv4: Some((address.into(), prefix)), ..RoceSettings::default() }
}

fn peer(ipv4: [u8; 4]) -> EthernetAddress {
    EthernetAddress { mac: PEER, ipv4: Some(ipv4.into()) }
}

#[test]
fn only_peers_beyond_the_subnet_are_reached_through_the_gateway() {
    let port = Port::new();
    for (prefix, gateway, to, expected) in [
        (24, Some(GATEWAY), [10, 0, 0, 255], PEER),
        (24, Some(GATEWAY), [10, 0, 1, 1], GATEWAY),
        (23, Some(GATEWAY), [10, 0, 1, 1], PEER),
        (32, Some(GATEWAY), [10, 0, 0, 1], PEER),
        (32, Some(GATEWAY), [10, 0, 0, 2], GATEWAY),
        (24, None, [10, 0, 1, 1], PEER),
    ] {
        let settings = RoceSettings { gateway, ..at([10, 0, 0, 1], prefix) };
        assert_eq!(port.next_hop(settings, peer(to)).unwrap(), expected, "/{prefix} to {to:?}");
    }
    assert_eq!(port.inspector.audit().breaches, 0);
}

#[test]
fn firmware_refuses_a_path_without_a_mac_or_across_versions_of_ip() {
    let (port, settings) = (Port::new(), at([10, 0, 0, 1], 24));
    let no_mac = EthernetAddress { mac: Mac::default(), ..peer([10, 0, 0, 2]) };
    for to in [no_mac, EthernetAddress { mac: PEER, ipv4: None }] {
        assert!(matches!(port.next_hop(settings, to), Err(Error::Refused { .. })), "{to:?}");
    }
    assert_eq!(port.inspector.audit().breaches, 2);
}

#[test]
fn a_datagram_reaches_only_a_listed_address_and_its_completion_tells_how_it_came() {
    let (port, tagged) = (Port::new(), RoceSettings { vlan: Some(0x123), ..at([10, 0, 0, 1], 24) });
    let facts = |cqe: RawCqe| {
        ((cqe.source_qpn.get() >> RawCqe::ROCE_HEADER_SHIFT) as u8, cqe.packet_info, cqe.len.get())
    };
    let routed = (RawCqe::ROUTED >> RawCqe::ROCE_HEADER_SHIFT) as u8;
    let plain = port.loop_back(RoceSettings::default(), None).map(facts);
    assert_eq!(plain, Some((routed | roce_header::IPV6, [0; 4], 45)));
    let listed = port.loop_back(tagged, Some([10, 0, 0, 1])).map(facts);
    assert_eq!(listed, Some((routed | roce_header::IPV4, [0, 1, 0x01, 0x23], 45)));
    assert!(port.loop_back(tagged, Some([10, 0, 0, 2])).is_none());
}

#[test]
fn no_datagram_leaves_during_an_outage_however_long() {
    let (mut config, mut net) = (crate::nic("link-down@9999/30s"), Net::on("10.0.0.1"));
    net.shares_memory = false;
    config.net = Some(net);
    let port = Port::with(config);
    let (cq, psn) = (port.queue(at([10, 0, 0, 1], 24)), Psn::default());
    let mac = port.nic.port().address.ethernet().unwrap().mac;
    let own = EthernetAddress { mac, ipv4: Some([10, 0, 0, 1].into()) };
    // Once the outage has outlasted this connection, the port is severed and not merely down.
    let mut pair = QueuePair::<_, ()>::one_sided(&cq, 16).unwrap();
    let (address, qpn) = (own.into(), pair.number());
    pair.connect(&Remote { address, qpn, mtu: 3, log_reads_served: 0, its_psn: psn, our_psn: psn })
        .unwrap();

    let mut datagrams = DatagramQueue::new(&cq, 7).unwrap();
    let mut leaves_after = |seconds| {
        port.simulation.pass(Duration::from_secs(seconds));
        datagrams.send(own.into(), datagrams.qpn(), b"hello");
        let mut has_left = false;
        while port.simulation.step() {
            port.simulation.tamper_with_network(|_| std::mem::replace(&mut has_left, true));
        }
        has_left
    };
    assert!(leaves_after(0));
    port.inspector.strike(Fault::LinkDown);
    assert_eq!([1, 20, 10].map(leaves_after), [false, false, true]);
}

#[test]
fn equal_settings_share_a_gid_and_a_full_table_is_reported() {
    let port = Port::new();
    let on_vlan = |vlan| port.path(RoceSettings { vlan: Some(vlan), ..RoceSettings::default() });
    (1..32).chain(1..32).for_each(|vlan| _ = on_vlan(vlan).unwrap());
    assert!(on_vlan(32).unwrap_err().to_string().contains("the NIC allows 32"));
}
