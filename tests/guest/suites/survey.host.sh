# shellcheck shell=bash disable=SC2034
# The tests ask for what is not emulated, such as SEND with invalidation, use bad keys, and shrink a queue too far.
expected_breaches='not emulated|key 0x|its completions would not fit|opcode cannot be 0x1$'
