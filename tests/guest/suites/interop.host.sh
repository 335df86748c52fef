# shellcheck shell=bash disable=SC2154
build_c "$here/suites/verbs_peer.c"
build_example tagwire-cli interop
