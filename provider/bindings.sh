#!/usr/bin/env bash
# Writes src/sys.rs from the headers of libfabric 1.17, the oldest that the provider loads in.
# It needs bindgen and rustfmt.
set -euo pipefail
cd "$(dirname "$0")"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
printf '#include <rdma/%s.h>\n' fabric fi_atomic fi_cm fi_rma fi_tagged providers/fi_prov >"$work/all.h"

{
    echo "//! libfabric's ABI, as bindings.sh generates it from the headers of version 1.17."
    echo
    echo '#![allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::type_complexity)]'
    echo
    echo 'use std::ffi::*;'
    echo
    # bindgen types a constant by its value. Errors and modes are ints, and flags have 64 bits.
    bindgen "$work/all.h" --disable-header-comment --no-layout-tests --no-doc-comments \
        --no-derive-debug --no-prepend-enum-name --size_t-is-usize --ctypes-prefix CTYPES \
        --allowlist-function 'fi_(version|dupinfo|freeinfo|strerror|param_define)' \
        --allowlist-type 'fi_(provider|alias|cq_tagged_entry|mr_(mode|raw_attr|map_raw))' \
        --allowlist-var 'FI_.*' |
        sed -E -e 's/CTYPES:://g; s/::std::option:://g; s/^(pub type ssize_t =).*/\1 isize;/' \
            -e 's/^extern "C"/unsafe extern "C"/' \
            -e '/^pub type _bindgen_ty/d; s/: _bindgen_ty_[0-9]+ =/: c_int =/' \
            -e '/const FI_(EP_|EVENT)/! s/^(pub const FI_(E|MR_)[A-Z0-9_]*): u32/\1: c_int/' \
            -e 's/^(pub const [A-Z0-9_]*): u32/\1: u64/'
} | rustfmt --edition 2024 >src/sys.rs
