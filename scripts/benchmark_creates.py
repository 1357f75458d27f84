"""64 mounts that create files in one directory, against separate directories.

The mounts are simulated, since a kernel makes one mount's creates in a directory take turns. A
`bare` create is the one call. A `checked` one first stats the directory and looks the name up, as
open(O_CREAT) does; no cache can answer those while other mounts change the directory.
"""

import argparse
import statistics
import sys
from pathlib import Path

from benchmark_common import REDFS, Figures, new_cluster, positive, progress, run

NEEDS_TESTS = True
LOAD = REDFS.parent / "tests/meta/create_load"
MOUNTS = 64
CALLS = ["bare", "checked"]
PLACES = {"shared": "one directory", "separate": "separate directories"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--creates-seconds", type=positive, default=3, metavar="N",
                        help="length of each load (default 3)")


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, Figures]:
    """Files made each second. The entry "ratios" compares one directory with separate ones."""
    runs, seconds = arguments.runs, arguments.creates_seconds
    if not LOAD.exists():
        sys.exit(f"{LOAD} is missing: run scripts/build --tests")
    samples: dict[str, list[float]] = {}
    for number in range(1, runs + 1):
        for calls in CALLS:
            for place, label in PLACES.items():
                with new_cluster(scratch) as cluster:
                    rate = float(run(LOAD, cluster.folder, str(MOUNTS), str(seconds), place, calls))
                samples.setdefault(f"{calls}, {label}", []).append(rate)
                progress(f"run {number}/{runs}: creates, {calls}, {label}: {rate:.0f}/s")
    results = {name: {"per_s": statistics.median(rates), "min_per_s": min(rates),
                      "max_per_s": max(rates)} for name, rates in samples.items()}

    def ratio(calls: str) -> float:
        shared, separate = (results[f"{calls}, {label}"]["per_s"] for label in PLACES.values())
        return shared / separate

    return results | {"ratios": {calls: ratio(calls) for calls in CALLS}}


def report(results: dict[str, Figures]) -> None:
    print(f"\n{f'Creates by {MOUNTS} simulated mounts':32}{'files/s':>8}{'min':>8}{'max':>8}")
    for name, figures in results.items():
        if name != "ratios":
            print(f"{name:32}" + "".join(f"{rate:8.0f}" for rate in figures.values()))
    print()
    for calls, value in results["ratios"].items():
        print(f"{value:6.2f}  {calls}, one directory to separate ones (target 0.70)")
