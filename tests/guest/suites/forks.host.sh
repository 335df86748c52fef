# shellcheck shell=bash disable=SC2154
cp "$(dirname "$tagwire")/libtagwire_fi.so" "$programs/"
gcc -std=c11 -O2 -Wall -Wextra -Werror -pthread "$here"/../mpi/fi_checks/*.c -lfabric -o "$programs/fi_checks"
