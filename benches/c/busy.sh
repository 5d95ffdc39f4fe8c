#!/usr/bin/env bash
# OpenSHMEM's waits on an idle host and beside a busy process for each core, in µs. It takes the folder
# that `make -C am-c install` has installed to.
#
#   [RUNS=5] benches/c/busy.sh PREFIX
set -euo pipefail
bin=$(realpath "$1")/bin
scratch=$(mktemp -d)
hogs=()
trap 'kill "${hogs[@]}" 2>/dev/null; rm -rf "$scratch"' EXIT
"$bin/oshcc" -O2 -Wall -Wextra -Werror -o "$scratch/busy" "$(dirname "$0")/busy.c"

# row WORK PES
row() {
    printf '%-5s %-8s %d PEs:' "$host" "$1" "$2"
    for _ in $(seq "${RUNS:-5}"); do printf ' %8s' "$("$bin/oshrun" -n "$2" "$scratch/busy" "$1")"; done
    echo
}

host=idle
for work in barrier wait fetch; do row $work 2 && row $work $((2 * $(nproc))); done
for _ in $(seq "$(nproc)"); do
    timeout 600 sh -c 'while :; do :; done' &
    hogs+=($!)
done
host=busy
for work in barrier wait fetch; do row $work 2; done
