"""The longest call of a FUSE writer and a ring writer when servers are killed or frozen."""

import argparse
import contextlib
import ctypes
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark_common import (MIB, Cluster, Figures, build_python_package, new_cluster, progress,
                              shell_function)

# What is done to which servers, and for how many seconds.
FAULTS: dict[str, tuple[int, list[str], float]] = {
    "none": (signal.SIGCONT, [], 2),
    "one node killed": (signal.SIGKILL, ["node1"], 1),
    "two nodes killed": (signal.SIGKILL, ["node2", "node3"], 1),
    "one node frozen": (signal.SIGSTOP, ["node4"], 1),
    "two nodes frozen": (signal.SIGSTOP, ["node5", "node6"], 1),
    "metadata restarted": (signal.SIGKILL, ["meta"], 0),
}
WRITES_PER_SYNC = 4
PAUSE_SECONDS = 0.02  # After each call, so that the disk's own queue is not what is measured.

Calls = tuple[Callable[[int], object], Callable[[], object]]  # To write at an offset, and to sync.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


@contextlib.contextmanager
def through_fuse(path: Path) -> Iterator[Calls]:
    block = os.urandom(MIB)
    with open(path, "wb", buffering=0) as file:
        yield lambda offset: os.pwrite(file.fileno(), block, offset), lambda: os.fsync(file)


@contextlib.contextmanager
def through_ring(path: Path) -> Iterator[Calls]:
    redfs = importlib.import_module("redfs")
    with redfs.Ring(path.parent) as ring, redfs.File(path, "w") as file:
        block = ring.allocate(MIB)
        block[:] = os.urandom(MIB)
        yield lambda offset: ring.write([(file, offset, block)]), lambda: ring.sync(file)


class Writer:
    """A process of its own: `redfs up` would wait for ever to close a file that it inherited."""

    def __init__(self, opened: contextlib.AbstractContextManager[Calls]) -> None:
        self.syncs = multiprocessing.RawValue(ctypes.c_int64)
        self.longest = multiprocessing.RawValue(ctypes.c_double)
        self.stopping = multiprocessing.Event()
        self.process = multiprocessing.get_context("fork").Process(target=self.run, args=[opened])
        self.process.start()

    def run(self, opened: contextlib.AbstractContextManager[Calls]) -> None:
        """A write and the sync that follows it count as one call."""
        with opened as (write, sync):
            for number in itertools.count(1):
                if self.stopping.wait(PAUSE_SECONDS):
                    break
                start = time.monotonic()
                write(number * MIB)
                if number % WRITES_PER_SYNC == 0:
                    sync()
                    self.syncs.value += 1
                self.longest.value = max(self.longest.value, time.monotonic() - start)

    def await_progress(self) -> None:
        wanted = self.syncs.value + 3
        while self.syncs.value < wanted and self.process.is_alive():
            time.sleep(PAUSE_SECONDS)

    def finish(self) -> float:
        self.process.join()
        if self.process.exitcode != 0:
            sys.exit("a writer failed")
        return float(self.longest.value)


def strike(cluster: Cluster, number: int, servers: list[str], seconds: float) -> Figures:
    """The fault lasts until both writers have gone on."""
    writers = {"fuse": Writer(through_fuse(cluster.path / "fuse")),
               "ring": Writer(through_ring(cluster.path / "ring"))}
    try:
        for writer in writers.values():
            writer.await_progress()
        cluster.signal(number, *servers)
        time.sleep(seconds)
        if "meta" in servers:
            cluster.up()
        for writer in writers.values():
            writer.await_progress()
    finally:
        for writer in writers.values():
            writer.stopping.set()
        if number == signal.SIGSTOP:
            cluster.signal(signal.SIGCONT, *servers)
        cluster.up()
    return {name: writer.finish() for name, writer in writers.items()}


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, Figures]:
    shell_function("install_packages", "python")
    sys.path.insert(0, str(build_python_package(sys.executable, scratch)))
    results: dict[str, Figures] = {name: {"fuse": 0, "ring": 0} for name in FAULTS}
    with new_cluster(scratch) as cluster:
        for number in range(1, arguments.runs + 1):
            for name, fault in FAULTS.items():
                stalls = strike(cluster, *fault)
                progress(f"run {number}/{arguments.runs}: {name}: {max(stalls.values()):.2f} s")
                results[name] = {key: max(stalls[key], results[name][key]) for key in stalls}
                cluster.unmount()  # So that no node is still being avoided.
                cluster.mount()
    return results


def report(results: dict[str, Figures]) -> None:
    print(f"\n{'Longest call of all runs, s':30}{'FUSE':>7}{'ring':>7}")
    for name, figures in results.items():
        print(f"{name:30}{figures['fuse']:7.2f}{figures['ring']:7.2f}")
