#!/usr/bin/env bash
# Usage: run.sh PREFIX openmpi | debian | mpich | intel [crowds | hangs | network]
#
# Runs libfabric and MPI programs on the tagwire that is installed in PREFIX, on
# emulated NICs. The MPI is conda-forge's Open MPI 5, Debian 12's Open MPI 4,
# conda-forge's MPICH 5, or PyPI's Intel MPI. What it fetches is kept beside PREFIX.
# With `crowds`, it runs only the jobs of about a hundred ranks.
# With `hangs`, it runs only the jobs that `tagwire inspect` has to explain.
# With `network`, the MPI programs run on two network namespaces, without loss and with it.
set -euo pipefail

prefix=$(realpath "$1")
flavour=$2
scope=${3:-}
here=$(dirname "$(realpath "$0")")
cache=$(dirname "$prefix")
mpi4py=4.1.2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

export TAGWIRE_DEVICE=emu TAGWIRE_LOG=warn TAGWIRE_STATS=1 PROBE_TIMEOUT=240
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export OMPI_MCA_btl_tcp_if_include=lo I_MPI_HYDRA_IFACE=lo

install_packages() {
    local packages=(gcc iproute2 jq libfabric-bin libfabric-dev libopenmpi-dev netpipe-openmpi openmpi-bin python3-venv)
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
    case $flavour in
    debian)
        launcher=mpirun.openmpi
        read -ra mpi < <(mpicc.openmpi --showme:compile | tr '\n' ' ' && mpicc.openmpi --showme:link)
        ;;
    openmpi | mpich | intel)
        # Intel's runtime has no headers, but it has MPICH's ABI.
        local home=$cache/$flavour conda=$cache/${flavour/intel/mpich}
        "$here/conda.sh" "${flavour/intel/mpich}" "$conda"
        if [ ! -x "$home/bin/mpiexec" ]; then
            python3 -m venv --clear "$home"
            "$home/bin/pip" install --quiet 'impi-rt==2021.*'
        fi
        launcher=$home/bin/mpiexec
        mpi=(-I "$conda/include" -L "$conda/lib" -lmpi -Xlinker -rpath-link="$conda/lib")
        # conda-forge's libfabric has no headers, so programs are built with Debian's and run with it.
        libraries=$home/lib
        export MPI4PY_LIBMPI=$home/lib/libmpi.so
        ;;
    *) echo "there is no MPI called $flavour; choose openmpi, debian, mpich or intel" >&2 && exit 2 ;;
    esac
    "${cc[@]}" "$here/fi_probe.c" -lfabric -o fi_probe
    "${cc[@]}" "$here"/fi_checks/*.c -lfabric -o fi_checks
    for program in mpi_probe mpi_checks mpi_results mpi_hangs; do "${cc[@]}" "$here/$program.c" "${mpi[@]}" -o $program; done
    "${cc[@]}" "$here/mpi_fabric.c" "${mpi[@]}" -lfabric -o mpi_fabric
    "${cc[@]}" "$here/mpi_static.c" -lfabric -o mpi_static
}

# What launches a command on two hosts, while that is wanted.
hosts=()
launch() { LD_LIBRARY_PATH=${libraries:-} timeout --kill-after 10 "${patience:-300}" "${hosts[@]}" "$@"; }
run() { launch "$prefix/bin/tagwire" run -- "$@"; }

passed=0 failed=0
check() { # NAME COMMAND...
    local began=$SECONDS
    if "${@:2}" >log 2>&1 </dev/null; then
        echo "ok: $1 ($((SECONDS - began)) s)"
        grep -a most_mib_per_rank log | sed 's/^/    /' || true
        passed=$((passed + 1))
    else
        echo "FAILED: $1"
        grep -a -B 20 'result=failed$' log | grep -av '^{' | cut -c-300 | sed 's/^/    /' || true
        tail -n 40 log | cut -c-300 | sed 's/^/    /'
        failed=$((failed + 1))
    fi
}

# These three look at what the command of the current check has printed.
printed() { grep -aqE -- "$1" log; }
all_ok() { printed 'result=ok$' && ! grep -a result= log | grep -av 'result=ok$'; }
counters() { grep -ao '{"matched_hardware"[^}]*}' log | jq --slurp --exit-status "$1"; }

# Open MPI 5 has a second endpoint for windows, which has no messages.
if [ "$flavour" = openmpi ]; then endpoints_per_rank=2; else endpoints_per_rank=1; fi

# Each of so many processes has sent and received through tagwire, under the policy in force.
went_through() { # PROCESSES
    local sent='.sent_eager + .sent_rendezvous + .sent_announced' received='.matched_hardware + .matched_software'
    counters "length <= $1 * $endpoints_per_rank" &&
        counters "map(select($sent > 0 and $received > 0)) | length == $1" &&
        { [ "$TAGWIRE_OFFLOAD" != off ] || counters 'all(.matched_hardware == 0)'; }
}

# The MPI has left matching to tagwire, unless it is Open MPI 4, which says once that it has not.
# Only a tagged receive can be offered to the NIC, or declined.
took_its_route() {
    local tagged='[to_entries[] | select(.key | test("^declined_|^matched_hardware$")).value] | add'
    local notes
    notes=$(grep -ac 'Open MPI 4 matches messages itself' log)
    if [ "$flavour" = debian ]; then
        [ "$notes" = 1 ] && counters "all(($tagged) == 0)"
    else
        [ "$notes" = 0 ] && counters "any(($tagged) > 0)"
    fi
}

# Ranks use UDP between hosts and shared memory within one, and send again what a plan has lost.
took_its_link() { # PROCESSES
    if [ ${#hosts[@]} = 0 ]; then
        counters 'all(.packets_udp == 0)'
        return
    fi
    counters "any(.packets_udp > 0) and ($1 <= 2 or any(.packets_shared_memory > 0))" &&
        { [[ $TAGWIRE_DEVICE != *loss* ]] || counters 'any(.packets_retransmitted > 0 or .packets_udp < 2000)'; }
}

routed() { went_through "$1" && took_its_link "$1" && took_its_route && ! printed 'tagwire: warning'; }
job() { run "$launcher" -n "$@" && routed "$1"; }
fi_case() { run "$@" && all_ok; }
mpi_case() { job "$@" && all_ok; }

preposted() {
    mpi_case 2 ./mpi_checks preposted &&
        { [ "$TAGWIRE_OFFLOAD" = off ] || counters 'map(select(.matched_hardware > 0)) | length == 2'; }
}

buffered() { mpi_case 2 ./mpi_checks head-to-head && counters 'all(.sent_announced + .sent_rendezvous == 0)'; }

# The whole queue was tagwire's, and none of it the MPI's.
queued() { mpi_case 2 ./mpi_probe "$1" 10000 && counters "any(.$2_peak >= 10000)"; } # CASE COUNTER

# No rank's small send waits for its receive, although the ranks before it have had all the credit.
idle_credit() { FI_TAGWIRE_UNEXPECTED_MIB=$2 mpi_case "$1" ./mpi_checks idle-credit; } # RANKS BUDGET

evicting() { # RANKS CONNECTIONS
    FI_TAGWIRE_CONNECTIONS=$2 mpi_case "$1" ./mpi_checks alltoall && counters 'any(.evictions > 0)'
}

mpi4py_suite() {
    job 2 "$python" "$mpi4py_tests/main.py" -q test_p2p_buf test_p2p_buf_matched test_p2p_obj_matched &&
        printed 'Ran 73 tests'
}

mpi4py_windows() {
    job 2 "$python" "$mpi4py_tests/main.py" -q test_rma test_rma_nb test_win && printed '^OK' && used reads writes
}

# Some rank's NIC has done each of these kinds of one-sided operation.
used() { for kind; do counters "any(.$kind > 0)" || return; done; }
windows() { # RANKS CASE KIND...
    MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS=1 mpi_case "$1" ./mpi_results "$2" && used "${@:3}"
}
unmixed() { mpi_case 2 ./mpi_results window-mixed && counters 'all(.atomics == 0)'; }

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
bypassed() { run env FI_PROVIDER=udp fi_info --list && printed 'no process .* used tagwire'; }
untagged() { run env "$launcher" --mca pml ob1 -n 2 ./mpi_checks sizes && all_ok && printed 'no process .* used tagwire'; }
unconcerned() { run "$launcher" -n 2 true && [ ! -s log ]; }

misconfigured() { # VARIABLE VALUE
    ! run env "$1=$2" "$launcher" -n 2 ./mpi_checks sizes && printed "^tagwire: $1" && ! printed result=
}

flag_wins() {
    FI_TAGWIRE_DEVICE=emu:tags=1 launch "$prefix/bin/tagwire" run --device emu:tags=3 "$launcher" -n 2 ./mpi_checks sizes &&
        counters 'length == 4 and all(.device == "emu:tags=3")'
}

results=(./mpi_results offset claimed cancel-send window-reads window-updates window-counter window-contention
    window-mixed window-constant graph)
right() { routed "$1" && all_ok && printed '^graph result=ok' && { [ "$flavour" != openmpi ] || used atomics; }; }
wrapped() { run sh -c 'exec "$@"' sh "$launcher" -n 2 "${results[@]}" && right 2; }
job_script() (
    eval "$("$prefix/bin/tagwire" run --print-env)"
    launch "$launcher" -n 2 "${results[@]}" && right 2
)

# Only Open MPI 5 is sure to send a rank's messages to itself through libfabric.
singleton() {
    run ./mpi_results alone && all_ok && counters "length == $endpoints_per_rank" &&
        case $flavour in openmpi) routed 1 ;; debian) took_its_route ;; esac
}

refused() { ! "$@" && printed 'refusing Open MPI 4.*or use Open MPI 5' && ! printed result=; }
# The program's own use of libfabric is not Open MPI's, and is not refused.
own_tags() { run "$launcher" -n 1 ./mpi_fabric && all_ok; }

# A stand-in for ssh starts the ranks on this host, but like ssh with none of our environment.
other_host() {
    # shellcheck disable=SC2016
    printf '%s\n' '#!/bin/sh' 'while [ "${1#-}" != "$1" ]; do shift; done; shift' \
        'echo "stand-in ran" >&2; exec env -i "PATH=$PATH" "HOME=$HOME" sh -c "$*"' >stand-in
    chmod +x stand-in
    OMPI_MCA_plm_rsh_agent=$work/stand-in PRTE_MCA_plm_ssh_agent=$work/stand-in \
        mpi_case 2 --host 127.0.0.2:2 -x LD_LIBRARY_PATH ./mpi_checks sizes && printed 'stand-in ran'
}

on_two_hosts() { # OPTIONS COMMAND...
    local hosts=("$here/../network/hosts.sh")
    TAGWIRE_DEVICE=emu:$1 "${@:2}"
}
by_flag() {
    launch env -u TAGWIRE_DEVICE "$prefix/bin/tagwire" run --device "$TAGWIRE_DEVICE" \
        "$launcher" -n 4 ./mpi_checks sizes alltoall && routed 4 && all_ok
}
# The ranks of each host talk without us, so no packet passes between their NICs.
only_between_hosts() {
    launch "$prefix/bin/tagwire" run --shared-memory "$launcher" -n 4 ./mpi_checks alltoall && all_ok &&
        counters 'any(.packets_udp > 0) and all(.packets_shared_memory == 0)'
}
needs_net() {
    run "$launcher" -n 2 ./mpi_checks sizes
    case $? in 0 | 124 | 137) return 1 ;; esac # it has run, or hung
    printed 'device emu:net=' && ! printed result=ok
}

check_two_hosts() {
    if [ "$(id -u)" != 0 ]; then
        echo "skipped: $flavour: two hosts, which need root"
        return
    fi
    check "$flavour: two hosts, with loss" on_two_hosts net=eth0,faults=loss=1% by_flag
    check "$flavour: two hosts need net=" on_two_hosts '' needs_net
    [ "$flavour" != mpich ] || check "$flavour: its own shared memory within each" on_two_hosts net=eth0 only_between_hosts
}

# The job exports nothing unless it is told to, as on clusters that set it so.
under_slurm() { # LAUNCHER...
    local hosts=("$here"/../network/{hosts,slurm}.sh salloc --nodes 2 --ntasks 4 env
        "PATH=${launcher%/*}:$PATH" "SLURM_EXPORT_ENV=HOME,PATH,LD_LIBRARY_PATH")
    launch env -u TAGWIRE_DEVICE "$prefix/bin/tagwire" run --device emu:net=eth0 "$@" ./mpi_checks sizes alltoall &&
        routed 4 && all_ok
}

check_network() {
    # A packet that is lost between the ranks of one host costs an eighth of this, as on a card.
    export TAGWIRE_OFFLOAD=auto TAGWIRE_PEER_TIMEOUT=1s
    dpkg --status slurm-wlm >/dev/null 2>&1 ||
        { apt-get update && apt-get install -y --no-install-recommends slurm-wlm; }
    check "$flavour: its launcher under Slurm" under_slurm "$launcher" -n 4
    [ "$flavour" != mpich ] || check "$flavour: srun" under_slurm srun --mpi=pmi2
    for faults in none loss=1%; do
        under="$flavour, two hosts, faults $faults"
        on_two_hosts "net=eth0,faults=$faults" check_programs
        [ "$flavour" = debian ] || on_two_hosts "net=eth0,faults=$faults" check_matching
        [ "$flavour" = debian ] || on_two_hosts "net=eth0,faults=$faults" check_windows
        under="$flavour, UDP within a host, faults $faults"
        [ "$flavour" != openmpi ] || on_two_hosts "net=eth0,shm=off,faults=$faults" check_probes
    done
}

check_probes() {
    for probe in latency 'depth 10000' contexts limits blocked 'peers 128'; do
        # shellcheck disable=SC2086 # a case and its number
        check "$under: fi_probe $probe" fi_case ./fi_probe $probe
    done
}

check_libfabric() {
    check_probes
    check "$under: fi_checks" fi_case ./fi_checks
    for mode in tagged msg; do check "$under: fi_pingpong $mode" pingpong $mode; done
}

check_programs() {
    check "$under: results" mpi_case 2 "${results[@]}"
    check "$under: programs" mpi_case 3 ./mpi_checks sizes read-only collectives windows datatypes cancel finalize
    check "$under: threads" mpi_case 2 ./mpi_checks threads windows
    check "$under: all-to-all on 8 ranks" mpi_case 8 ./mpi_checks alltoall
    check "$under: mpi4py" mpi4py_suite
    case $flavour in openmpi | debian) check "$under: NetPIPE" netpipe ;; esac
}

check_windows() {
    check "$under: the NIC reads a window" windows 2 window-reads reads
    check "$under: it adds to a counter for 8 ranks" windows 8 window-counter atomics
    check "$under: an epoch ends while its target computes" windows 2 window-passive reads writes atomics
    check "$under: mpi4py's windows" mpi4py_windows
    [ "$flavour" != mpich ] || check "$under: the NIC and the CPU do not both accumulate" unmixed
}

check_matching() {
    [ "$flavour" = intel ] || check "$under: sends below 64 KiB wait for no receive" buffered
    for probe in latency rate bandwidth progress flood; do
        check "$under: mpi_probe $probe" mpi_case 2 ./mpi_probe $probe
    done
    check "$under: 10,000 receives" queued depth posted_receives
    check "$under: 10,000 messages" queued unexpected waiting_messages
    check "$under: who matches large receives" preposted
    check "$under: all-to-all on 32 ranks" mpi_case 32 ./mpi_checks alltoall
    [ "$TAGWIRE_OFFLOAD" != auto ] || check "$under: 24 idle ranks give credit back" idle_credit 24 1
    check "$under: all-to-all on 8 ranks with 2 connections each" evicting 8 2
}

check_crowds() {
    local patience=1200
    export TAGWIRE_OFFLOAD=auto
    check "$flavour: 90 idle ranks give credit back" idle_credit 90 64
    check "$flavour: all-to-all on 128 ranks with 16 connections each" evicting 128 16
}

# The likeliest cause of a job that hangs is CAUSE, with a text that fits PATTERN.
diagnosed() { # MISTAKE CAUSE PATTERN
    LD_LIBRARY_PATH=${libraries:-} "$prefix/bin/tagwire" run "$launcher" -n 3 ./mpi_hangs "$1" >ranks 2>&1 &
    local job=$! pids='' is_found=false
    for _ in $(seq 120); do
        sleep 0.5
        pids=$(sed -n 's/^pid //p' ranks)
        [ "$(wc -w <<<"$pids")" = 3 ] || continue
        "$prefix/bin/tagwire" inspect --json "$pids" |
            jq --exit-status --arg cause "$2" --arg text "$3" '.findings[0] | .cause == $cause and (.text | test($text))' &&
            is_found=true && break
    done
    cat ranks
    "$prefix/bin/tagwire" inspect "$pids"
    kill $job
    wait $job
    $is_found
}
check_hangs() {
    local receive='^rank 1 .* has a receive from rank 2 .*, communicator MPI_COMM_WORLD, tag 77, and'
    check "$flavour: a wrong tag is found" diagnosed tag near_match "$receive .* tag 1234: .* in the tag$"
    check "$flavour: a wrong communicator is found" diagnosed communicator near_match "$receive .* in the communicator$"
    check "$flavour: a cycle of sends is found" diagnosed cycle cycle 'rank 2 [^;]* send to rank 0 [^;]*MPI_COMM_WORLD, tag 9,'
}
installed() { # FILE PATTERN
    grep -q -- "$2" "$prefix/share/$1"
}

check_starting() {
    check "$flavour: a wrapper script" wrapped
    check "$flavour: a job script" job_script
    check "$flavour: a singleton" singleton
    check "$flavour: no warning without libfabric" unconcerned
    check "$flavour: a bad setting stops the job" misconfigured TAGWIRE_CONNECT_TIMEOUT soon
    case $flavour in openmpi | debian)
        check "$flavour: so does a bad log level" misconfigured TAGWIRE_LOG loud
        check "$flavour: so do too many connections" misconfigured FI_TAGWIRE_CONNECTIONS 32769
        check "$flavour: so does an absent device" misconfigured FI_TAGWIRE_DEVICE ffff:ff:1f.7
        check "$flavour: the settings reach another host" other_host
        check "$flavour: a program's own tagged endpoints" own_tags
        ;;
    esac
    case $flavour in
    openmpi)
        check "$flavour: fi_info" described
        check "$flavour: the manual pages are installed" installed man/man1/tagwire-inspect.1 SYNOPSIS
        check "$flavour: so are the completions" installed bash-completion/completions/tagwire inspect
        check "$flavour: another provider is pointed out" bypassed
        check "$flavour: so is another transport" untagged
        check "$flavour: a flag beats its variable" flag_wins
        ;;
    debian)
        check "$flavour: the right route, by hand" mpi_case 2 --mca pml ob1 "${results[@]}"
        local tagged=(run "$launcher" --mca pml cm -n 2)
        check "$flavour: the faulty route is refused" refused "${tagged[@]}" ./mpi_results offset
        check "$flavour: also if it is linked statically" refused "${tagged[@]}" ./mpi_static
        check "$flavour: but not another program that asks the same" fi_case ./mpi_static
        check "$flavour: a privately loaded library is refused" refused "${tagged[@]}" "$python" -c 'from mpi4py import MPI; print("result=ok")'
        ;;
    esac
}

check_all() {
    # Open MPI 4 posts no tagged receives, so offload means nothing to it.
    if [ "$flavour" = debian ]; then policies=(auto); else policies=(off always auto); fi
    for TAGWIRE_OFFLOAD in "${policies[@]}"; do
        export TAGWIRE_OFFLOAD
        under="$flavour, offload $TAGWIRE_OFFLOAD"
        case $flavour in openmpi | debian) check_libfabric ;; esac
        check_programs
        [ "$flavour" = debian ] || check_matching
    done
    case $flavour in openmpi | mpich) check_windows; check_hangs ;; esac
    check_starting
}

install_packages
build_programs
case $scope in
'') check_all; check_two_hosts ;;
crowds) check_crowds ;;
hangs) check_hangs ;;
network) check_network ;;
*) echo "there is no part called $scope; give crowds, hangs, network, or nothing" >&2 && exit 2 ;;
esac

echo "$passed passed, $failed failed"
[ $failed = 0 ]
