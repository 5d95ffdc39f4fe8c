#!/usr/bin/env bash
# Publishes to 1, 10 and 200 subscribers with amcell and with ZeroMQ in turns, and then with and without a
# slow subscriber. Prints the medians. Needs Debian's libzmq3-dev and jq.
#
#   [RUNS=5] benches/publish/compare.sh
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cc -O2 -Wall -Wextra -Werror -o "$scratch/zeromq" "$(dirname "$0")/zeromq.c" -lzmq
amcell=$(cargo bench --quiet --bench publish --no-run --message-format json | jq -r 'select(.target.name == "publish").executable')
ulimit -n "$(ulimit -Hn)"

# pairs TITLE FIRST... -- SECOND...: runs the two commands in turns, and prints both medians and their ratio's.
pairs() {
    local title=$1 first=()
    shift
    while [ "$1" != -- ]; do first+=("$1") && shift; done
    for _ in $(seq "${RUNS:-5}"); do { "${first[@]}" && "${@:2}"; } | jq -cs .; done | jq -L "$(dirname "$0")/.." -rs --arg title "$title" '
        include "median";
        def rounded: median * 100 | round / 100;
        . as $runs | (.[0][1] | to_entries[] | select(.value | type == "number").key) as $key
        | "\($title): \($key) \($runs | map(.[0][$key]) | rounded) and \($runs | map(.[1][$key]) | rounded), ratio \(
            $runs | map(.[0][$key] / .[1][$key]) | rounded)"'
}

for subscribers in 1 10 200; do
    for work in latency rate; do
        pairs "$subscribers, amcell and ZeroMQ" "$amcell" $work $subscribers -- "$scratch/zeromq" $work $subscribers
    done
done
pairs "200, with a slow one and without" "$amcell" slow 200 -- "$amcell" newest 200
"$amcell" slow 200
