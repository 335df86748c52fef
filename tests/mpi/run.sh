#!/usr/bin/env bash
# Usage: run.sh PREFIX [debian | mpich | openmpi]
#
# Runs libfabric and MPI programs on the tagwire that is installed in PREFIX, on
# emulated NICs, with each offload policy. The MPI is Debian's Open MPI, or
# conda-forge's MPICH 5 or Open MPI 5. What it fetches is kept beside PREFIX.
set -euo pipefail

prefix=$(realpath "$1")
flavour=${2:-debian}
here=$(dirname "$(realpath "$0")")
cache=$(dirname "$prefix")
mpi4py=4.1.2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

export TAGWIRE_DEVICE=emu TAGWIRE_STATS=1 PROBE_TIMEOUT=240
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_btl_tcp_if_include=lo

install_packages() {
    local packages=(gcc jq libfabric-bin libfabric-dev libopenmpi-dev netpipe-openmpi openmpi-bin python3-venv)
    dpkg --status "${packages[@]}" >/dev/null 2>&1 ||
        { apt-get update && apt-get -o DPkg::Lock::Timeout=600 install -y "${packages[@]}"; }

    python=$cache/mpi4py-$mpi4py/bin/python
    mpi4py_tests=$cache/mpi4py-$mpi4py/test
    if [ ! -d "$mpi4py_tests" ]; then
        python3 -m venv --clear "$cache/mpi4py-$mpi4py"
        "$python" -m pip install --quiet "mpi4py==$mpi4py"
        # The tests are only in the source archive.
        "$python" -m pip download --quiet --no-deps --no-binary mpi4py "mpi4py==$mpi4py"
        tar -xf "mpi4py-$mpi4py.tar.gz"
        mv "mpi4py-$mpi4py/test" "$mpi4py_tests"
    fi
}

