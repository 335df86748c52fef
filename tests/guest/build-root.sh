#!/usr/bin/env bash
# Builds the folder that holds QEMU, the guest's kernel and programs, and the
# outside headers, all from Debian's packages. Prints its path.
#
# The folder is cached under a name derived from this script, so it is built
# once for each recipe. Building needs root.
set -euo pipefail

mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian}
cache=${TAGWIRE_GUEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tagwire}
root=$cache/guest-$(sha256sum <"$0" | cut -c1-12)

packages=(busybox-static kmod pciutils iproute2 procps strace jq
    rdma-core ibverbs-providers ibverbs-utils libibverbs-dev infiniband-diags perftest ucx-utils
    python3-pyverbs python3-scapy openmpi-bin libfabric1 libfabric-bin)

if [ ! -d "$root" ]; then
    if [ "$(id -u)" != 0 ]; then
        echo "building the guest needs root: run 'sudo make guest-test'" >&2
        exit 1
    fi
    mkdir -p "$cache"
    exec 9>"$root.lock"
    flock 9
fi

# Another run may have built it while this one waited for the lock.
if [ ! -d "$root" ]; then
    rm -rf "$root.partial"
    {
        apt-get update
        apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends mmdebstrap gcc libc6-dev xz-utils
        # The kernel is unpacked, not installed, which spares initramfs-tools.
        # shellcheck disable=SC2016 # the hooks are expanded by mmdebstrap's shell
        mmdebstrap --variant=apt --skip=chroot/mount \
            --dpkgopt='path-exclude=/usr/share/doc/*' \
            --dpkgopt='path-exclude=/usr/share/man/*' \
            --dpkgopt='path-exclude=/usr/share/locale/*' \
            --dpkgopt='path-include=/usr/share/doc/rdma-core/*' \
            --include="${packages[*]}" \
            --customize-hook='chroot "$1" sh -ec "
                mkdir /opt/rdma-core
                mv /usr/share/doc/rdma-core/tests /opt/rdma-core/
                gunzip -r /opt/rdma-core
                python3 -m compileall -q /opt/rdma-core"' \
            --customize-hook='chroot "$1" apt-get install -y --no-install-recommends -t trixie-backports qemu-system-x86' \
            --customize-hook='chroot "$1" sh -ec "
                cd /tmp
                image=\$(apt-cache depends linux-image-amd64/trixie | awk \"/Depends:/{print \\\$2}\")
                version=\${image#linux-image-}
                apt-get download \$image linux-headers-\${version%-amd64}-common
                for deb in *.deb; do dpkg-deb -x \$deb /tmp/kernel; done
                mv kernel/boot/vmlinuz-* /boot/vmlinuz
                mv kernel/usr/lib/modules /usr/lib/
                mkdir -p /usr/src/linux/include/linux
                mv kernel/usr/src/*-common/include/linux/mlx5 /usr/src/linux/include/linux/
                mv kernel/usr/src/*-common/include/rdma/ib_*.h /usr/src/linux/include/
                depmod \$version
                apt-get source --download-only --tar-only rdma-core/trixie"' \
            --customize-hook='mkdir "$1/usr/src/rdma-core" &&
                tar -xf "$1"/tmp/rdma-core_*.orig.tar.gz -C "$1/usr/src/rdma-core" --strip-components=3 \
                    --wildcards "*/providers/mlx5/*.h" "*/providers/mlx5/*.c" &&
                rm -r "$1"/tmp/*' \
            trixie "$root.partial" "deb $mirror trixie main" "deb-src $mirror trixie main" \
            "deb $mirror trixie-backports main"
    } >&2
    mv "$root.partial" "$root"
fi
echo "$root"
