# shellcheck shell=bash disable=SC2154,SC2034
# The kernel turns a dead process's DMA off while its NIC is still at work.
expected_breaches='bus mastering is off|is not mapped'
# QEMU complains of each access to the dead NIC.
qemu_errors=$results/qemu.log

# The guest asks for the death of its second NIC by making a file.
before_guest() {
    (
        while kill -0 "${servers[1]}" && [ ! -e "$results/kill-the-second-nic" ]; do sleep 0.2; done
        sleep 1
        kill -KILL "${servers[1]}" && sleep 1 && touch "$results/the-second-nic-is-dead"
    ) >/dev/null 2>&1 &
}
