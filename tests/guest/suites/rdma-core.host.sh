# shellcheck shell=bash disable=SC2034
# test_mkey_list_bad_flow sends more than its key has, and test_atomic_invalid_lkey names none.
expected_breaches='does not cover the bytes|a READ of queue pair .* does not exist'
