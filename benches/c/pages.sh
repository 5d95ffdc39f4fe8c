#!/usr/bin/env bash
# Times shared pages beside gets, explicit halos and threads, and prints the medians.
#
#   [RUNS=5] benches/c/pages.sh PREFIX-OF-THE-C-INSTALL
set -euo pipefail
export PATH="$1/bin:$PATH"
cd "$(dirname "$0")"
benches=$PWD/..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
flags=(-O3 -Wall -Wextra -Werror)
for program in pages halos; do oshcc "${flags[@]}" -o "$scratch/$program" $program.c -lm; done
for program in jacobi barnes-hut; do
    oshcc "${flags[@]}" -o "$scratch/$program" ../../am-c/examples/$program.c -lm
    cc "${flags[@]}" -DTHREADS=2 -pthread -o "$scratch/$program-threads" ../../am-c/examples/$program.c -lm
done
cd "$scratch"

over_udp() { AMCELL_TRANSPORT=udp oshrun -n 2 "$@"; }
figure() { "$@" | grep -Eo '[0-9]+\.[0-9]+'; }
for _ in $(seq "${RUNS:-5}"); do
    over_udp ./pages
    echo "jacobi-udp/halos-ms $(figure over_udp ./jacobi 4096 100) $(figure over_udp ./halos 4096 100)"
    echo "jacobi-one-host/threads-ms $(figure oshrun -n 2 ./jacobi 4096 100) $(figure ./jacobi-threads 4096 100)"
    echo "barnes-hut-udp/threads-s $(figure over_udp ./barnes-hut 50000) $(figure ./barnes-hut-threads 50000)"
done | jq -L "$benches" -Rrs 'include "median";
    split("\n")[:-1] | map(split(" ") | [.[0], (.[1, 2] | tonumber)]) | group_by(.[0])[]
    | [.[0][0], median(.[1]), median(.[2]), median(.[1] / .[2])] | @tsv' |
    awk -F'\t' '{ printf "%-28s %10.3f %10.3f %8.2f\n", $1, $2, $3, $4 }'
