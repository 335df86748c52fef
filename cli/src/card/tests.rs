//! What neither the program on the emulator nor a guest can show: other hosts, and other NICs.

use std::fs;
use std::os::unix::fs::symlink;

use indicatif::ProgressBar;
use tagwire_driver::Nic;
use tagwire_emulator::{Config, EmulatedDevice, Ethernet, Race, Simulation};
use tagwire_hal::{Error, Sysfs};

use super::findings::Status;
use super::selftest::{Check, Verdict};
use super::{doctor, info, list, selftest};
use crate::report::Report;

const FUNCTION: &str = "sys/bus/pci/devices/0000:3b:00.1";

/// A way to open a stepped NIC, on whose clock a long wait is cheap.
fn nic(seed: u64, change: fn(&mut Config)) -> impl Fn() -> Result<EmulatedDevice, Error> {
    let mut config = Config::default();
    change(&mut config);
    move || Ok(Simulation::new(seed).add_nic(config.clone()).unwrap())
}

fn ethernet(nic: &mut Config) -> &mut Ethernet {
    nic.ethernet.insert(Ethernet::default())
}

/// A mock sysfs with one ConnectX-6.
struct Host(tempfile::TempDir);

impl Host {
    fn with_driver(driver: &str) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        for folder in [
            "sys/bus/pci/drivers/vfio-pci",
            "sys/module/vfio_iommu_type1",
            "dev/vfio/vfio",
            "dev/vfio/7",
        ] {
            fs::create_dir_all(host.0.path().join(folder)).unwrap();
        }
        host.set("vendor", "0x15b3").set("device", "0x101b").set("class", "0x020700");
        host.link("iommu_group", "7").link("driver", driver);
        host
    }

    fn set(&self, name: &str, value: &str) -> &Self {
        let file = self.0.path().join(FUNCTION).join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, value).unwrap();
        self
    }

    fn link(&self, name: &str, target: &str) -> &Self {
        symlink(target, self.0.path().join(FUNCTION).join(name)).unwrap();
        self
    }

    /// Each of the doctor's findings that is not `ok`.
    fn complaints(&self, memlock: Option<u64>, change: fn(&mut Config)) -> Vec<String> {
        let sysfs = Sysfs::under(self.0.path());
        let findings = doctor::examine(&sysfs, &sysfs.functions(), memlock, |_| nic(1, change)());
        let complaints = findings.into_iter().filter(|finding| finding.status != Status::Ok);
        complaints
            .map(|found| {
                let cure = found.cure.unwrap_or_default();
                format!("{:?} {}: {}: {cure}", found.status, found.check, found.detail)
            })
            .collect()
    }
}

#[track_caller]
fn assert_lines(lines: &[String], patterns: &[&[&str]]) {
    let fits = |(line, parts): (&String, &&[&str])| parts.iter().all(|part| line.contains(part));
    assert!(lines.len() == patterns.len() && lines.iter().zip(patterns).all(fits), "{lines:#?}");
}

#[test]
fn the_doctor_asks_a_bound_functions_firmware() {
    let host = Host::with_driver("vfio-pci");
    assert_lines(&host.complaints(None, |_| ()), &[]);
    assert_lines(
        &host.complaints(None, |nic| nic.managed = false),
        &[&["Problem port_state: INIT", "opensm"]],
    );
    assert_lines(
        &host.complaints(Some(8 << 20), |nic| nic.pin_limit = 64 << 10),
        &[&["Warning memlock: 8192 KiB", "prlimit"], &["Problem memlock: the firmware", "prlimit"]],
    );
    assert_lines(&host.complaints(None, |nic| nic.pkeys = vec![0x7fff, 0x8001]), &[]);
    assert_lines(
        &host.complaints(None, |nic| nic.pkeys = vec![0x7fff]),
        &[&["Problem partition", "limited member (0x7fff)", "partitions.conf"]],
    );
    assert_lines(&host.complaints(None, |nic| nic.pkeys.clear()), &[&["in no partition"]]);
    assert_lines(&host.complaints(Some(64 << 10), |_| ()), &[&["Problem memlock: 64 KiB"]]);
}

