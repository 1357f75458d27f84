"""Repair of two wiped nodes: its rate when idle, and what it takes from foreground IO."""

import argparse
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from benchmark_common import (GIB, MIB, REDFS, STREAM, Cluster, Figures, fio, gib, median_of_each,
                              new_cluster, positive, progress, require_space, run)

DIRECT = ["--ioengine=io_uring", "--direct=1", "--bs=1M", "--iodepth=16", "--fallocate=none"]
WIPED = ("node1", "node2")
FOREGROUND_BYTES = GIB // 2
WARM_UP_SECONDS = 4  # The files of new devices grow meanwhile, which is not repair's doing.
TIME_LIMIT_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repair-gib", type=gib, default=4 * GIB, metavar="N",
                        help="the size of the file (default 4)")
    parser.add_argument("--repair-seconds", type=positive, default=6, metavar="N",
                        help="of each run of foreground IO (default 6)")


def upkeep(cluster: Cluster) -> dict[str, Any]:
    return dict(json.loads(run(REDFS, "status", cluster.folder, "--json"))["upkeep"])


def repair_bytes(cluster: Cluster) -> int:
    state = upkeep(cluster)
    return int(state["read_bytes"] + state["written_bytes"])


def wipe(cluster: Cluster) -> None:
    cluster.signal(signal.SIGKILL, *WIPED)
    for node in WIPED:
        shutil.rmtree(cluster.folder / node)
    os.sync()


def await_repair(cluster: Cluster, deadline: float) -> None:
    while not upkeep(cluster)["protected"]:
        if time.monotonic() > deadline:
            sys.exit(f"the repair has not ended: {upkeep(cluster)}")
        time.sleep(0.2)


def idle_repair(cluster: Cluster) -> Figures:
    """From when the empty nodes have joined until all is whole, noticing and counting included."""
    wipe(cluster)
    before = upkeep(cluster)
    cluster.up()
    start = time.monotonic()
    await_repair(cluster, start + TIME_LIMIT_SECONDS)
    seconds = time.monotonic() - start
    after = upkeep(cluster)
    read, written = (after[key] - before[key] for key in ("read_bytes", "written_bytes"))
    return {"mib_per_s": (read + written) / MIB / seconds, "read_part": read / (read + written)}


def foreground(cluster: Cluster, arguments: argparse.Namespace) -> Figures:
    """Writes and then reads a file of its own, which never lacks a shard. Also returns how fast
    repair was meanwhile."""
    folder = cluster.path / "foreground"
    folder.mkdir(exist_ok=True)

    def rate(direction: str, seconds: float) -> float:
        load = [*STREAM, "--time_based", f"--runtime={seconds * 1000:.0f}ms"]
        return fio(folder, direction, FOREGROUND_BYTES, load, {})["mib_per_s"]

    rate("write", WARM_UP_SECONDS)
    before, start = repair_bytes(cluster), time.monotonic()
    rates = {way: rate(way, arguments.repair_seconds) for way in ("write", "read")}
    rates["repair"] = (repair_bytes(cluster) - before) / MIB / (time.monotonic() - start)
    shutil.rmtree(folder)
    return rates


def under_load(cluster: Cluster, arguments: argparse.Namespace) -> Figures:
    wipe(cluster)
    cluster.up()
    during = foreground(cluster, arguments)
    if upkeep(cluster)["protected"] or during["repair"] == 0:
        sys.exit("the repair did not run for as long as the load; raise --repair-gib")
    await_repair(cluster, time.monotonic() + TIME_LIMIT_SECONDS)
    alone = foreground(cluster, arguments)
    return {**{f"{key}_during_mib_per_s": rate for key, rate in during.items()},
            **{f"{key}_alone_mib_per_s": rate for key, rate in alone.items()}}


def disk_rates(scratch: Path, size: int) -> tuple[float, float]:
    write, read = (fio(scratch, way, size, DIRECT, {})["mib_per_s"] for way in ("write", "read"))
    (scratch / "stream").unlink()
    os.sync()
    return write, read


def measure(scratch: Path, arguments: argparse.Namespace) -> Figures:
    size = arguments.repair_gib
    require_space(scratch, size + 2 * FOREGROUND_BYTES)
    rounds = []
    with new_cluster(scratch) as cluster:
        cluster.stream("write", size)
        for number in range(arguments.runs):
            progress(f"repair: round {number + 1} of {arguments.runs}")
            write, read = disk_rates(scratch, min(size, GIB))
            idle = idle_repair(cluster)
            # What the disk does with the same mixture of reads and writes.
            disk = 1 / (idle["read_part"] / read + (1 - idle["read_part"]) / write)
            rounds.append({"idle_mib_per_s": idle["mib_per_s"], "disk_mib_per_s": disk,
                           **under_load(cluster, arguments)})
    return median_of_each(rounds)


def report(results: Figures) -> None:
    idle, disk = results["idle_mib_per_s"], results["disk_mib_per_s"]
    print(f"\nRepair: {idle:.0f} MiB/s of reads plus writes when idle, {idle / disk:.0%} of the "
          f"disk's {disk:.0f} MiB/s")
    print(f"        {results['repair_during_mib_per_s']:.0f} MiB/s under load")
    for direction in ("write", "read"):
        during, alone = (results[f"{direction}_{when}_mib_per_s"] for when in ("during", "alone"))
        print(f"        foreground {direction}s {during:.0f} MiB/s during it and {alone:.0f} MiB/s "
              f"without: it takes {1 - during / alone:.0%}")
