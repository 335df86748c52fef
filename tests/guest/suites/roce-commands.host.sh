# shellcheck shell=bash disable=SC2034,SC2154
# shellcheck source=/dev/null
source "$here/suites/commands.host.sh"
emulator_arguments=(--ethernet)

# These fields follow from the settings alone.
values_agree() {
    local field
    for field in path.{dscp,tclass,eth_prio,hop_limit} address.{roce_l3_type,roce_version,vlan_id} vport_context.mtu; do
        grep -qE "^both .*$field stock=([^ ]+) ours=\1\$" "$results/fields" || { echo "$field differs" && return 1; }
    done
}

after_guest() {
    verdict "each field that only one driver sets is explained" \
        compare_commands "$here"/suites/{commands,roce-commands}.txt
    verdict "the same settings give the same values" values_agree
}