#[test]
fn the_doctor_names_the_cure_for_an_ethernet_port() {
    let host = Host::with_driver("vfio-pci");
    let complaints = |change| host.complaints(None, change);
    assert_lines(&complaints(|nic| _ = ethernet(nic)), &[]);
    let no_link = |nic: &mut Config| ethernet(nic).has_link = false;
    let no_roce = |nic: &mut Config| ethernet(nic).has_roce = false;
    assert_lines(&complaints(no_link), &[&["Problem port_state: DOWN", "mstlink -d 0000:3b:00.1"]]);
    assert_lines(&complaints(no_roce), &[&["Problem roce", "-d 0000:3b:00.1 set ROCE_CONTROL=2"]]);

    host.set("../physical/0000:3b:00.0/vendor", "0x15b3")
        .link("physfn", "../physical/0000:3b:00.0");
    host.link("physfn/virtfn3", "../0000:3b:00.1");
    assert_lines(&complaints(no_link), &[&["Problem port_state: DOWN", "0000:3b:00.0/net) up"]]);
    assert_lines(&complaints(no_roce), &[&["Problem roce", "set pci/0000:3b:00.0/PORT roce"]]);
    assert_lines(
        &complaints(|nic| ethernet(nic).has_mac = false),
        &[&["Problem mac", "0000:3b:00.0/net) vf 3 mac"]],
    );
}

#[test]
fn the_doctor_asks_the_kernel_about_a_function_that_it_holds() {
    let host = Host::with_driver("mlx5_core");
    host.set("infiniband/mlx5_1/ports/1/link_layer", "InfiniBand")
        .set("infiniband/mlx5_1/ports/1/state", "1: DOWN")
        .set("net/ib1/flags", "0x1003")
        .link("physfn", "../0000:3b:00.0");
    let unbound: &[_] = &["Problem driver", "mlx5_core", "ib1 is up", "tagwire bind 0000:3b:00.1"];
    assert_lines(
        &host.complaints(None, |_| ()),
        &[unbound, &["Problem port_state: DOWN", "cable", "mstlink -d 0000:3b:00.0"]],
    );
    host.set("infiniband/mlx5_1/ports/1/link_layer", "Ethernet");
    assert_lines(&host.complaints(None, |_| ()), &[unbound, &["Unknown port_state"]]);
}

#[test]
fn a_host_without_an_iommu_or_with_an_old_card_is_told_so() {
    let host = Host::with_driver("mlx4_core");
    host.set("device", "0x1003").set("numa_node", "1");
    fs::remove_file(host.0.path().join(FUNCTION).join("iommu_group")).unwrap();
    assert_lines(
        &host.complaints(None, |_| ()),
        &[&["Problem model", "ConnectX-5"], &["Problem iommu", "intel_iommu=on"], &["Unknown"]],
    );
    let text = list::describe(Report::default(), &Sysfs::under(host.0.path()).functions()).text();
    let row = "0000:3b:00.1  ConnectX-3  mlx4_core  -            1          no: a ConnectX-3 is";
    assert!(text.contains(row), "{text}");
}

#[test]
fn info_describes_a_nic_that_cannot_carry_traffic() {
    let words = |change| {
        let text = info::describe(Report::default(), nic(1, change)).unwrap().text();
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    assert_lines(&[words(|nic| nic.managed = false)], &[&["tags yes", "port INIT LID - GID -"]]);
    assert_lines(
        &[words(|nic| nic.pkeys = vec![1, 0x8002])],
        &[&["P_Keys 0x0001 0x8002 P_Key by default 0x8002"]],
    );
    assert_lines(
        &[words(|nic| ethernet(nic).has_link = false)],
        &[&["type Ethernet", "port DOWN MAC 76:74:", "by default fe80::7474:", "default 1024"]],
    );
    assert_lines(&[words(|nic| ethernet(nic).has_roce = false)], &[&["firmware 16.", "Ethernet"]]);
}

fn observe(seed: u64, change: fn(&mut Config)) -> (Vec<Check>, anyhow::Result<()>) {
    let mut checks = Vec::new();
    let end = selftest::observe(&mut checks, nic(seed, change), &ProgressBar::hidden(), Vec::new);
    (checks, end)
}

fn observed<'a>(checks: &'a [Check], name: &str) -> &'a str {
    &checks.iter().find(|check| check.name == name).unwrap().observed
}

