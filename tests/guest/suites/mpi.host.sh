# shellcheck shell=bash disable=SC2154
# The guest's Open MPI 5 runs what the host's Open MPI built.
cp "$(dirname "$tagwire")"/{libtagwire_fi.so,mpi_checks} "$programs/"
