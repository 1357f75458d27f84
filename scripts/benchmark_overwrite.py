"""Space and sequential reads of a file that was overwritten at random, once it has settled."""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from benchmark_common import (MIB, REDFS, STREAM, Cluster, Figures, fio, gib, new_cluster, positive,
                              progress, require_space, run)

SETTLE_LIMIT_SECONDS = 1800


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite-gib", type=gib, default="1", metavar="N", help="default 1")
    parser.add_argument("--overwrite-times", type=positive, default=10, metavar="N",
                        help="default 10")
    parser.add_argument("--overwrite-kib", type=int, default=64, metavar="N",
                        help="the size of each write (default 64)")


def settle(cluster: Cluster) -> int:
    """Returns the bytes in use, once nothing has been left to compact or delete for a second."""
    deadline, calm = time.monotonic() + SETTLE_LIMIT_SECONDS, 0
    while calm < 3:
        assert time.monotonic() < deadline, "compaction did not end"
        time.sleep(0.5)
        status = json.loads(run(REDFS, "status", cluster.folder / "cluster.toml", "--json"))
        busy = status["reclaim"]["queued_files"] + status["pending_shard_deletions"]
        calm = 0 if busy else calm + 1
    return int(status["used_bytes"])


def read_rate(cluster: Cluster, folder: Path, size: int) -> float:
    cluster.unmount()
    cluster.mount()
    return fio(folder, "read", size, STREAM, {})["mib_per_s"]


def measure(scratch: Path, arguments: argparse.Namespace) -> Figures:
    size, unit = arguments.overwrite_gib, arguments.overwrite_kib * 1024
    require_space(scratch, size * (2 + min(arguments.overwrite_times, 6)))
    with new_cluster(scratch) as cluster:
        old, fresh = cluster.path / "old", cluster.path / "fresh"
        os.mkdir(old)
        os.mkdir(fresh)
        fio(old, "write", size, STREAM, {})
        progress(f"overwrite: {arguments.overwrite_times:g} times {size // MIB} MiB")
        run("fio", "--name=overwrite", "--filename=stream", "--rw=randwrite", "--norandommap",
            f"--bs={unit}", f"--size={size}", f"--io_size={int(size * arguments.overwrite_times)}",
            "--fallocate=none", "--end_fsync=1", cwd=old)
        began = time.monotonic()
        used = settle(cluster)
        seconds = time.monotonic() - began
        fio(fresh, "write", size, STREAM, {})
        rounds = [(read_rate(cluster, fresh, size), read_rate(cluster, old, size))
                  for _ in range(arguments.runs)]
    return {"write_bytes": unit, "times": arguments.overwrite_times, "settle_seconds": seconds,
            "stored_per_byte": used / size,
            "fresh_mib_per_s": statistics.median(rates[0] for rates in rounds),
            "settled_mib_per_s": statistics.median(rates[1] for rates in rounds)}


def report(results: Figures) -> None:
    fresh, settled = results["fresh_mib_per_s"], results["settled_mib_per_s"]
    print(f"\nOverwritten {results['times']:g} times in {results['write_bytes'] // 1024} KiB "
          f"writes: settled after {results['settle_seconds']:.0f} s at "
          f"{results['stored_per_byte']:.2f} times its size, parity included;\n"
          f"reads at {settled:.0f} MiB/s, {settled / fresh:.0%} of a fresh file's {fresh:.0f}")
