#!/usr/bin/env python3
"""Prints amcell's payload beside that of TCP with CUBIC, on simulated paths. Needs root, ip and cc.

    benches/path/compare.py                       every table, in about half an hour
    benches/path/compare.py loss --rtt 50,100     one table, for two round trips

Each figure is the payload, in Mbit/s, that has reached the receiving program when the time is up.
The time starts before the connection is made. A bottleneck's queue holds one round trip of its
rate, and at least 30 kB, unless --queue says otherwise.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path as FilePath
from typing import Any

from path import SERVER, Path

Settings = dict[str, float]

# What each table of the grid adds to a clean path, and whether both ends send.
GRID: dict[str, tuple[Settings, bool]] = {
    "clean": ({}, False),
    "both": ({}, True),
    "stock": ({"stock": 1}, False),
    "reorder": ({"jitter": 2, "shuffle": 1}, False),
    "both-reorder": ({"jitter": 2, "shuffle": 1}, True),
    "loss": ({"loss": 0.1}, False),
}
# The bytes of IP packets for each byte of payload, at an MTU of 1500.
WIRE_BYTES = {"amcell": (27 * 53 + 28) / (26 * 40), "tcp": 1500 / 1448}


@dataclass
class Result:
    """One protocol's part in a run."""

    # Mbit/s that the server has had from each caller, and then that each caller has had.
    there: list[float] = field(default_factory=list)
    back: list[float] = field(default_factory=list)
    reports: list[dict[str, Any]] = field(default_factory=list)

    def resent(self) -> float:
        sent, resent = (sum(r[key] for r in self.reports) for key in ("cells_sent", "cells_resent"))
        return 100 * resent / sent


def build_flow() -> str:
    command = ["cargo", "bench", "--no-run", "--bench", "flow", "--message-format", "json"]
    lines = subprocess.check_output(command, cwd=FilePath(__file__).parent, text=True).splitlines()
    built = (json.loads(line) for line in lines)
    return next(b["executable"] for b in built if b.get("target", {}).get("name") == "flow")


def transfer(
    settings: Settings,
    callers: dict[str, int],
    both: bool = False,
    size: int | None = None,
    extra: tuple[str, ...] = (),
    prepare: Callable[[Path], None] = lambda _: None,
) -> dict[str, Result]:
    """Runs so many callers of each protocol, all at once, over one new path."""
    if "mbit" in settings and "queue" not in settings:
        bdp = settings["mbit"] * settings["rtt"] * 125
        settings = settings | {"queue": options.queue or max(30_000, bdp)}
    with Path(**settings) as path:
        prepare(path)
        timing = ["--start", str(time.time() + 0.4), "--seconds", str(options.seconds)]
        send = ["--send", str(size or options.size)]
        ends = []
        for protocol, count in callers.items():
            flow = [options.flow, protocol, f"{SERVER}:5348", *timing]
            listen = [*flow, "--listen", str(count), *(send if both else [])]
            for host, words in [("s", listen)] + [("c", [*flow, *send, *extra])] * count:
                ends.append((protocol, host, path.start(host, words, stdout=subprocess.PIPE)))
        results = {protocol: Result() for protocol in callers}
        for protocol, host, process in ends:
            report = json.loads(process.communicate(timeout=options.seconds + 30)[0])
            rates = [count * 8e-6 / options.seconds for count in report["received"]]
            (results[protocol].there if host == "s" else results[protocol].back).extend(rates)
            results[protocol].reports.append(report)
        if "tcp" in results:
            counts = json.loads(path.run("c", "nstat -aszj TcpOutSegs TcpRetransSegs"))["kernel"]
            sent = {"cells_sent": sum(counts.values()), "cells_resent": counts["TcpRetransSegs"]}
            results["tcp"].reports = [sent]
        return results


def side_by_side(label: str, settings: Settings, both: bool = False, **more: Any) -> None:
    """Prints medians. With both ways busy, the ratio is of the two ways together.

    The runs are in pairs that lose the same packets, as the first loss decides much of a transfer.
    """
    count = more.pop("callers", 1)

    def alone(pair: tuple[int, str]) -> Result:
        seed, protocol = pair
        return transfer(settings | {"seed": seed}, {protocol: count}, both, **more)[protocol]

    with ThreadPoolExecutor(options.parallel) as pool:
        runs = list(pool.map(alone, itertools.product(range(1, options.runs + 1), ["amcell", "tcp"])))
    totals = [sum(run.there + run.back) for run in runs]
    ratios = [ours / theirs for ours, theirs in zip(totals[::2], totals[1::2], strict=True)]
    ours, theirs = (
        [statistics.median(sum(getattr(run, way)) for run in runs[first::2]) for way in ("there", "back")]
        for first in (0, 1)
    )
    shown = ["/".join(f"{rate:.1f}" for rate in rates[: 1 + both]) for rates in (ours, theirs)]
    resent = statistics.median(run.resent() for run in runs[::2])
    line = f"{label:<38} amcell {shown[0]:>12}  tcp {shown[1]:>12}  ratio {statistics.median(ratios):.2f}"
    if len(ratios) > 1:
        line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    line += f"  resent {resent:.2f}%"
    if both:
        line += f"  slower way / bottleneck {min(ours) / settings['mbit']:.2f}"
    print(line, flush=True)


