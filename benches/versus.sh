#!/usr/bin/env bash
# Runs two commits' benchmarks in turns, and prints their medians and the ratio of new to old.
# "paired" is the median of that ratio over the turns. On a machine whose speed drifts, many short
# turns make it much the steadier figure. A commit can be "." for the working tree. Needs jq.
#
#   benches/versus.sh a287882 .
#   RUNS=60 benches/versus.sh HEAD~1 HEAD "latency --quick --size 40,4K" "rpc --quick"
set -euo pipefail
# shellcheck source=benches/commit.sh
source "$(dirname "$0")/commit.sh"
runs=${RUNS:-5}
if (($# < 2)) || [[ ! $runs =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: [RUNS=5] $0 OLD NEW [BENCHMARK...]" >&2
    exit 2
fi
benchmarks=("${@:3}")
((${#benchmarks[@]})) || benchmarks=(latency rate bandwidth)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# keep_build SIDE COMMIT: copies the command, so that a later build cannot change it between runs.
keep_build() {
    local bin=$repository/target/release
    if [ "$2" = . ]; then
        (cd "$repository" && cargo build --locked --quiet --release --target-dir target)
    else
        bin=$(build_commit "$2")
    fi
    cp "$bin/amcell" "$scratch/$1"
}
keep_build old "$1"
keep_build new "$2"

printf '%-10s %-20s %8s %-17s %12s %12s %8s %8s\n' benchmark row size figure "$1" "$2" new/old paired
for benchmark in "${benchmarks[@]}"; do
    read -ra words <<<"$benchmark"
    for run in $(seq "$runs"); do
        # The sides take turns to go first, so a drift in the machine's speed favours neither.
        if ((run % 2)); then sides=(old new); else sides=(new old); fi
        for side in "${sides[@]}"; do
            "$scratch/$side" bench "${words[@]}" --json | jq --arg side "$side" '.rows[] + {$side}'
        done
    done >"$scratch/rows"
    jq -L "$(dirname "$0")" -rs '
        include "median";
        group_by([.name, .size])[] as $rows
        | ("p50_ns", "p99_ns", "per_second", "bytes_per_second") as $figure
        | [("old", "new") as $side | [$rows[] | select(.side == $side)[$figure] | values]]
        | select(all(length > 0)) | map(median) + [transpose | map(.[1] / .[0]) | median]
        | [$rows[0].name, $rows[0].size // "-", $figure, .[0], .[1], .[1] / .[0], .[2]] | @tsv' "$scratch/rows" |
        while read -ra row; do printf '%-10s %-20s %8s %-17s %12.0f %12.0f %8.3f %8.3f\n' "${words[0]}" "${row[@]}"; done
done
