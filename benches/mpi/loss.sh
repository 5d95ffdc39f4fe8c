#!/usr/bin/env bash
# Times an MPI program on the provider and on Open MPI's own TCP in turns, with no loss and with 1%.
# Each rank has a host. With more ranks than cores, the ranks yield while they wait.
# It prints the medians of the last number that the program prints. By default that is the mean microseconds
# of a short all-reduce. Needs root.
#
#   [RUNS=5] [RANKS=2] [CALLS=20000] benches/mpi/loss.sh PREFIX/bin/amcell-mpirun [PROGRAM ARGUMENTS...]
# shellcheck source=benches/hosts.sh
source "$(dirname "$0")/../hosts.sh"
benches=$(realpath "$(dirname "$0")/..")
ours=$(realpath "$1")
program=("${@:2}")
if (($# == 1)); then
    mpicc.openmpi -O2 -Wall -Wextra -Werror -o "$scratch/collectives" "$(dirname "$0")/collectives.c"
    program=("$scratch/collectives" "${CALLS:-20000}")
fi
ranks=${RANKS:-2}
make_hosts "$ranks"
make_remote_shell

# measure NAME LAUNCHER...
measure() {
    lost=$(dropped 2)
    # Each host would give its rank the first core.
    # shellcheck disable=SC2016 # Each rank's shell expands these.
    on 1 timeout 300 "${@:2}" --host "$(seq -s , -f 10.77.0.%g "$ranks")" -n "$ranks" --bind-to none \
        --mca mpi_yield_when_idle $((ranks > $(nproc))) \
        sh -c 'exec taskset -c $((OMPI_COMM_WORLD_RANK % $(nproc))) "$0" "$@"' "${program[@]}" </dev/null |
        grep -Eo '[0-9]+\.[0-9]+' | tail -n 1 >>"$scratch/$1"
    ((percent == 0)) || test "$(dropped 2)" -gt "$lost"
}
median() { jq -L "$benches" -s 'include "median"; median' "$scratch/$1"; }

printf '%-6s %12s %12s %12s\n' loss plain encrypted TCP
for percent in 0 1; do
    if ((percent)); then
        # Both protocols are to lose single packets, and not whole batches.
        split_batches
        for host in $(seq "$ranks"); do on "$host" ethtool -K eth0 tso off >/dev/null; done
        lose $percent
    else
        drop
    fi
    for _ in $(seq "${RUNS:-5}"); do
        AMCELL_ENCRYPT=0 measure "plain$percent" "$ours"
        measure "encrypted$percent" "$ours"
        measure "tcp$percent" mpirun.openmpi --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include 10.77.0.0/24
    done
    printf '%-6s %12s %12s %12s\n' $percent% "$(median "plain$percent")" "$(median "encrypted$percent")" "$(median "tcp$percent")"
done
