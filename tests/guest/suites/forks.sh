# shellcheck shell=bash disable=SC2154
# Programs that fork and take signals while they have a function open through vfio-pci.
load_vfio
bind_to vfio-pci "$first" "$second"

# Succeeds if the case does, and its endpoints were on so many of the two functions and on nothing else.
on_functions() ( # COUNT CASE
    set -o pipefail
    TAGWIRE_DEVICE=auto TAGWIRE_STATS=1 FI_PROVIDER_PATH=/mnt FI_PROVIDER=tagwire fi_checks "$2" 2>&1 | tee /tmp/case.log &&
        grep -o '{"matched_hardware"[^}]*}' /tmp/case.log |
        jq --slurp --exit-status "map(.device) | unique | length == $1 and . - [\"$first\", \"$second\"] == []"
)

passes "a blocked signal is left to the program" result=ok on_functions 1 signal_left_to_program
passes "a child opens the other function" result=ok on_functions 2 open_after_fork
passes "a child closes what it inherited" result=ok on_functions 1 closing_inherited_objects_does_nothing_to_the_parent
passes "a killed peer is dead though its child lives" result=ok on_functions 1 a_killed_peer_is_dead_though_its_child_lives