build_programs() {
    local cc=(cc -std=c11 -O2 -Wall -Wextra -Werror -pthread) mpi=()
    if [ "$flavour" = debian ]; then
        launcher=mpirun.openmpi
        read -ra mpi < <(mpicc.openmpi --showme:compile | tr '\n' ' ' && mpicc.openmpi --showme:link)
    else
        local conda=$cache/$flavour
        [ -x "$conda/bin/mpiexec" ] ||
            micromamba create --quiet --yes --prefix "$conda" --channel conda-forge "$flavour=5" libfabric=2
        launcher=$conda/bin/mpiexec
        mpi=(-I "$conda/include" -L "$conda/lib" -lmpi -Xlinker -rpath-link="$conda/lib")
        # conda-forge's libfabric has no headers, so programs are built with Debian's and run with it.
        libraries=$conda/lib
        export MPI4PY_LIBMPI=$conda/lib/libmpi.so
    fi
    "${cc[@]}" "$here/fi_probe.c" -lfabric -o fi_probe
    "${cc[@]}" "$here"/fi_checks/*.c -lfabric -o fi_checks
    for program in mpi_probe mpi_checks; do "${cc[@]}" "$here/$program.c" "${mpi[@]}" -o $program; done
}

run() { timeout --kill-after 10 300 "$prefix/bin/tagwire" run -- env "LD_LIBRARY_PATH=${libraries:-}" "$@"; }

passed=0 failed=0
check() { # NAME COMMAND...
    local began=$SECONDS
    if "${@:2}" >log 2>&1 </dev/null; then
        echo "ok: $1 ($((SECONDS - began)) s)"
        grep -a most_mib_per_rank log | sed 's/^/    /' || true
        passed=$((passed + 1))
    else
        echo "FAILED: $1"
        tail -n 40 log | cut -c-300 | sed 's/^/    /'
        failed=$((failed + 1))
    fi
}

# These three look at what the command of the current check has printed.
printed() { grep -aqE -- "$1" log; }
all_ok() { printed 'result=ok$' && ! grep -a result= log | grep -av 'result=ok$'; }
counters() { grep -ao '{"matched_hardware"[^}]*}' log | jq --slurp --exit-status "$1"; }

# Each of so many processes has sent and received through tagwire, under the policy in force.
went_through() { # PROCESSES
    local sent='.sent_eager + .sent_rendezvous + .sent_announced' received='.matched_hardware + .matched_software'
    counters "length == $1 and all($sent > 0 and $received > 0)" &&
        { [ "$TAGWIRE_OFFLOAD" != off ] || counters 'all(.matched_hardware == 0)'; }
}

job() { run "$launcher" -n "$@" && went_through "$1"; }
fi_case() { run "$@" && all_ok; }
mpi_case() { job "$@" && all_ok; }

preposted() {
    mpi_case 2 ./mpi_checks preposted &&
        { [ "$TAGWIRE_OFFLOAD" = off ] || counters 'all(.matched_hardware > 0)'; }
}

mpi4py_suite() {
    job 2 "$python" "$mpi4py_tests/main.py" -q test_p2p_buf test_p2p_buf_matched test_p2p_obj_matched &&
        printed 'Ran 73 tests'
}

netpipe() { job 2 NPopenmpi -i -u 4194304 && printed 'Integrity check passed' && ! printed 'check failed'; }

pingpong() { # MODE
    local options=(-p tagwire -e rdm -m "$1" -c -I 10) port server
    port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    run fi_pingpong "${options[@]}" -B "$port" &
    server=$!
    until grep -q ":$(printf %04X "$port") 0*:0000 0A" /proc/net/tcp; do
        kill -0 $server || return
        sleep 0.1
    done
    run fi_pingpong "${options[@]}" -P "$port" 127.0.0.1 && wait $server && printed '^1m ' && went_through 2
}

described() { run fi_info -p tagwire -v && run fi_info -e && printed 'prov_name: tagwire$' && printed FI_TAGWIRE_DEVICE; }
bypassed() { run "$launcher" -n 2 env OMPI_MCA_pml=ob1 ./mpi_checks sizes && printed 'no process .* used tagwire'; }
misconfigured() { ! TAGWIRE_CONNECT_TIMEOUT=soon job 2 ./mpi_checks sizes && printed 'TIMEOUT cannot be' && ! printed result=; }

warned_if_faulty() {
    local faulty=0
    ! "$launcher" --version | grep -E ' 4\.(0\.[0-9]+|1\.[0-5])$' || faulty=1
    job 2 ./mpi_checks sizes && [ "$(grep -c 'before 4.1.6' log)" = $faulty ]
}

job_script() (
    eval "$("$prefix/bin/tagwire" run --print-env)"
    LD_LIBRARY_PATH=${libraries:-} timeout 300 "$launcher" -n 2 ./mpi_checks sizes && went_through 2
)

# A stand-in for ssh starts the ranks on this host, but like ssh with none of our environment.
other_host() {
    # shellcheck disable=SC2016
    printf '%s\n' '#!/bin/sh' 'while [ "${1#-}" != "$1" ]; do shift; done; shift' \
        'echo "stand-in ran" >&2; exec env -i "PATH=$PATH" "HOME=$HOME" sh -c "$*"' >stand-in
    chmod +x stand-in
    OMPI_MCA_plm_rsh_agent=$work/stand-in PRTE_MCA_plm_ssh_agent=$work/stand-in \
        mpi_case 2 --host 127.0.0.2:2 -x LD_LIBRARY_PATH ./mpi_checks sizes && printed 'stand-in ran'
}

install_packages
build_programs

for TAGWIRE_OFFLOAD in auto always off; do
    export TAGWIRE_OFFLOAD
    under="$flavour, offload $TAGWIRE_OFFLOAD"
    for probe in latency 'depth 10000' contexts limits blocked 'peers 128'; do
        # shellcheck disable=SC2086 # a case and its number
        check "$under: fi_probe $probe" fi_case ./fi_probe $probe
    done
    check "$under: fi_checks" fi_case ./fi_checks
    for probe in latency rate bandwidth 'depth 10000' 'unexpected 10000' progress flood; do
        # shellcheck disable=SC2086
        check "$under: mpi_probe $probe" mpi_case 2 ./mpi_probe $probe
    done
    check "$under: who matches large receives" preposted
    check "$under: programs" mpi_case 3 ./mpi_checks sizes read-only collectives windows datatypes cancel finalize
    check "$under: threads" mpi_case 2 ./mpi_checks threads windows
    for ranks in 8 32; do check "$under: all-to-all on $ranks ranks" mpi_case $ranks ./mpi_checks alltoall; done
    check "$under: mpi4py" mpi4py_suite
    if [ "$flavour" = debian ]; then
        check "$under: NetPIPE" netpipe
        for mode in tagged msg; do check "$under: fi_pingpong $mode" pingpong $mode; done
    fi
done

check "$flavour: fi_info" described
check "$flavour: one warning if the MPI is faulty, and else none" warned_if_faulty
check "$flavour: a job script" job_script
check "$flavour: a bad setting stops the job" misconfigured
if [ "$flavour" != mpich ]; then
    check "$flavour: another transport is pointed out" bypassed
    check "$flavour: the settings reach another host" other_host
fi

echo "$passed passed, $failed failed"
[ $failed = 0 ]
