#!/usr/bin/env bash
# Counts the instructions and cache lines that a short message costs a rank in shared memory. Needs
# valgrind and jq.
#
#   benches/cost.sh target/release/amcell
#
# Only rank 0 runs under callgrind. The other is then so much quicker that no wait has to spin. Timers
# fire more often than at full speed, so the counts are on the high side. The simulated caches are
# tiny, so that a line is fetched again for each message that uses it.
set -euo pipefail
rounds=20000
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
program=$(cargo bench --quiet --bench cost --no-run --message-format json | jq -r 'select(.target.name == "cost").executable')

# shellcheck disable=SC2016
"$1" run -n 2 -- bash -c '[ "$PMI_RANK" != 0 ] && exec "$0" "$1"
    exec valgrind --quiet --tool=callgrind --cache-sim=yes --I1=1024,16,64 --D1=1024,16,64 \
        --callgrind-out-file="$2" "$0" "$1"' "$program" $rounds "$scratch/counts" >/dev/null 2>"$scratch/errors" ||
    { cat "$scratch/errors" >&2 && exit 1; }
printf '%-12s %14s %14s %14s\n' "" instructions "lines of code" "lines of data"
callgrind_annotate --auto=no --inclusive=yes --show-percs=no --threshold=100 --show=Ir,I1mr,D1mr,D1mw "$scratch/counts" | tr -d , |
    awk -v rounds=$rounds 'match($0, /:cost::(request|reply|send|barrier|all_reduce) /) {
        printf "%-12s %14d %14d %14d\n", substr($0, RSTART + 7, RLENGTH - 8), $1 / rounds, $2 / rounds, ($3 + $4) / rounds }'
