#!/usr/bin/env bash
# Usage: run.sh TAGWIRE [SUITE...]
#
# Runs the named suites, or all but survey, versus-ucx and roce-*, against that tagwire program. Each
# gets two fresh emulated NICs and a fresh QEMU guest. docs/how-to/testing.md says how to add one.
set -euo pipefail

tagwire=$(realpath "$1")
here=$(dirname "$(realpath "$0")")
root=$("$here/build-root.sh")
libraries=$root/usr/lib/x86_64-linux-gnu
work=$(mktemp -d)
if [ -n "${TAGWIRE_GUEST_KEEP:-}" ]; then echo "keeping $work"; else trap 'rm -rf "$work"' EXIT; fi

verdict() { # NAME COMMAND...
    if "${@:2}"; then echo "ok: $suite: $1"; else echo "FAILED: $suite: $1"; fi
}

# Builds a C program for the guest, against the guest's own verbs libraries.
build_c() { # SOURCE [GCC_ARGUMENT...]
    gcc -O2 -Wall -Wextra -Werror -idirafter "$root/usr/include" -o "$programs/$(basename "$1" .c)" "$@" \
        "$libraries"/lib{mlx5,ibverbs}.so -Wl,--allow-shlib-undefined
}

# Builds an MPI program for the guest, whose Open MPI has the same ABI as the host's.
build_mpi() { # SOURCE
    command -v mpicc >/dev/null || { apt-get update && apt-get install -y openmpi-bin libopenmpi-dev; }
    mpicc -O2 -Wall -Wextra -Werror -o "$programs/$(basename "$1" .c)" "$1"
}

# Builds one of a package's examples for the guest.
build_example() { # PACKAGE EXAMPLE
    cargo build --quiet --release --package "$1" --example "$2"
    cp "${CARGO_TARGET_DIR:-$here/../../target}/release/examples/$2" "$programs/"
}

make_initrd() {
    mkdir -p "$work"/initrd/{bin,root}
    cp "$root/usr/bin/busybox" "$work/initrd/bin/"
    cp "$here/init" "$work/initrd/"
    for module in netfs 9pnet 9pnet_virtio 9p; do
        find "$root/usr/lib/modules" -name "$module.ko.xz" -exec xzcat {} + >"$work/initrd/$module.ko"
    done
    (cd "$work/initrd" && find . | bin/busybox cpio -o -H newc 2>/dev/null) >"$work/initrd.cpio"
}

# QEMU runs under the root folder's own loader, so the host's libraries do not matter.
boot() {
    local nics=()
    for nic in 0 1; do
        nics+=(-device "pcie-root-port,id=port$nic,chassis=$((nic + 1))"
            -device "$(printf '{"driver":"vfio-user-pci","bus":"%s","x-msg-timeout":60000,"socket":%s}' \
                "port$nic" "{\"type\":\"unix\",\"path\":\"$run/nic$nic\"}")")
    done
    QEMU_MODULE_DIR=$libraries/qemu "${within[@]}" timeout --foreground 1800 "$libraries/ld-linux-x86-64.so.2" \
        --library-path "$libraries" "$root/usr/bin/qemu-system-x86_64" \
        -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" \
        -accel tcg -cpu max -smp 2 -m 1G -nodefaults -nic none -display none -serial stdio -no-reboot \
        -object memory-backend-memfd,id=ram,size=1G,share=on -machine q35,memory-backend=ram \
        -device intel-iommu,intremap=on,caching-mode=on "${nics[@]}" "${qemu_arguments[@]}" \
        -virtfs "local,mount_tag=root,path=$root,security_model=none,readonly=on,multidevs=remap" \
        -virtfs "local,mount_tag=suite,path=$programs,security_model=none,readonly=on" \
        -virtfs "local,mount_tag=results,path=$results,security_model=none" \
        -kernel "$root/boot/vmlinuz" -initrd "$work/initrd.cpio" \
        -append "console=ttyS0 quiet panic=-1 no_timer_check nosoftlockup intel_iommu=on" </dev/null
}

# In an argument, NIC stands for each NIC's name.
start_nics() {
    servers=()
    trap 'kill "${servers[@]}"' EXIT
    for nic in 0 1; do
        TAGWIRE_LOG=$emulator_log "${within[@]}" "$tagwire" emulate --socket "$run/nic$nic" "${emulator_arguments[@]//NIC/nic$nic}" \
            >"$results/nic$nic.log" 2>&1 &
        servers+=($!)
        for _ in $(seq 600); do [ -S "$run/nic$nic" ] || sleep 0.1; done
    done
}

no_rule_was_broken() {
    ! grep -h -e 'broke a rule' -e 'not emulated' -e panicked "$results"/nic?.log | grep -vE -- "$expected_breaches"
}

# Call this in a subshell, so that one suite's settings do not reach the next.
run_suite() {
    run=$work/$suite programs=$work/$suite/programs results=$work/$suite/results
    mkdir -p "$programs" "$results"
    cp "$tagwire" "$programs/tagwire"

    emulator_arguments=() emulator_log=${TAGWIRE_LOG:-warn} qemu_arguments=() expected_breaches='^$' qemu_errors=/dev/stdout
    within=()
    # shellcheck disable=SC2317 # a suite's host file may replace it
    after_guest() { :; }
    # shellcheck disable=SC2317
    before_guest() { :; }
    # shellcheck source=/dev/null
    [ ! -f "$here/suites/$suite.host.sh" ] || source "$here/suites/$suite.host.sh"
    [ -f "$here/suites/$suite.sh" ] || return 0

    {
        echo "SUITE=$suite"
        cat "$here/helpers.sh" "$here/suites/$suite.sh"
        echo 'passes "the kernel has no complaint" "^none$" kernel_complaints; touch /media/finished'
    } >"$programs/suite.sh"
    start_nics
    before_guest
    boot 2>"$qemu_errors" | sed --unbuffered -e 's/\r//' -e '/Could not enable error recovery/d' -e '/^$/d' || true

    # QEMU's exit status says nothing of the cases.
    verdict "the guest ran to the end" test -e "$results/finished"
    verdict "no driver broke a rule of the NIC" no_rule_was_broken
    after_guest
}

suites=("${@:2}")
[ ${#suites[@]} != 0 ] ||
    mapfile -t suites < <(basename -a "$here"/suites/*.sh | cut -d. -f1 | sort -u | grep -vx -e survey -e versus-ucx -e 'roce-.*')
for suite in "${suites[@]}"; do
    if [ ! -f "$here/suites/$suite.sh" ] && [ ! -f "$here/suites/$suite.host.sh" ]; then
        echo "there is no suite '$suite': see $here/suites" >&2
        exit 2
    fi
done

make_initrd
for suite in "${suites[@]}"; do
    began=$SECONDS
    # Under `if` or `||`, bash would ignore the failures within the suite.
    set +e
    (set -e && run_suite) 2>&1 | tee -a "$work/log"
    [ "${PIPESTATUS[0]}" = 0 ] || echo "FAILED: $suite: it could not be run" | tee -a "$work/log"
    set -e
    echo "$suite took $((SECONDS - began)) s"
done

failed=$(grep -c 'FAILED: ' "$work/log" || true)
echo "$(grep -c '^ok: ' "$work/log") passed, $failed failed"
[ "$failed" = 0 ]
