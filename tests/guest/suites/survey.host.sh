# shellcheck shell=bash disable=SC2034
# The tests ask for what is not emulated, use bad keys, and shrink a queue too far.
expected_breaches='not emulated|key 0x|its completions would not fit'
