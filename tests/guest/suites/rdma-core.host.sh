# shellcheck shell=bash disable=SC2034
# test_mkey_list_bad_flow sends more than its key has.
expected_breaches='does not cover the bytes'
