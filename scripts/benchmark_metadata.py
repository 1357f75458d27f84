"""Lookups, layout fetches and creates by 1,000 simulated mounts, with 1 and 10 million files.

The calls go straight to one `redfs meta` on default settings, with no data nodes, on RocksDB and on
PostgreSQL. The files are made up and loaded in bulk: each has its entry, inode and file record, and
one in 16 a 4+2 layout, which keeps PostgreSQL to 4 GB. Lookups and fetches pick files at random.
The index from devices to groups is left out, or the server would set about repairing them. A
smaller store in which every file has a layout and is indexed gives the bytes for each file.
"""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmark_common import (GIB, REDFS, ROOT, Figures, await_idle, median_of_each, peak_mib,
                              positive, process_seconds, progress, require_space, run)

NEEDS_TESTS = True
PROGRAMS = REDFS.parent / "tests/meta"
BACK_ENDS = ["RocksDB", "PostgreSQL"]
CALLS = ["lookup", "layout", "create"]
MOUNTS = 1000
LAYOUT_PERIOD = 16
FILES_PER_DIRECTORY = 1000
WARM_UP_ROUNDS = {"lookup": 5, "layout": 2, "create": 1}  # The caches start empty.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metadata-millions", type=positive, default=10, metavar="N",
                        help="files in the large store; the small one has a tenth (default 10)")
    parser.add_argument("--metadata-seconds", type=positive, default=1, metavar="N",
                        help="length of a round (default 1)")
    parser.add_argument("--metadata-store", action="append", choices=BACK_ENDS,
                        help="only this back end")


def descendants(pid: int) -> list[int]:
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return [found for child in children for found in (child, *descendants(child))]


