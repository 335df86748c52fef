# shellcheck shell=bash disable=SC2034,SC2154
build_mpi "$here/suites/append_race.c"
emulator_log=info
# UCX asks for the second group of capabilities without looking whether there is one.
expected_breaches='this group of capabilities, so QUERY_HCA_CAP'
