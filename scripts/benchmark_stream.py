"""One sequential stream through FUSE, against the best that fio gets from the disk."""

import argparse
import os
from pathlib import Path

from benchmark_common import (EXPANSION, Figures, fio, gib, medians, new_cluster, print_streams,
                              progress, require_space)

# The disk's rate is the best median among these loads. The first write makes the file.
DISK = ["--direct=1", "--ioengine=io_uring"]
DISK_LOADS = {
    "write": {"new file, 1M x 32": ["--bs=1M", "--iodepth=32"],
              "overwrite, 1M x 32": ["--bs=1M", "--iodepth=32"],
              "overwrite, 4M x 8": ["--bs=4M", "--iodepth=8"]},
    "read": {"1M x 32": ["--bs=1M", "--iodepth=32"],
             "4M x 8": ["--bs=4M", "--iodepth=8"]},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stream-gib", type=gib, default="4", metavar="N", dest="stream_bytes",
                        help="default 4")


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, Figures]:
    size, runs = arguments.stream_bytes, arguments.runs
    require_space(scratch, size)
    samples: dict[str, list[Figures]] = {}

    def record(name: str, figures: Figures) -> None:
        samples.setdefault(name, []).append(figures)
        progress(f"run {len(samples[name])}/{runs}: {name}: {figures['mib_per_s']:.0f} MiB/s")

    for _ in range(runs):
        for direction, loads in DISK_LOADS.items():
            for name, load in loads.items():
                record(f"disk {direction} ({name})", fio(scratch, direction, size, DISK + load, {}))
        (scratch / "stream").unlink()
        os.sync()
        with new_cluster(scratch) as cluster:
            record("redfs write", cluster.stream("write", size))
            cluster.unmount()
            cluster.mount()
            record("redfs read", cluster.stream("read", size))

    results = {name: medians(figures) for name, figures in samples.items()}
    for direction, expansion in (("write", EXPANSION), ("read", 1)):
        disk = max(figures["mib_per_s"] for name, figures in results.items()
                   if name.startswith(f"disk {direction}"))
        ours = results[f"redfs {direction}"]
        ours["share_of_disk"] = ours["mib_per_s"] * expansion / disk
    return results


def report(results: dict[str, Figures]) -> None:
    print_streams(results, name_width=32)
    print(f"\nRead:   {results['redfs read']['share_of_disk']:.0%} of the disk's best rate")
    print(f"Write:  {results['redfs write']['share_of_disk']:.0%} of the disk's best rate "
          f"divided by {EXPANSION}")
