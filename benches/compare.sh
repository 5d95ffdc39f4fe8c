#!/usr/bin/env bash
# Runs UCX's and sockperf's benchmarks beside amcell's, on loopback and across a veth pair.
# Needs root, and Debian's ucx-utils, sockperf, iproute2 and jq.
#
#   benches/compare.sh target/release/amcell
amcell=$(realpath "$1")
# shellcheck source=benches/hosts.sh
source "$(dirname "$0")/hosts.sh"
make_hosts 2
port=20000

row() { printf '%-10s %-24s %10.2f %s\n' "$@"; }

# pair SERVER-COMMAND -- CLIENT-COMMAND: runs each on a CPU of its own, and prints the client's output.
pair() {
    local server=()
    while [ "$1" != -- ]; do server+=("$1") && shift; done
    start 1 taskset -c 1 "${server[@]}" >/dev/null 2>&1
    sleep 0.5
    on "$client" taskset -c 0 timeout 60 "${@:2}" >"$scratch/out" 2>&1
    kill $! 2>/dev/null || true
    wait $! || true
}

# ucx NAME TRANSPORTS
ucx() {
    local ucx=(env "UCX_TLS=$2" "UCX_NET_DEVICES=$device" ucx_perftest)
    pair "${ucx[@]}" -p $((++port)) -- "${ucx[@]}" "$address" -p $port -t ucp_am_lat -s 40 -n 50000 -f -v
    # It reports half a round trip.
    row "$path" "$1" "$(tail -1 "$scratch/out" | awk -F, '{ print 2 * $2 }')" "us round trip"
    pair "${ucx[@]}" -p $((++port)) -- "${ucx[@]}" "$address" -p $port -t ucp_am_bw -s 40 -n "$3" -f -v
    row "$path" "$1" "$(tail -1 "$scratch/out" | awk -F, '{ print $NF / 1e6 }')" "M/s one way"
}

# sockperf_row NAME [OPTION]
sockperf_row() {
    local options=(-i "$address" -p $((++port)) --nonblocked "${@:2}")
    pair sockperf server "${options[@]}" -- sockperf ping-pong "${options[@]}" -m 40 -t 1 --full-rtt
    row "$path" "$1" "$(awk '/percentile 50/ { print $NF }' "$scratch/out")" "us round trip"
}

# ours BENCHMARK FIELD DIVISOR UNIT
ours() {
    pair "$amcell" serve --listen "$address:$((++port))" -- "$amcell" bench "$1" --to "$address:$port" --json
    jq -r ".rows[] | \"\(.name) \(.$2 / $3)\"" "$scratch/out" | while read -r name value; do row "$path" "$name" "$value" "$4"; done
}

for way in "loopback 1 lo 127.0.0.1" "veth 2 eth0 10.77.0.1"; do
    read -r path client device address <<<"$way"
    ours latency p50_ns 1000 "us round trip"
    ours rate per_second 1000000 "M/s answered"
    ucx ucx-tcp tcp 100000
    [ "$path" = veth ] || ucx ucx-shm posix,self 5000000
    sockperf_row sockperf-udp
    sockperf_row sockperf-tcp --tcp
done
