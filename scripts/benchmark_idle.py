"""The processor time of an idle cluster and mount."""

import argparse
import time
from pathlib import Path

from benchmark_common import MIB, Figures, new_cluster, positive, process_seconds, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--idle-seconds", type=positive, default=30, metavar="N", help="default 30")


def measure(scratch: Path, arguments: argparse.Namespace) -> Figures:
    seconds = arguments.idle_seconds
    with new_cluster(scratch) as cluster:
        progress(f"idle: {seconds:g} s")
        cluster.stream("write", 16 * MIB)  # So that every connection is open.
        cluster.stream("read", 16 * MIB)
        pids = [pid for group in cluster.processes().values() for pid in group]
        before = process_seconds(pids)
        time.sleep(seconds)
        used = process_seconds(pids) - before
    return {"seconds": seconds, "percent_of_a_core": 100 * used / seconds}


def report(results: Figures) -> None:
    print(f"\nIdle:   {results['percent_of_a_core']:.2f}% of a core, servers and mount together")
