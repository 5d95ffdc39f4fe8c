#!/usr/bin/env bash
# Redis between two network namespaces, directly and through the example `tunnel`, clean and with 1%
# loss each way. Needs root, and Debian's redis-server, nftables and ethtool.
#
#   [RUNS=5] benches/tunnel.sh target/release/tunnel
tunnel=$(realpath "$1")
# shellcheck source=benches/hosts.sh
source "$(dirname "$0")/hosts.sh"
make_hosts 2
split_batches
start 1 redis-server --protected-mode no --save '' --dir "$scratch" >/dev/null
start 1 "$tunnel" serve --listen 10.77.0.1:5350 --target 127.0.0.1:6379 >/dev/null
start 2 "$tunnel" connect --listen 127.0.0.1:6379 --to 10.77.0.1:5350 >/dev/null
await 10 on 2 redis-cli ping >/dev/null 2>&1

echo "loss  way     requests/s  p50 ms  p99 ms"
for percent in 0 1; do
    lose $percent
    for _ in $(seq "${RUNS:-5}"); do
        for way in "direct 10.77.0.1" "tunnel 127.0.0.1"; do
            on 2 redis-benchmark -h "${way#* }" -t get -n 10000 -c 10 --csv | tail -1 |
                jq -Rc --arg way "${way% *}" 'split(",") | map(fromjson) | {$way, figures: [.[1, 4, 6] | tonumber]}'
        done
    done | jq -rs --arg loss "$percent%" 'group_by(.way)[]
        | [$loss, .[0].way, (map(.figures) | transpose[] | sort | .[length / 2 | floor])] | @tsv'
done
