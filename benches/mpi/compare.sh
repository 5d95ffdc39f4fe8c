#!/usr/bin/env bash
# Times two ranks of amcell and of Open MPI in turns, on sockets and in shared memory, and prints
# the medians. Needs Debian's libopenmpi-dev and jq.
#
#   [RUNS=5] benches/mpi/compare.sh target/release/amcell
#   [RUNS=5] benches/mpi/compare.sh --provider PREFIX/bin/amcell-mpirun
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mpicc.openmpi -O2 -Wall -Wextra -Werror -o "$scratch/collectives" "$(dirname "$0")/collectives.c"
two_ranks=(--allow-run-as-root --oversubscribe -n 2 --bind-to hwthread --mca mpi_yield_when_idle 0)

# With --rows COMMAND..., that command's rows of JSON take the place of `bench collectives`.
if [ "$1" = --rows ]; then
    ours() { "${command[@]}" | jq -cs .; }
    command=("${@:2}")
elif [ "$1" = --provider ]; then
    # Open MPI maps a window of one host by itself, so those rows would say nothing of amcell.
    ours() { "${command[@]}" </dev/null | jq -cs 'map(select(.name | startswith("mapped") | not))'; }
    command=("$2" "${two_ranks[@]}" "$scratch/collectives")
else
    ours() { "${command[@]}" | jq -c .rows; }
    command=("$(realpath "$1")" bench collectives --size "8,1M" --json)
fi

# compare TITLE AMCELL-TRANSPORT MPI-TRANSPORT MPI-ONE-SIDED
compare() {
    for _ in $(seq "${RUNS:-5}"); do
        AMCELL_TRANSPORT=$2 ours >"$scratch/ours"
        mpirun.openmpi "${two_ranks[@]}" --mca pml ob1 --mca btl "self,$3" \
            --mca btl_tcp_if_include lo --mca osc "$4" "$scratch/collectives" </dev/null |
            jq -c --slurpfile ours "$scratch/ours" \
                '. as $mpi | $ours[0][] | select((.name | rtrimstr("-into")) == $mpi.name and .size == $mpi.size) | .mpi_ns = $mpi.p50_ns'
    done >"$scratch/rows"
    printf '%-20s %8s %12s %12s %8s\n' "$1" bytes "amcell, us" "MPI, us" ratio
    jq -L "$(dirname "$0")/.." -rs 'include "median";
        group_by(.name, .size)[]
        | [.[0].name, .[0].size, median(.p50_ns) / 1000, median(.mpi_ns) / 1000, median(.p50_ns / .mpi_ns)] | @tsv' \
        "$scratch/rows" | awk -F'\t' '{ printf "%-20s %8d %12.3f %12.3f %8.2f\n", $1, $2, $3, $4, $5 }'
}
compare sockets udp tcp pt2pt
[ "$1" != --provider ] || AMCELL_ENCRYPT=1 compare encrypted udp tcp pt2pt
compare "shared memory" auto vader sm
