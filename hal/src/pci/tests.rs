//! What a guest cannot show, on a mock sysfs with a mock kernel behind it.

use std::os::unix::fs::{MetadataExt, symlink};
use std::{fs, io};

use super::binding::Step;
use super::*;

const A: &str = "0000:3b:00.0";
const B: &str = "0000:3b:00.1";
const DISK: &str = "0000:3c:00.0";

struct Host {
    sysfs: Sysfs,
    _root: tempfile::TempDir,
}

fn at(address: &str) -> PciAddress {
    PciAddress::parse(address).unwrap()
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T, Error>, parts: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

impl Host {
    /// A ConnectX-5 on `mlx5_core` at each of `functions`, in the group beside it.
    fn with(functions: &[(&str, u32)]) -> Self {
        let root = tempfile::tempdir().unwrap();
        let host = Self { sysfs: Sysfs::under(root.path()), _root: root };
        host.load("mlx5_core");
        Step::Remember(host.sysfs.root.join("dev/vfio/vfio"), String::new()).take().unwrap();
        functions.iter().for_each(|&(address, group)| host.plug(address, group, "mlx5_core"));
        host
    }

    fn plug(&self, address: &str, group: u32, driver: &str) {
        let attributes = [("vendor", "0x15b3"), ("device", "0x1017"), ("class", "0x020700")];
        attributes.iter().for_each(|(name, value)| self.set(address, name, value));
        self.set(address, "driver_override", "(null)");
        self.set(address, "reset", "");
        let group = self.sysfs.root.join(format!("sys/kernel/iommu_groups/{group}"));
        fs::create_dir_all(group.join("devices").join(address)).unwrap();
        symlink(group, self.path(address, "iommu_group")).unwrap();
        symlink(self.sysfs.driver_folder(driver), self.path(address, "driver")).unwrap();
    }

    fn load(&self, module: &str) {
        fs::create_dir_all(self.sysfs.driver_folder(module)).unwrap();
        fs::create_dir_all(self.sysfs.root.join("sys/module").join(module)).unwrap();
    }

    fn path(&self, address: &str, name: &str) -> PathBuf {
        self.sysfs.folder(at(address)).join(name)
    }

    fn set(&self, address: &str, name: &str, value: &str) {
        Step::Remember(self.path(address, name), value.into()).take().unwrap();
    }

    fn function(&self, address: &str) -> Function<'_> {
        self.sysfs.function(at(address)).unwrap()
    }

    /// Does what the kernel would, and refuses what it would refuse.
    fn take(&self, step: &Step) -> io::Result<()> {
        let (attribute, address) = match step {
            Step::Load(module) => {
                self.load(module);
                return Ok(());
            }
            Step::Write(attribute, line) if attribute.ends_with("unbind") => (attribute, line),
            Step::Bind(driver, address) => (&driver.join("bind"), &address.to_string()),
            _ => return step.take(),
        };
        let (driver, link) = (attribute.parent().unwrap(), self.path(address, "driver"));
        let forced = text(&self.path(address, "driver_override")).unwrap();
        let fits = driver.ends_with(if ["", "(null)"].contains(&&*forced) {
            "mlx5_core"
        } else {
            &forced
        });
        if attribute.ends_with("unbind") && fs::read_link(&link)? == driver {
            fs::remove_file(link)
        } else if attribute.ends_with("bind") && fits && driver.exists() {
            Step::Remember(self.function(address).group_node().unwrap(), String::new()).take()?;
            symlink(driver, link)
        } else {
            Err(io::Error::from_raw_os_error(libc::ENODEV))
        }
    }

    /// Carries out `plan`, with a kernel that fails the calls for which `fails` holds.
    fn run(&self, plan: Result<Plan, Error>, fails: impl Fn(usize) -> bool) -> Result<(), Error> {
        let mut calls = 0..;
        plan?.carry_out_with(|step| match calls.next().is_some_and(&fails) {
            true => Err(io::Error::other("injected")),
            false => self.take(step),
        })
    }

    fn bind(&self, addresses: &[&str]) -> Result<(), Error> {
        let addresses: Vec<_> = addresses.iter().copied().map(at).collect();
        self.run(Plan::bind(&self.sysfs, &addresses, None, false), |_| false)
    }

    fn unbind(&self, address: &str) -> Result<(), Error> {
        self.run(Plan::unbind(&self.sysfs, &[at(address)], false), |_| false)
    }

    /// Each function's driver and override, and the records that are kept.
    fn state(&self) -> Vec<String> {
        let holder = |function: Function<'_>| {
            let forced = text(&function.path("driver_override")).unwrap().replace("(null)", "");
            format!("{}/{forced}", function.driver().unwrap_or_default())
        };
        let records = names_in(&self.sysfs.root.join("run/tagwire"));
        self.sysfs.functions().into_iter().map(holder).chain(records).collect()
    }
}

