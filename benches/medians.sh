#!/usr/bin/env bash
# Runs a benchmark of the command several times, and prints each row's medians. Needs jq.
#
#   [RUNS=5] benches/medians.sh target/release/amcell latency --size 40,1K
#
# Each ratio to another row is taken within a run, and then its median over the runs.
set -euo pipefail
for _ in $(seq "${RUNS:-5}"); do "$1" bench "${@:2}" --json; done | jq -L "$(dirname "$0")" -rs '
    include "median";
    def rounded: if . < 100 then (. * 1000 | round) / 1000 else round end;
    map(.rows as $rows | $rows[] | . as $row | {name, size, figures: (
        {p50_ns, p99_ns, per_second, bytes_per_second}
        + ([$rows[] | select(.size == $row.size and .name != $row.name)
            | select(.name | test("^(tcp|udp-raw|shm-raw|amcell-udp(-keyed)?$)"))
            | ("p50_ns", "per_second", "bytes_per_second") as $figure | select(.[$figure] and $row[$figure])
            | {key: "\($figure)/\(.name)", value: ($row[$figure] / .[$figure])}] | from_entries)
    )})
    | group_by(.size, .name)[]
    | [.[0].size, .[0].name] + (map(.figures | to_entries[] | select(.value)) | group_by(.key)
        | map("\(.[0].key) \(map(.value) | median | rounded)"))
    | join("  ")'
