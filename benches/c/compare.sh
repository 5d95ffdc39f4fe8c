#!/usr/bin/env bash
# OpenSHMEM's accesses and collectives beside Open MPI's, and an Active Message in C beside one in Rust.
# It takes the folder that `make -C am-c install` has installed to.
#
#   [RUNS=5] benches/c/compare.sh PREFIX
set -euo pipefail
bin=$(realpath "$1")/bin
cd "$(dirname "$0")"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for program in echo openshmem; do "$bin/oshcc" -O2 -Wall -Wextra -Werror -o "$scratch/$program" $program.c; done
rust=$(cargo bench --quiet --no-run -p am-c --bench echo --message-format json | jq -r 'select(.executable and .target.name == "echo").executable')

../mpi/compare.sh --rows "$bin/oshrun" -n 2 "$scratch/openshmem"

# trip PROGRAM: its median round trip over UDP, with each end on a core of its own.
export AMCELL_TRANSPORT=udp
trip() {
    coproc server { exec taskset -c 1 "$1" serve; }
    local id=$! port
    read -r port <&"${server[0]}"
    taskset -c 0 "$1" "127.0.0.1:$port"
    kill $id
    wait $id || true
}
for _ in $(seq $((9 * ${RUNS:-5}))); do echo "[$(trip "$scratch/echo"), $(trip "$rust")]"; done |
    jq -L .. -rs 'include "median";
        "round trip: C \(median(.[0])) ns, Rust \(median(.[1])) ns, ratio in pairs \(median(.[0] / .[1]))"'
