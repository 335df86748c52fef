#!/usr/bin/env bash
# Usage: conda.sh openmpi | mpich FOLDER
#
# Installs version 5 of that MPI from conda-forge, unless FOLDER has it already.
set -euo pipefail

# An installation that was cut short has no mark, and is made again.
mark=$2/conda-meta/complete
[ ! -e "$mark" ] || exit 0
command -v micromamba >/dev/null ||
    { echo "installing $1 5 needs micromamba; put it on the PATH" >&2 && exit 1; }
micromamba create --quiet --yes --prefix "$2" --override-channels --channel conda-forge "$1=5" libfabric=2 ucx
touch "$mark"
