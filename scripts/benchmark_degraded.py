"""One sequential read through FUSE with two of six nodes killed, against the healthy rate."""

import argparse
import itertools
import signal
from pathlib import Path

from benchmark_common import (Figures, gib, medians, new_cluster, print_streams, progress,
                              require_space)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--degraded-gib", type=gib, default="2", metavar="N", dest="degraded_bytes",
                        help="default 2")


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, Figures]:
    size = arguments.degraded_bytes
    require_space(scratch, size)
    samples: dict[str, list[Figures]] = {"healthy": [], "two down": []}
    pairs = itertools.cycle([["node1", "node2"], ["node3", "node4"], ["node5", "node6"]])
    with new_cluster(scratch) as cluster:
        cluster.stream("write", size)
        for number in range(1, arguments.runs + 1):
            for name, figures in samples.items():
                cluster.unmount()
                if name == "two down":
                    cluster.signal(signal.SIGKILL, *next(pairs))
                cluster.mount()
                figures.append(cluster.stream("read", size))
                progress(f"run {number}/{arguments.runs}: {name}: "
                         f"{figures[-1]['mib_per_s']:.0f} MiB/s")
            cluster.up()
    results = {name: medians(figures) for name, figures in samples.items()}
    results["two down"]["share_of_healthy"] = (results["two down"]["mib_per_s"] /
                                               results["healthy"]["mib_per_s"])
    return results


def report(results: dict[str, Figures]) -> None:
    print_streams(results, name_width=12)
    print(f"With two nodes down: {results['two down']['share_of_healthy']:.0%} of the healthy rate")
