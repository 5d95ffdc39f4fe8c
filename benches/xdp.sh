#!/usr/bin/env bash
# AF_XDP beside sockets, across one veth pair. Needs root, and Debian's iproute2 and jq.
#
#   [RUNS=5] benches/xdp.sh target/release/amcell
#
# An XDP program slows the other traffic on its link, so each run measures a bare link too.
amcell=$(realpath "$1")
# shellcheck source=benches/hosts.sh
source "$(dirname "$0")/hosts.sh"
make_pair

for run in $(seq "${RUNS:-5}"); do
    for link in bare xdp; do
        flags=()
        [ $link = bare ] || flags=(--xdp eth0)
        start 1 taskset -c 1 "$amcell" serve --listen 10.77.0.1 "${flags[@]}" >/dev/null 2>&1
        for benchmark in latency rate; do
            on 2 taskset -c 0 "$amcell" bench $benchmark --to 10.77.0.1 "${flags[@]}" --json |
                jq -c --arg link $link --arg benchmark $benchmark --argjson run "$run" \
                    '.rows[] | {$run, $link, $benchmark, name, figure: (.p50_ns // .per_second)}' >>"$scratch/rows"
        done
        kill $!
        wait $! || true
    done
done
printf '%-8s %-5s %-21s %12s %s\n' "" link row "ns, or /s" "/ udp-raw on the bare link"
jq -L "$(dirname "$0")" -rs 'include "median";
    group_by(.run, .benchmark) | map((.[] | select(.name == "udp-raw" and .link == "bare").figure) as $raw | .[] | .ratio = .figure / $raw)
    | group_by(.benchmark, .link, .name)[] | [.[0].benchmark, .[0].link, .[0].name, median(.figure), median(.ratio)] | @tsv' \
    "$scratch/rows" | awk '{ printf "%-8s %-5s %-21s %12d %8.2f\n", $1, $2, $3, $4, $5 }'