#[test]
fn each_missing_step_of_the_set_up_is_named_with_its_remedy() {
    let host = Host::with(&[(A, 7)]);
    let check = || host.sysfs.function(at(A))?.check_set_up();
    assert_says(host.sysfs.function(at(B)), &["no PCI device 0000:3b:00.1", "tagwire list"]);
    assert_says(check(), &["not loaded", "tagwire bind 0000:3b:00.0"]);
    host.load(VFIO_PCI);
    assert_says(check(), &["bound to mlx5_core", "tagwire bind 0000:3b:00.0"]);
    host.bind(&[A]).unwrap();
    check().unwrap();
    assert_eq!(host.sysfs.bound_functions(), [at(A)]);

    fs::remove_file(host.path(A, "iommu_group")).unwrap();
    for (name, value, parts) in [
        ("numa_node", "-1", ["no IOMMU group", "intel_iommu=on"]),
        ("device", "0x1003", ["ConnectX-3", "ConnectX-5 or later"]),
        ("vendor", "0x8086", ["not a ConnectX", "tagwire list"]),
    ] {
        host.set(A, name, value);
        assert_says(check(), &parts);
        assert_says(host.bind(&[A]), &parts);
    }
}

#[test]
fn a_function_that_can_be_opened_is_offered_before_one_that_cannot() {
    let host = Host::with(&[(A, 7), (B, 8)]);
    host.bind(&[A, B]).unwrap();
    assert_eq!(host.sysfs.bound_functions(), [at(A), at(B)]);
    host.set(A, "enable", "1");
    assert_eq!(host.sysfs.bound_functions(), [at(B), at(A)]);

    fs::remove_file(host.function(B).group_node().unwrap()).unwrap();
    assert_eq!(host.sysfs.bound_functions(), [at(A)]);
    fs::remove_file(host.function(A).group_node().unwrap()).unwrap();
    assert_eq!(host.sysfs.bound_functions(), [at(B), at(A)]);
    assert_says(host.function(B).check_set_up(), &["missing from /dev", "--device /dev/vfio/8"]);
}

#[test]
fn a_function_is_described_as_sysfs_has_it() {
    let host = Host::with(&[(A, 7), (B, 8)]);
    for (address, name, value) in [
        (A, "numa_node", "-1"),
        (A, "device", "0x1099"),
        (A, "infiniband/mlx5_0/ports/1/link_layer", "InfiniBand"),
        (A, "infiniband/mlx5_0/ports/1/state", "2: INIT"),
        (B, "numa_node", "1"),
        (B, "device", "0x101c"),
        (B, "class", "0x020000"),
        (B, "physfn", ""),
    ] {
        host.set(address, name, value);
    }
    let facts = |f: Function<'_>| (f.model(), f.numa_node(), f.is_ethernet(), f.kernel_port());
    let port = KernelPort { ethernet: false, state: 2 };
    assert_eq!(facts(host.function(A)), ("15b3:1099".into(), None, false, Some(port)));
    assert_eq!(facts(host.function(B)), ("ConnectX-6 VF".into(), Some(1), true, None));
}

#[test]
fn an_unviable_group_names_each_blocker_and_a_cure_that_works() {
    let host = Host::with(&[(A, 7), (B, 7)]);
    for (address, driver) in [(DISK, "nvme"), ("0000:3a:00.0", "pcieport")] {
        host.plug(address, 7, driver);
        host.set(address, "vendor", "0x8086");
    }
    let refusal = [
        "(0000:3b:00.1 with mlx5_core, 0000:3c:00.0 with nvme)",
        "0000:3c:00.0/driver/unbind && sudo tagwire bind 0000:3b:00.0 0000:3b:00.1`",
    ];
    assert_says(Plan::bind(&host.sysfs, &[at(A)], None, true), &refusal);
    assert_says(host.function(A).check_group(), &refusal);
    assert_says(host.bind(&[A, B]), &["(0000:3c:00.0 with nvme)"]);
    assert_eq!(host.state(), ["mlx5_core/"; 2]);

    fs::remove_file(host.path(DISK, "driver")).unwrap();
    host.bind(&[A, B, A]).unwrap();
    host.function(A).check_set_up().unwrap();

    host.set(B, "enable", "1");
    assert_says(host.function(A).check_free(), &["fuser /dev/vfio/7", "of its own"]);
    assert_says(host.unbind(A), &["fuser /dev/vfio/7", "--force"]);
}

