# shellcheck shell=bash
# Captures traffic between the hosts of `benches/hosts.sh`, and has tshark judge its cells.

# capture NAME FILTER COMMAND...: leaves the datagrams that host 2 sees during the command in NAME.pcap, and
# their cells in NAME.cells, in hex with one to a line.
capture() {
    : >tcpdump.err
    start 2 tcpdump -Z root --immediate-mode -s 2000 -B 65536 -i eth0 -w "$1.pcap" "$2" 2>tcpdump.err
    local tcpdump=$!
    await 5 grep -q listening tcpdump.err
    "${@:3}"
    sleep 0.5
    kill -INT "$tcpdump"
    wait "$tcpdump"
    tshark -r "$1.pcap" -T fields -e udp.payload 2>/dev/null | fold -w 106 >"$1.cells"
}

# judge FILE VERDICT: counts the verdicts of tshark's own ATM dissector on cells in hex. Each cell gets two.
judge() {
    local to_atm=000c000c61746d5f6f616d5f63656c6c00000000
    sed "s/^/$to_atm/; s/../& /g; s/^/0000 /" "$1" | text2pcap -q -l 252 - judged.pcap >/dev/null 2>&1
    tshark -r judged.pcap -V 2>/dev/null | grep -c "($2)" || true
}
