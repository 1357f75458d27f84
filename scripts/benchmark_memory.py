"""The mount daemon's peak resident memory while it writes and reads a large file."""

import argparse
from pathlib import Path

from benchmark_common import GIB, Figures, gib, new_cluster, peak_mib, progress, require_space


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory-gib", type=gib, default="20", metavar="N", dest="memory_bytes",
                        help="default 20")


def measure(scratch: Path, arguments: argparse.Namespace) -> Figures:
    size = arguments.memory_bytes
    require_space(scratch, size)
    with new_cluster(scratch) as cluster:
        for direction in ("write", "read"):
            progress(f"memory: {direction} of {size / GIB:g} GiB")
            cluster.stream(direction, size)
        return {"streamed_gib": size / GIB, "peak_rss_mib": peak_mib(cluster.daemon)}


def report(results: Figures) -> None:
    print(f"\nMemory: {results['peak_rss_mib']:.0f} MiB at the peak, writing and reading "
          f"{results['streamed_gib']:g} GiB")
