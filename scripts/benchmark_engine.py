"""The data node alone: batches, the deferred path, threading, a million shards, a full device.

The loads are in tests/store/load/. `fsync` goes through a mount.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmark_common import GIB, REDFS, Figures, new_cluster, positive, progress, run

NEEDS_TESTS = True
LOAD = REDFS.parent / "tests/store/store_load"
KIB = 1024
SHARDS = 1_000_000

Table = dict[str, Figures]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine-only", action="append", choices=SECTIONS, help="may be repeated")
    parser.add_argument("--engine-seconds", type=positive, default=0.5, metavar="N",
                        help="length of each load (default 0.5)")


def load_in(folder: Path, name: str, **settings: int) -> Figures:
    output = run(LOAD, name, folder, *(f"{key}={value}" for key, value in settings.items()))
    return {key: float(value) for key, value in map(str.split, output.splitlines())}


def rate(scratch: Path, arguments: argparse.Namespace, name: str, **settings: int) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        milliseconds = max(1, round(arguments.engine_seconds * 1000))
        return load_in(Path(folder), name, ms=milliseconds, **settings)["per_s"]


def compare(arguments: argparse.Namespace, rivals: dict[str, Callable[[], float]]) -> Figures:
    """The medians of interleaved runs of two loads, and the first over the second."""
    rounds = [[load() for load in rivals.values()] for _ in range(arguments.runs)]
    first, second = (statistics.median(rates[side] for rates in rounds) for side in (0, 1))
    return dict(zip(rivals, (first, second))) | {"ratio": first / second}


def batches(scratch: Path, arguments: argparse.Namespace) -> Table:
    """Appends a second, in batches of N and one at a time (target: 2 at N = 100, 4 KiB)"""
    table = {}
    for kib in (4, 16, 64, 256):
        load = functools.partial(rate, scratch, arguments, "appends", bytes=kib * KIB)
        for count in (10, 100, 1000):
            table[f"{kib} KiB, N = {count}"] = compare(arguments, {
                "append_many": functools.partial(load, count=count, together=1),
                "singly": functools.partial(load, count=10, together=0)})
    return table


def paths(scratch: Path, arguments: argparse.Namespace) -> Table:
    """Appends a second, one at a time, by each path; write-back is included"""
    load = functools.partial(rate, scratch, arguments, "appends", count=10, together=0)
    return {f"{kib} KiB": compare(arguments, {
        "deferred": functools.partial(load, bytes=kib * KIB, deferred_limit=GIB),
        "direct": functools.partial(load, bytes=kib * KIB, deferred_limit=0)})
        for kib in (4, 16, 32, 64, 128, 256)}


def threading(scratch: Path, arguments: argparse.Namespace) -> Table:
    """Calls a second over TCP to a node with two devices and one network thread"""
    table = {}
    for write, kib, depth in ((0, 4, 1), (0, 4, 64), (0, 128, 32), (1, 4, 1), (1, 256, 16)):
        load = functools.partial(rate, scratch, arguments, "calls", write=write, bytes=kib * KIB,
                                 depth=depth)
        table[f"{'append' if write else 'read'} {kib} KiB x {depth}"] = compare(arguments, {
            "to completion": functools.partial(load, split=0),
            "split": functools.partial(load, split=1)})
    return table


def synced_appends(folder: Path, seconds: float) -> float:
    block = os.urandom(4 * KIB)
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
        start, count = time.monotonic(), 0
        while (elapsed := time.monotonic() - start) < seconds:
            file.write(block)
            os.fsync(file.fileno())
            count += 1
    return count / elapsed


def fsync(scratch: Path, arguments: argparse.Namespace) -> Table:
    """4 KiB appends with fsync, a second, through FUSE and on the local disk (target: 0.20)"""
    load = functools.partial(synced_appends, seconds=4 * arguments.engine_seconds)
    with new_cluster(scratch) as cluster:
        return {"one writer": compare(arguments, {"redfs": functools.partial(load, cluster.path),
                                                  "local": functools.partial(load, scratch)})}


def start(scratch: Path, _: argparse.Namespace) -> Table:
    """A node with a million shards starts cold (target: 10 s), then serves random reads"""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        load_in(Path(folder), "fill", shards=SHARDS)
        return {"one device": load_in(Path(folder), "start", shards=SHARDS, reads=200_000)}


def full(scratch: Path, _: argparse.Namespace) -> Table:
    """The allocator after 64 GiB have been rewritten eight times; reads are of 128 KiB"""
    return {f"{percent}% full": load_in(scratch, "churn", percent=percent)
            for percent in (50, 90, 97, 100)}


SECTIONS = {section.__name__: section
            for section in (batches, paths, threading, fsync, start, full)}


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, Table]:
    if not LOAD.exists():
        sys.exit(f"{LOAD} is missing: run scripts/build --tests")
    results = {}
    for name in arguments.engine_only or SECTIONS:
        progress(f"engine: {name}")
        results[name] = SECTIONS[name](scratch, arguments)
    return results


def report(results: dict[str, Table]) -> None:
    for name, table in results.items():
        print(f"\n{SECTIONS[name].__doc__}")
        columns = {column: max(len(column), 7) + 2 for column in next(iter(table.values()))}
        print(f"{'':22}" + "".join(f"{column:>{width}}" for column, width in columns.items()))
        for row, figures in table.items():
            print(f"{row:22}" + "".join(f"{value:{columns[column]}.{2 if value < 100 else 0}f}"
                                        for column, value in figures.items()))
