//! Firmware that takes its time, however the driver waits for it.

use std::sync::Arc;
use std::time::Duration;

use tagwire_emulator::{Config, EmulatedDevice, Simulation};
use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::codes::opcode;
use tagwire_ring::command::{Entry, INLINE, Message};
use tagwire_ring::ifc::{initial_seg, nop_in};

const LENGTH: Duration = Duration::from_millis(20);

fn slow() -> Config {
    let mut config = Config::default();
    config.faults = "slow-command=100%/20ms".parse().unwrap();
    config
}

/// Gives one command, calls `wait` until its entry comes back, and says how long that took.
fn time_a_command(device: EmulatedDevice, wait: fn(&EmulatedDevice)) -> Duration {
    let device = Arc::new(device);
    let queue = DmaBuffer::new(&device, 4096).unwrap();
    device.write32(initial_seg::CMDQ_PHY_ADDR_63_32.register(), (queue.iova() >> 32) as u32);
    device.write32(initial_seg::CMDQ_PHY_ADDR_31_12.register(), queue.iova() as u32);
    let output = Message { len: INLINE as u32, ..Message::default() };
    let mut input = output;
    nop_in::OPCODE.set(&mut input.inline, opcode::ENABLE_HCA);
    queue.span().store(0, &Entry { input, output, device_owns: true, ..Entry::default() }.encode());

    let start = device.now();
    device.write32(initial_seg::COMMAND_DOORBELL_VECTOR.register(), 1);
    while Entry::parse(&queue.span().load(0)).unwrap().device_owns {
        assert!(device.now() - start < Duration::from_secs(10), "the command never ends");
        wait(&device);
    }
    assert_eq!(device.inspector().audit().breaches, 0);
    device.now() - start
}

const WAITS: [fn(&EmulatedDevice); 3] = [
    |device| _ = device.idle(),
    |device| device.pause(Duration::from_micros(100)),
    |device| device.wait_interrupt(Duration::from_micros(100)),
];

#[test]
fn on_a_stepped_nic_a_slow_command_takes_its_length() {
    for wait in WAITS {
        let time = time_a_command(Simulation::new(1).add_nic(slow()).unwrap(), wait);
        assert!((LENGTH..LENGTH + Duration::from_millis(1)).contains(&time), "{time:?}");
    }
}

#[test]
fn a_free_running_nic_ends_a_slow_command_for_a_poller_and_for_a_sleeper() {
    // The last is one long sleep, after which nothing else would run the NIC.
    let sleep: fn(&EmulatedDevice) = |device| device.wait_interrupt(50 * LENGTH);
    for wait in WAITS.into_iter().chain([sleep]) {
        let time = time_a_command(EmulatedDevice::new(slow()).unwrap(), wait);
        assert!(time >= LENGTH / 2 && time < 100 * LENGTH, "{time:?}");
    }
}