#[test]
fn the_experiments_tell_the_two_readings_of_the_append_race_apart() {
    let readings: [(fn(&mut Config), _); 3] = [
        (|nic| nic.race = Race::ParkNewEntries, "older ones went on matching"),
        (|nic| nic.race = Race::SuspendWholeList, "older ones waited too"),
        (|nic| (nic.virtual_function, nic.tags) = (true, 3), "older ones went on matching"),
    ];
    for (seed, (change, answer)) in (0..12).zip(readings.iter().cycle()) {
        let (checks, end) = observe(seed, *change);
        let is_fine = |check: &Check| matches!(check.verdict, Verdict::Passed | Verdict::Noted);
        assert!(end.is_ok() && checks[1..].iter().all(is_fine), "seed {seed}: {checks:#?}");
        assert!(observed(&checks, "stale_append").contains(answer), "seed {seed}");
        let race = observed(&checks, "remove_race");
        assert!(race.contains("matched") && race.contains("unexpected"), "seed {seed}: {race}");
    }
}

#[test]
fn selftest_keeps_what_it_saw_of_a_port_that_never_becomes_active() {
    let (checks, end) = observe(1, |nic| nic.managed = false);
    assert!(observed(&checks, "list_before_active").starts_with("port INIT: "), "{checks:#?}");
    assert!(end.unwrap_err().to_string().contains("subnet manager"));
}

#[test]
fn selftest_fails_on_a_nic_that_advertises_a_list_and_refuses_it() {
    let (checks, _) = observe(1, |nic| nic.refuses_lists = true);
    assert!(observed(&checks, "rendezvous").contains("refused CREATE_XRQ"), "{checks:#?}");
    let report = selftest::add_checks(Report::default(), &checks);
    assert!(report.failure().unwrap().starts_with("rendezvous, stale_append, "));
}

#[test]
fn selftest_tells_whether_two_ethernet_ports_reach_each_other() {
    let between = |change: fn(&mut Config)| {
        let (simulation, mut config) = (Simulation::new(1), Config::default());
        ethernet(&mut config);
        let own = Nic::open(simulation.add_nic(config.clone()).unwrap()).unwrap();
        change(&mut config);
        selftest::roce::checks([&own, &Nic::open(simulation.add_nic(config).unwrap()).unwrap()])
    };
    let verdicts = |checks: &[Check]| checks.iter().map(|it| it.verdict).collect::<Vec<_>>();
    let (passed, failed, noted) = (Verdict::Passed, Verdict::Failed, Verdict::Noted);
    let checks = between(|nic| ethernet(nic).max_mtu = 3000);
    assert_eq!(verdicts(&checks), [passed, passed, noted, noted], "{checks:#?}");
    assert!(observed(&checks, "roce_jumbo").ends_with("other port, path MTU 2048"));
    let checks = between(|nic| nic.faults = "loss=100%".parse().unwrap());
    assert_eq!(verdicts(&checks), [failed, failed, noted, noted], "{checks:#?}");
    assert!(checks.iter().all(|check| check.observed.starts_with("no datagram")), "{checks:#?}");
}

/// No emulated router exists, so each port's is the other port.
#[test]
fn selftest_sends_to_the_routers_that_it_is_given() {
    let (simulation, mut config) = (Simulation::new(1), Config::default());
    ethernet(&mut config);
    let nics = [(); 2].map(|()| Nic::open(simulation.add_nic(config.clone()).unwrap()).unwrap());
    let [own, peer] = nics.each_ref().map(|nic| nic.port().address.ethernet().unwrap().mac);
    for (router, verdict) in
        [(peer.to_string(), Verdict::Passed), ("0C42.A100.0001".into(), Verdict::Failed)]
    {
        let routes = [format!("10.0.0.5@{router}"), format!(" 10.0.1.5 @ {own}")];
        let routes = routes.map(|route| selftest::roce::parse_route(&route).unwrap());
        assert_eq!(selftest::roce::through_routers(nics.each_ref(), Some(routes)).verdict, verdict);
    }
}