@contextlib.contextmanager
def new_store(folder: Path, back_end: str) -> Iterator[int | None]:
    """Makes folder/meta.toml. Yields the process under which PostgreSQL runs, if it does."""
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        run(REDFS, "init", folder, "--metadata", "127.0.0.1")
        config = folder / "meta.toml"
        config.touch(0o600)
        text = 'cluster = "cluster.toml"\nstate = "state"\nrun_directory = "."\n'
        text += 'listen = "127.0.0.1:0"\nmetrics = "off"\n'
        keeper = None
        if back_end == "PostgreSQL":
            folder.parent.chmod(0o755)
            # With these two settings the bulk load is written once, and not to the log as well.
            keeper = stack.enter_context(subprocess.Popen(
                ["env", f"TMPDIR={folder.parent}", ROOT / "tests/mount/postgres.py",
                 "--wal_level=minimal", "--max_wal_senders=0",
                 "sh", "-c", "printenv REDFS_TEST_POSTGRES && cat"],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            assert keeper.stdout
            text += f'database = "{keeper.stdout.readline().strip()}"\n'
        config.write_text(text)
        yield keeper.pid if keeper else None


def fill(folder: Path, directories: int, layout_period: int, *flags: str) -> Figures:
    start = time.monotonic()
    output = run(PROGRAMS / "bulk_fill", folder / "meta.toml", str(directories), str(layout_period),
                 *flags)
    progress(f"loaded {directories * FILES_PER_DIRECTORY:,} files in "
             f"{time.monotonic() - start:.0f} s")
    return {name: int(number) / directories / FILES_PER_DIRECTORY
            for name, number in zip(["records", "bytes", "bytes_on_disk"], output.split())}


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[int]:
    """Runs the server, and makes folder/cluster.toml lead to it."""
    with subprocess.Popen([REDFS, "meta", folder / "meta.toml"]) as server:
        try:
            while not (folder / "address").exists():
                if server.poll() is not None:
                    raise SystemExit("the metadata server did not start")
                time.sleep(0.05)
            cluster = folder / "cluster.toml"
            address = (folder / "address").read_text().strip()
            cluster.write_text(re.sub(r"127\.0\.0\.1:\d+", address, cluster.read_text()))
            yield server.pid
        finally:
            server.terminate()


class Load:
    """A served store, and the simulated mounts that call it."""

    def __init__(self, stack: contextlib.ExitStack, folder: Path, back_end: str,
                 directories: int) -> None:
        self.database = stack.enter_context(new_store(folder, back_end))
        fill(folder, directories, LAYOUT_PERIOD)
        self.server = stack.enter_context(serving(folder))
        command = [PROGRAMS / "service_load", folder, directories, LAYOUT_PERIOD, MOUNTS]
        self.mounts = stack.enter_context(subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def used(self) -> Figures:
        by_process = {"server": process_seconds([self.server])}
        for pid in descendants(self.database) if self.database else []:
            with contextlib.suppress(OSError):
                by_process[str(pid)] = process_seconds([pid])
        return by_process

    def one_round(self, call: str, seconds: float) -> Figures:
        assert self.mounts.stdin and self.mounts.stdout
        before = self.used()
        print(call, seconds, file=self.mounts.stdin, flush=True)
        if not (answer := self.mounts.stdout.readline().split()):
            raise SystemExit("the simulated mounts failed")
        count = int(answer[0])
        await_idle(3)  # What the round has left to do is its cost, and must not slow the next.
        costs = {name: (total - before.get(name, 0)) * 1e6 / count
                 for name, total in self.used().items()}
        return {f"{call}_per_s": count / float(answer[1]),
                f"{call}_server_cpu_us": costs.pop("server"),
                f"{call}_database_cpu_us": sum(costs.values())}


def compare(scratch: Path, back_end: str, sizes: dict[str, int],
            arguments: argparse.Namespace) -> dict[str, Figures]:
    """`sizes` are numbers of directories."""
    results: dict[str, Figures] = {size: {"files": directories * FILES_PER_DIRECTORY}
                                   for size, directories in sizes.items()}
    with contextlib.ExitStack() as stack:
        loads = {size: Load(stack, scratch / size, back_end, directories)
                 for size, directories in sizes.items()}
        os.sync()
        for call in CALLS:
            rounds = [{size: load.one_round(call, arguments.metadata_seconds)
                       for size, load in loads.items()}
                      for _ in range(WARM_UP_ROUNDS[call] + arguments.runs)][-arguments.runs:]
            for size, figures in results.items():
                figures |= median_of_each([each[size] for each in rounds])
        for size, load in loads.items():
            results[size]["server_peak_mib"] = peak_mib(load.server)
    return results


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, dict[str, Figures]]:
    large = max(10, round(arguments.metadata_millions * 1e6 / FILES_PER_DIRECTORY))
    require_space(scratch, arguments.metadata_millions * 0.3 * GIB)
    folder = scratch / "store"
    results: dict[str, dict[str, Figures]] = {}
    for back_end in arguments.metadata_store or BACK_ENDS:
        progress(f"metadata in {back_end}")
        with new_store(folder, back_end):
            results[back_end] = {"each_file": fill(folder, large // 100 + 1, 1, "indexed")}
        results[back_end] |= compare(scratch, back_end, {"small": large // 10, "large": large},
                                     arguments)
    return results


def report(results: dict[str, dict[str, Figures]]) -> None:
    for back_end, sizes in results.items():
        small, large, each = sizes["small"], sizes["large"], sizes["each_file"]
        print(f"\n{f'{back_end}, {MOUNTS} mounts':26}"
              f"{small['files']:>12,.0f}{large['files']:>12,.0f}"
              "  ratio (target 0.70)  CPU us a call: server, database")
        for call in CALLS:
            rates = small[f"{call}_per_s"], large[f"{call}_per_s"]
            print(f"{f'{call}s/s':26}{rates[0]:12,.0f}{rates[1]:12,.0f}{rates[1] / rates[0]:7.2f}"
                  f"{large[f'{call}_server_cpu_us']:36.0f}{large[f'{call}_database_cpu_us']:10.0f}")
        print(f"{'peak MiB (budget 512)':26}{small['server_peak_mib']:12.0f}"
              f"{large['server_peak_mib']:12.0f}")
        print(f"A 100 KiB file: {each['records']:.0f} records of {each['bytes']:.0f} bytes in all, "
              f"{each['bytes_on_disk']:.0f} on disk")
