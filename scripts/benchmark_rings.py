"""Reads through a ring, against fio through FUSE, Python and the disk.

Run as a program, this is the Python reader.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmark_common import (GIB, MIB, REDFS, Cluster, Figures, build_python_package, gib,
                              machine_seconds, medians, new_cluster, positive, process_seconds,
                              progress, require_space, run, shell_function)

PYTHON = "/usr/bin/python3"  # The only one that sees Debian's pybind11.
BLOCK = 128 << 10
DEPTH = 128  # Of every 128 KiB load through a ring.
# A batch of DEPTH fills as much memory as C's reader does. This one outgrows the processor's cache.
LARGE_BATCH = 512

# fio's rate is the best median among its loads, all with O_DIRECT.
FUSE_LOADS = [("psync", 4, 1), ("psync", 16, 1), ("libaio", 1, 64), ("libaio", 2, 64),
              ("io_uring", 1, 64), ("io_uring", 2, 64)]
DISK_LOADS = [("io_uring", 1, 32), ("io_uring", 1, DEPTH)]

Loads = dict[str, Callable[[], Figures]]


def _fio_loads(label: str, file: Path, block: int, seconds: float,
               shapes: list[tuple[str, int, int]]) -> Loads:
    def load(engine: str, jobs: int, depth: int) -> Callable[[], Figures]:
        def measure() -> Figures:
            output = run("fio", "--name=random", f"--filename={file.name}", "--readonly",
                         "--rw=randread", f"--bs={block}", "--direct=1", f"--ioengine={engine}",
                         f"--numjobs={jobs}", f"--iodepth={depth}", "--norandommap", "--time_based",
                         f"--runtime={max(round(seconds * 1000), 1)}ms", "--group_reporting",
                         "--output-format=json", cwd=file.parent)
            read = json.loads(output[output.index("{"):])["jobs"][0]["read"]
            return {"mib_per_s": read["bw_bytes"] / MIB, "requests_per_s": read["iops"]}
        return measure

    return {f"{label} ({engine}, {jobs} x {depth})": load(engine, jobs, depth)
            for engine, jobs, depth in shapes}


def _bench(cluster: Cluster, load: str, through: str, *options: str) -> Figures:
    def seconds() -> Figures:
        job = os.times().children_user + os.times().children_system
        return {"machine": machine_seconds(), "client": job + process_seconds([cluster.daemon])}

    before = seconds()
    output = run(REDFS, "bench", cluster.path / "stream", f"--load={load}", f"--through={through}",
                 "--json", *options)
    after = seconds()
    [result] = json.loads(output)["results"]
    cpu = {f"{name}_cpu_s_per_gib": (after[name] - before[name]) * GIB / result["bytes"]
           for name in before}
    return {"mib_per_s": result["mib_per_s"], "requests_per_s": result["requests_per_s"], **cpu}


def _python(cluster: Cluster, site: Path, memory: str, seconds: float,
            batch: int = DEPTH) -> Figures:
    rate = float(run("env", f"PYTHONPATH={site}", PYTHON, __file__, cluster.path / "stream", memory,
                     str(seconds), str(batch)))
    return {"mib_per_s": rate * BLOCK / MIB, "requests_per_s": rate}


def _interleave(loads: Loads, runs: int) -> dict[str, Figures]:
    samples: dict[str, list[Figures]] = {name: [] for name in loads}
    for number in range(1, runs + 1):
        for name, load in loads.items():
            samples[name].append(load())
            progress(f"run {number}/{runs}: {name}: {samples[name][-1]['mib_per_s']:.0f} MiB/s")
    return {name: medians(figures) for name, figures in samples.items()}


def _fill(cluster: Cluster, size: int) -> None:
    cluster.stream("write", size)
    cluster.unmount()
    cluster.mount()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rings-gib", type=gib, default="2", metavar="N", dest="rings_bytes",
                        help="default 2")
    parser.add_argument("--rings-seconds", type=positive, default=3, metavar="N",
                        help="length of each random load (default 3)")


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, Figures]:
    size = arguments.rings_bytes
    require_space(scratch, 2 * size)
    require_space(arguments.tmpfs, size)
    with tempfile.TemporaryDirectory(prefix=scratch.name, dir=arguments.tmpfs) as tmpfs:
        return compare(scratch, Path(tmpfs), size, arguments.runs, arguments.rings_seconds)


def compare(disk: Path, tmpfs: Path, size: int, runs: int, seconds: float) -> dict[str, Figures]:
    """`disk` and `tmpfs` are empty folders. The entry "ratios" compares the others."""
    if "REDFS_BUILD" not in os.environ:
        shell_function("install_packages", "python")
    site = build_python_package(PYTHON, disk)
    limit = f"--time={seconds}"

    def ring_128k() -> Figures:
        return _bench(cluster, "rand-read-128k", "ring", limit, f"--depth={DEPTH}")

    with new_cluster(tmpfs) as cluster:
        _fill(cluster, size)
        results = _interleave({
            **_fio_loads("4K fuse", cluster.path / "stream", 4096, seconds, FUSE_LOADS),
            "4K ring": lambda: _bench(cluster, "rand-read-4k", "ring", limit),
            "1M stream fuse": lambda: _bench(cluster, "seq-read", "fuse"),
            "1M stream ring": lambda: _bench(cluster, "seq-read", "ring"),
            "128K ring": ring_128k,
            "128K Python, shared memory": lambda: _python(cluster, site, "shared", seconds),
            "128K Python, large batches":
                lambda: _python(cluster, site, "shared", seconds, LARGE_BATCH),
            "128K Python, other memory": lambda: _python(cluster, site, "other", seconds),
        }, runs)
    with new_cluster(disk) as cluster:
        _fill(cluster, size)
        run("fio", "--name=raw", "--filename=raw", "--rw=write", "--bs=1M", f"--size={size}",
            "--direct=1", "--end_fsync=1", cwd=disk)
        results |= _interleave({**_fio_loads("128K disk", disk / "raw", BLOCK, seconds, DISK_LOADS),
                                "128K ring on the disk": ring_128k}, runs)
        (disk / "raw").unlink()

    def ratio(name: str, others: str, figure: str = "mib_per_s") -> float:
        best = max(figures[figure] for other, figures in results.items()
                   if other == others or other.startswith(f"{others} ("))
        return results[name][figure] / best

    return results | {"ratios": {
        "4K rate, ring to the best of fio through FUSE": ratio("4K ring", "4K fuse"),
        "stream CPU, ring to FUSE, whole machine":
            ratio("1M stream ring", "1M stream fuse", "machine_cpu_s_per_gib"),
        "stream CPU, ring to FUSE, job and daemon":
            ratio("1M stream ring", "1M stream fuse", "client_cpu_s_per_gib"),
        "128K rate, Python to C": ratio("128K Python, shared memory", "128K ring"),
        "128K rate, Python in large batches to C": ratio("128K Python, large batches", "128K ring"),
        "128K rate, Python with a copy to C": ratio("128K Python, other memory", "128K ring"),
        "128K rate, ring to the best of the disk": ratio("128K ring on the disk", "128K disk"),
    }}


def report(results: dict[str, Figures]) -> None:
    print(f"\n{'Reads, on a tmpfs unless stated':32}{'MiB/s':>7}{'min':>7}{'max':>7}"
          f"{'requests/s':>12}   CPU s/GiB: machine  client")
    for name, figures in results.items():
        if name != "ratios":
            rates = "".join(f"{figures[f'{kind}mib_per_s']:7.0f}" for kind in ("", "min_", "max_"))
            cpu = "".join(f"{value:8.2f}" for key, value in figures.items() if "_cpu_" in key)
            print(f"{name:32}{rates}{figures['requests_per_s']:12.0f}{'':13}{cpu}".rstrip())
    print()
    for name, value in results["ratios"].items():
        print(f"{value:6.2f}  {name}")


def _read_from_python(path: str, memory: str, seconds: float, batch: int) -> float:
    """Returns the requests per second."""
    import redfs

    with redfs.Ring(path, entries=DEPTH) as ring, redfs.File(path) as file:
        size = batch * BLOCK
        whole = ring.allocate(size) if memory == "shared" else memoryview(bytearray(size))
        buffers = [whole[start:start + BLOCK] for start in range(0, size, BLOCK)]
        offsets = range(0, file.size(), BLOCK)

        def read_batch() -> None:
            chosen = random.choices(offsets, k=batch)
            if sum(ring.read(zip([file] * batch, chosen, buffers))) != size:
                sys.exit(f"{path}: a read was short")

        read_batch()  # Takes the page faults, which `redfs bench` leaves out too.
        batches, start = 0, time.monotonic()
        while not batches or time.monotonic() - start < seconds:
            read_batch()
            batches += 1
        return batches * batch / (time.monotonic() - start)


if __name__ == "__main__":
    print(_read_from_python(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4])))
