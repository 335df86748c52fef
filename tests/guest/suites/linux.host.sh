# shellcheck shell=bash disable=SC2034
# The suite asks for a UC queue pair on purpose.
expected_breaches='a queue pair of this type'