#[test]
fn a_function_that_the_host_uses_is_refused_unless_forced() {
    for (name, value, reason) in [
        ("net/ib0/flags", "0x1003", "ib0 is up"),
        ("net/ib0/upper_bond0", "", "ib0 is under bond0"),
        ("net/eth2/upper_eth2.100", "", "eth2 is under eth2.100"),
        ("sriov_numvfs", "4", "4 virtual functions"),
        ("infiniband_mad/umad0", "", "process 42 (opensm) has /dev/infiniband/umad0 open"),
    ] {
        let host = Host::with(&[(A, 7), (B, 8)]);
        Step::Remember(host.sysfs.root.join("proc/42/comm"), "opensm".into()).take().unwrap();
        fs::create_dir(host.sysfs.root.join("proc/42/fd")).unwrap();
        symlink("/dev/infiniband/umad0", host.sysfs.root.join("proc/42/fd/3")).unwrap();
        host.set(A, "net/ib1/flags", "0x1002");
        host.set(A, "infiniband_mad/umad1", "");
        assert_eq!(host.function(A).uses(), [""; 0]);

        host.set(A, name, value);
        assert_says(host.bind(&[B, A]), &[reason, "--force"]);
        assert_eq!(host.state(), ["mlx5_core/"; 2]);
        host.run(Plan::bind(&host.sysfs, &[at(A)], None, true), |_| false).unwrap();
        assert!(host.function(A).is_bound());
    }
    let host = Host::with(&[(A, 7)]);
    fs::create_dir(host.path(A, "net")).unwrap();
    assert_says(host.bind(&[A]), &["another network namespace"]);
}

#[test]
fn unbind_goes_back_to_whatever_was_there() {
    for (driver, forced) in [("mlx5_core", "(null)"), ("pci-stub", "pci-stub"), ("", "(null)")] {
        let host = Host::with(&[]);
        host.plug(A, 7, driver);
        host.set(A, "driver_override", forced);
        if driver.is_empty() {
            fs::remove_file(host.path(A, "driver")).unwrap();
        }
        let before = host.state();
        for _ in 0..2 {
            host.bind(&[A]).unwrap();
            assert_eq!(host.state(), ["vfio-pci/vfio-pci", A]);
        }
        for _ in 0..2 {
            host.unbind(A).unwrap();
            assert_eq!(host.state(), before);
        }
    }
}

#[test]
fn a_function_is_reset_before_its_old_driver_gets_it_if_it_can_be() {
    let host = Host::with(&[(A, 7), (B, 8)]);
    fs::remove_file(host.path(B, "reset")).unwrap();
    host.bind(&[A, B]).unwrap();
    let steps = Plan::unbind(&host.sysfs, &[at(A)], false).unwrap().steps();
    let files: Vec<_> = steps.iter().filter_map(|step| step.rsplit('/').next()).collect();
    assert_eq!(files, ["unbind", "reset", "driver_override", "bind", A]);
    host.unbind(B).unwrap();
}

#[test]
fn a_function_that_was_bound_by_hand_goes_to_the_kernels_driver() {
    let host = Host::with(&[]);
    host.plug(A, 7, VFIO_PCI);
    host.set(A, "driver_override", VFIO_PCI);
    fs::remove_dir(host.sysfs.driver_folder("mlx5_core")).unwrap();
    host.unbind(A).unwrap();
    assert_eq!(host.state(), ["mlx5_core/"]);
}

#[test]
fn a_failure_at_any_step_restores_the_old_state() {
    for binding in [true, false] {
        for failing in 0.. {
            let host = Host::with(&[(A, 7), (B, 8)]);
            let (both, me) = ([at(A), at(B)], host.sysfs.root.metadata().unwrap().uid());
            let plan = if binding {
                Plan::bind(&host.sysfs, &both, Some(me), false)
            } else {
                host.bind(&[A, B]).unwrap();
                Plan::unbind(&host.sysfs, &both, false)
            };
            let before = host.state();
            let outcome = host.run(plan, |call| call == failing);
            if outcome.is_ok() {
                assert_eq!(failing, if binding { 12 } else { 10 });
                break;
            }
            assert_says(outcome, &["injected", "as it was"]);
            assert_eq!(host.state(), before, "step {failing}");
        }
    }
}

#[test]
fn a_function_that_was_left_with_no_driver_can_still_go_either_way() {
    for (failing, binds_again) in [(4, false), (4, true), (5, false), (5, true)] {
        let host = Host::with(&[(A, 7)]);
        let outcome =
            host.run(Plan::bind(&host.sysfs, &[at(A)], None, false), |call| call >= failing);
        assert_says(outcome, &["so did going back", "mlx5_core/bind"]);
        assert_eq!(host.function(A).driver(), None);
        if binds_again {
            host.bind(&[A]).unwrap();
        }
        host.unbind(A).unwrap();
        assert_eq!(host.state(), ["mlx5_core/"]);
    }
}