def paths() -> list[tuple[str, Settings]]:
    pairs = itertools.product(options.rtt, options.mbit)
    return [(f"{rtt:>3g} ms {mbit:>4g} Mbit/s", {"rtt": rtt, "mbit": mbit}) for rtt, mbit in pairs]


def grid(name: str) -> None:
    for label, settings in paths():
        side_by_side(f"{name:<12} {label}", settings | GRID[name][0], GRID[name][1])


def share() -> None:
    for label, settings in paths():
        shares = []
        for _ in range(options.runs):
            results = transfer(settings, {"amcell": 1, "tcp": 1})
            ours, theirs = (sum(results[name].there) * WIRE_BYTES[name] for name in WIRE_BYTES)
            shares.append(100 * ours / (ours + theirs))
        each = " ".join(f"{one:.0f}" for one in shares)
        print(f"share        {label}: amcell has {statistics.median(shares):.0f}% of the wire ({each})", flush=True)


def eight() -> None:
    for label, settings in paths():
        result, tcp = (transfer(settings, {name: 8})[name] for name in ("amcell", "tcp"))
        rates = result.there
        jain = sum(rates) ** 2 / (8 * sum(rate**2 for rate in rates))
        print(
            f"eight        {label}: {sum(rates):.1f} in all, {min(rates):.1f} to {max(rates):.1f} each,"
            f" Jain's index {jain:.2f}, resent {result.resent():.2f}% (TCP {tcp.resent():.2f}%)",
            flush=True,
        )


def calls() -> None:
    for rtt in options.rtt:
        settings = {"rtt": rtt, "mbit": 100, "queue": options.queue or max(30_000, 12_500 * rtt)}
        runs = [transfer(settings, {"amcell": 1}, size=16 << 20, extra=("--calls",)) for _ in range(options.runs)]
        waits = sorted(1000 * wait for run in runs for wait in run["amcell"].reports[1]["waits"])
        loaded = rtt + settings["queue"] / 12_500
        print(
            f"calls        {rtt:>3g} ms  100 Mbit/s, {loaded:.1f} ms with a full queue: {len(waits)} calls beside 16 MiB,"
            f" median {waits[len(waits) // 2]:.1f} ms, p99 {waits[len(waits) * 99 // 100]:.1f}, longest {waits[-1]:.1f}",
            flush=True,
        )


def jumbo() -> None:
    def without_offload(path: Path) -> None:
        for host, link in ("c", "eth0"), ("r", "near"), ("r", "far"), ("s", "eth0"):
            words = f"ethtool -K {link} tso off gso off gro off tx-udp-segmentation off"
            if path.start(host, words, stdout=subprocess.DEVNULL).wait():
                sys.exit("ethtool has failed")

    side_by_side("MTU 9000, no offload", {"veth": 1, "mtu": 9000}, prepare=without_offload)


def unlimited() -> None:
    """Paths with no bottleneck but the machine, and two queues of other sizes."""
    side_by_side("10 ms", {"rtt": 10})
    side_by_side("50 ms", {"rtt": 50})
    side_by_side("50 ms, reordering", {"rtt": 50, "jitter": 2, "shuffle": 1})
    side_by_side("50 ms, stock buffers, 8 senders", {"rtt": 50, "stock": 1}, callers=8)
    side_by_side("10 ms, 10 Mbit/s, queue of 8 kB", {"rtt": 10, "mbit": 10, "queue": 8000})


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


TABLES: dict[str, Callable[[], None]] = {name: (lambda name=name: grid(name)) for name in GRID} | {
    table.__name__: table for table in (share, eight, calls, jumbo, unlimited)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--rtt", type=numbers, default=[1, 10, 50, 100], help="round trips in ms")
    parser.add_argument("--mbit", type=numbers, default=[10, 100, 500], help="bottlenecks in Mbit/s")
    parser.add_argument("--queue", type=int, help="the bottleneck's queue in bytes")
    parser.add_argument("--seconds", type=float, default=7, help="of each transfer [7]")
    parser.add_argument("--size", type=int, default=16384, help="of amcell's messages [16384]")
    parser.add_argument("--runs", type=int, default=1, help="take the median of this many [1]")
    parser.add_argument("--parallel", type=int, default=1, help="run this many slow paths at once [1]")
    parser.add_argument("--flow", help="the built flow.rs, if it is not to be built now")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        sys.exit(f"there is no table {', '.join(sorted(unknown))}; there are {', '.join(TABLES)}")
    options.flow = options.flow or build_flow()
    for table in options.tables or TABLES:
        TABLES[table]()
