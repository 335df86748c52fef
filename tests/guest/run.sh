#!/usr/bin/env bash
# The guest suite: the layouts against outside headers, then the driver on the
# kernel's vfio-pci, in a QEMU guest with two emulated NICs behind an IOMMU.
# The argument is the tagwire program to test.
set -euo pipefail

tagwire=$(realpath "$1")
here=$(dirname "$(realpath "$0")")
root=$("$here/build-root.sh")
work=$(mktemp -d)
servers=()
trap '[ ${#servers[@]} = 0 ] || kill "${servers[@]}"; rm -rf "$work"' EXIT

verdict() { # NAME COMMAND...
    if "${@:2}"; then echo "ok: $1"; else echo "FAILED: $1"; fi | tee -a "$work/log"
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
    local libraries=$root/usr/lib/x86_64-linux-gnu nics=()
    for nic in 0 1; do
        nics+=(-device "pcie-root-port,id=port$nic,chassis=$((nic + 1))"
            -device "$(printf '{"driver":"vfio-user-pci","bus":"%s","x-msg-timeout":60000,"socket":%s}' \
                "port$nic" "{\"type\":\"unix\",\"path\":\"$work/nic$nic\"}")")
    done
    QEMU_MODULE_DIR=$libraries/qemu timeout 900 "$libraries/ld-linux-x86-64.so.2" \
        --library-path "$libraries" "$root/usr/bin/qemu-system-x86_64" \
        -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" \
        -accel tcg -cpu max -smp 2 -m 1G -nodefaults -nic none -display none -serial stdio -no-reboot \
        -object memory-backend-memfd,id=ram,size=1G,share=on -machine q35,memory-backend=ram \
        -device intel-iommu,intremap=on,caching-mode=on "${nics[@]}" \
        -virtfs "local,mount_tag=root,path=$root,security_model=none,readonly=on,multidevs=remap" \
        -virtfs "local,mount_tag=suite,path=$work/suite,security_model=none,readonly=on" \
        -kernel "$root/boot/vmlinuz" -initrd "$work/initrd.cpio" \
        -append "console=ttyS0 quiet panic=-1 no_timer_check intel_iommu=on" </dev/null
}

no_rule_was_broken() { ! grep -H -e 'broke a rule' -e panicked "$work"/nic?.log; }

verdict "layouts agree with Linux's and rdma-core's headers" "$here/abi.sh" "$root"

make_initrd
install -D -m 755 -t "$work/suite" "$tagwire" "$here/cases.sh"
for nic in 0 1; do
    "$tagwire" emulate --socket "$work/nic$nic" >"$work/nic$nic.log" 2>&1 &
    servers+=($!)
    for _ in $(seq 300); do [ -S "$work/nic$nic" ] || sleep 0.1; done
done
boot 2>&1 | sed --unbuffered 's/\r//' | tee -a "$work/log" || true

# QEMU's exit status says nothing of the cases, so every one must have reported.
verdict "the guest ran every case" \
    test "$(grep -cE '^(ok|FAILED): guest: ' "$work/log")" = "$(grep -cE '^(passes|fails) ' "$here/cases.sh")"
verdict "the driver broke none of the NIC's rules" no_rule_was_broken

failed=$(grep -c '^FAILED: ' "$work/log" || true)
echo "$(grep -c '^ok: ' "$work/log") passed, $failed failed"
[ "$failed" = 0 ]
