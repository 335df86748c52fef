# shellcheck shell=bash disable=SC2154
# The driver's process, and then the NIC, die in the middle of DMA.
load_vfio
bind_to vfio-pci "$first" "$second"

# The two sides swap one line over TCP in each round.
rounds_have_passed() { ss -Htin state established '( dport = :7000 )' | grep -qE 'data_segs_in:([4-9]|[0-9]{2})'; }

# Starts an exchange that would go on for hours, and returns once it is under way.
start_traffic() {
    tagwire exchange --messages 1000000 --device "$first" --listen 127.0.0.1:7000 >/tmp/listener 2>&1 &
    listener=$!
    tagwire exchange --messages 1000000 --device "$second" --connect 127.0.0.1:7000 >/tmp/connector 2>&1 &
    connector=$!
    eventually rounds_have_passed
}

kill_a_driver() { # DELAY
    start_traffic
    sleep "$1"
    kill -KILL "$connector" || return 2
    wait "$connector"
    wait "$listener"
    echo "the survivor's status is $?"
}

kill_the_nic() {
    start_traffic
    # QEMU aborts if its server dies with a request unanswered, so the driver keeps still meanwhile.
    kill -STOP "$connector"
    touch /media/kill-the-second-nic
    eventually test -e /media/the-second-nic-is-dead
    kill -CONT "$connector"
    wait "$listener"
    [ $? = 1 ] || return 2
    # The process cannot end yet: as it closes the device, the kernel waits a minute for a reset.
    eventually grep -q 'could not reset' /tmp/connector
    cat /tmp/connector
}

exchange() { timeout 300 tagwire exchange --json --messages 50 --device "$first" --peer-device "$second"; }

for delay in 0 0.3; do
    passes "a driver is killed during DMA, and its peer fails" "status is 1$" kill_a_driver "$delay"
    passes "the device opens and works again" '"errors":0' exchange
done

passes "the NIC is killed, and the driver reports its loss" 'vanished from the PCI bus' kill_the_nic
passes "the other device still works" '"port_state":"ACTIVE"' tagwire info --json "$first"
