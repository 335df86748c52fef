# shellcheck shell=bash disable=SC2034
# A second function beside the second NIC, with no ACS, shares its IOMMU group.
qemu_arguments=(-global vfio-user-pci.multifunction=on -device "virtio-rng-pci,bus=port1,addr=0.1")
# Many desktop IOMMUs have this few bits, which a process's addresses do not fit.
qemu_arguments+=(-global intel-iommu.aw-bits=39)
# selftest overflows listed buffers on purpose.
expected_breaches='the buffer is shorter than the message'
