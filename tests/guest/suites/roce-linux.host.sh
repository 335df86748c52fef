# shellcheck shell=bash disable=SC2034
emulator_arguments=(--ethernet)
