#!/usr/bin/env bash
# The rate and the round trip between two network namespaces, clean and with 1% loss each way.
# Needs root, and Debian's iproute2, nftables and ethtool.
#
#   benches/loss.sh target/release/amcell
amcell=$(realpath "$1")
# shellcheck source=benches/hosts.sh
source "$(dirname "$0")/hosts.sh"
make_hosts 2
start 1 taskset -c 1 "$amcell" serve --listen 10.77.0.1:5348 >/dev/null 2>&1
sleep 0.3
# bench ARGUMENTS...: prints the report from its table on.
bench() { on 2 taskset -c 0 "$amcell" bench "$@" --to 10.77.0.1 | sed '1,/^$/d'; }

for unit in batch datagram; do
    for percent in 0 1; do
        echo "== $percent% loss, of each $unit"
        # The rule costs time too, so the clean run has one that drops nothing.
        drop "iif eth0 meta l4proto udp numgen random mod 100 < $percent"
        bench rate | grep -E 'M/s|amcell-udp '
    done
    split_batches
done
echo "== 1% loss of every packet"
lose 1
bench latency --count 1000
