# shellcheck shell=bash
# Test hosts in network namespaces, joined by a bridge. Source this from bash, as root.
# Host N is 10.77.0.N and fd77::N. All that it starts or makes is gone when the script exits.

set -euo pipefail
prefix="amcell-$$"
scratch=$(mktemp -d)
host_count=0
started=()

clean_up() {
    kill "${started[@]}" 2>/dev/null || true
    wait 2>/dev/null || true
    for host in hub $(seq "$host_count"); do ip netns del "$prefix-$host" 2>/dev/null || true; done
    rm -rf "$scratch"
}
trap clean_up EXIT
trap 'echo "$0:$LINENO: failed: $BASH_COMMAND" >&2' ERR

# on HOST COMMAND...
on() { ip netns exec "$prefix-$1" "${@:2}"; }

# start HOST COMMAND...: runs it in the background, with its ID in $!.
start() {
    ip netns exec "$prefix-$1" "${@:2}" &
    started+=($!)
}

# make_hosts COUNT
make_hosts() {
    host_count=$1
    ip netns add "$prefix-hub"
    on hub ip link add bridge0 up type bridge
    for host in $(seq "$1"); do
        ip netns add "$prefix-$host"
        on hub ip link add "port$host" up master bridge0 type veth peer name eth0 netns "$prefix-$host"
        set_up "$host" "10.77.0.$host" "fd77::$host"
    done
}

# make_pair: two hosts with the addresses that make_hosts gives, but at the ends of one veth pair.
make_pair() {
    host_count=2
    for host in 1 2; do ip netns add "$prefix-$host"; done
    on 1 ip link add eth0 type veth peer name eth0 netns "$prefix-2"
    for host in 1 2; do set_up "$host" "10.77.0.$host" "fd77::$host"; done
}

# make_routed_hosts [VETH-OPTIONS...]: two hosts, 10.77.N.1 and fd77:N::1, with the hub as a router.
make_routed_hosts() {
    host_count=2
    ip netns add "$prefix-hub"
    on hub sysctl -q net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
    for host in 1 2; do
        ip netns add "$prefix-$host"
        on hub ip link add "port$host" "$@" up type veth peer name eth0 "$@" netns "$prefix-$host"
        on hub ip address add "10.77.$host.254/24" dev "port$host"
        on hub ip address add "fd77:$host::254/64" dev "port$host" nodad
        set_up "$host" "10.77.$host.1" "fd77:$host::1"
        on "$host" ip route add default via "10.77.$host.254"
        on "$host" ip route add default via "fd77:$host::254"
    done
}

# set_up HOST IPV4 IPV6
set_up() {
    on "$1" ip address add "$2/24" dev eth0
    on "$1" ip address add "$3/64" dev eth0 nodad
    on "$1" ip link set eth0 up
    on "$1" ip link set lo up
}

# Writes "$scratch/remote", which stands in for ssh, and has Open MPI use it. No two hosts share a name, a home or
# a folder for temporary files.
make_remote_shell() {
    cat >"$scratch/remote" <<EOF
#!/bin/sh
[ "\$1" = -x ] && shift
host=\${1##*.}
shift
mkdir -p "$scratch/tmp-\$host"
cd / && exec ip netns exec "$prefix-\$host" unshare --uts env -i PATH="\$PATH" TMPDIR="$scratch/tmp-\$host" HOME=/nowhere \\
    sh -c "hostname host-\$host; \$*"
EOF
    chmod +x "$scratch/remote"
    export OMPI_MCA_plm_rsh_agent=$scratch/remote OMPI_MCA_oob_tcp_if_include=10.77.0.0/24
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
}

# Makes the hosts send separate datagrams. Otherwise a whole batch crosses, or is lost, as one.
split_batches() {
    for host in $(seq "$host_count"); do on "$host" ethtool -K eth0 tx-udp-segmentation off >/dev/null; done
}

# drop [MATCH [HOOK]]: has every host drop the packets that an nftables expression matches, or none.
drop() {
    for host in $(seq "$host_count"); do
        on "$host" nft -f - <<<"flush ruleset
            table inet faults { chain losses { type filter hook ${2:-input} priority 0; ${1:+$1 counter drop;} }; }"
    done
}

# dropped HOST: how many packets the rule from `drop` has dropped there.
dropped() { on "$1" nft -j list ruleset | jq '[.. | .packets? // empty] | add'; }

# lose PERCENT
lose() { drop "iif eth0 meta l4proto { tcp, udp } numgen random mod 100 < $1"; }

# await SECONDS COMMAND...: repeats the command until it succeeds.
await() {
    for _ in $(seq "$(($1 * 20))"); do
        "${@:2}" && return
        sleep 0.05
    done
    echo "gave up waiting for: ${*:2}" >&2
    return 1
}

# serve HOST ARGUMENTS...: starts `$amcell serve`, with its ID in $server.
serve() {
    : >"$scratch/serve.out"
    start "$1" "${amcell:?}" serve "${@:2}" >>"$scratch/serve.out" 2>"$scratch/serve.err"
    # shellcheck disable=SC2034 # The caller reads it.
    server=$!
    await 5 grep -q '^listening on' "$scratch/serve.out"
}

stop_server() {
    kill "$server"
    wait "$server" || true
}
