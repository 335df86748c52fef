# shellcheck shell=bash disable=SC2034,SC2154
build_mpi "$here/suites/append_race.c"
emulator_log=info
