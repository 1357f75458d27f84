"""What the parts of scripts/benchmark share: clusters, fio and processor time."""

import argparse
import contextlib
import json
import os
import select
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REDFS = ROOT / os.environ.get("REDFS_BUILD", "build") / "redfs"
MIB = 1 << 20
GIB = 1 << 30
EXPANSION = 1.5  # Of the default 4+2 code.
STREAM = ["--ioengine=psync", "--bs=1M", "--fallocate=none"]

Figures = dict[str, float]


def run(*command: str | Path, cwd: Path | None = None) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def positive(text: str) -> float:
    """The type of an option that is a time or a scale."""
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above zero")
    return float(text)


def gib(text: str) -> int:
    """The type of an option in GiB: bytes, in a whole number of the largest block of any load."""
    return max(1, round(positive(text) * GIB / (4 * MIB))) * 4 * MIB


def require_space(folder: Path, file_bytes: float) -> None:
    """Exits unless `folder` has room for a cluster that holds this much."""
    needed = file_bytes * EXPANSION + 2 * GIB
    if not folder.is_dir() or shutil.disk_usage(folder).free < needed:
        sys.exit(f"{folder} needs {needed / GIB:.0f} GiB free; see --dir, --tmpfs and the sizes")


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def shell_function(*words: str) -> str:
    """Calls a function of scripts/common.sh."""
    return run("bash", "-c", 'source "$0" && "$@"', ROOT / "scripts/common.sh", *words)


def build_python_package(python: str | Path, folder: Path) -> Path:
    """Returns what PYTHONPATH must hold for that interpreter to find it."""
    progress("building the Python package")
    run(python, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--target",
        folder / "python", ROOT / "usrbio/python")
    return folder / "python"


def process_seconds(pids: list[int]) -> float:
    """Processor time so far. The clock's id is the one that clock_getcpuclockid(3) gives."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def machine_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def await_idle(seconds: float) -> None:
    """Gives background work up to this long to end."""
    for _ in range(round(seconds * 10)):
        before = machine_seconds()
        time.sleep(0.1)
        if machine_seconds() - before < 0.025:
            break


def daemon_of(mount: Path) -> int:
    return int(json.loads(run(REDFS, "stats", mount, "--json"))["pid"])


def fio(folder: Path, direction: str, size: int, load: list[str],
        watched: dict[str, list[int]]) -> Figures:
    """Moves `size` bytes of one file. A write's time includes its final fsync."""
    def seconds() -> Figures:
        used = {name: process_seconds(pids) for name, pids in watched.items()}
        return {"machine": machine_seconds(), **used}

    before = seconds()
    output = run("fio", "--name=stream", "--filename=stream", f"--rw={direction}", f"--size={size}",
                 "--end_fsync=1", "--output-format=json", *load, cwd=folder)
    after = seconds()
    job = json.loads(output[output.index("{"):])["jobs"][0]
    moved = job[direction]["io_bytes"]
    milliseconds = max(job[direction]["runtime"], job["job_runtime"], 1)
    cpu = {f"{name}_cpu_s_per_gib": (after[name] - before[name]) * GIB / moved for name in before}
    return {"mib_per_s": moved / MIB * 1000 / milliseconds, **cpu}


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "mnt"
        self.daemon = 0
        self.killed: set[str] = set()

    def up(self) -> None:
        """Starts the cluster, or whatever is dead of it."""
        run(REDFS, "up", self.folder)
        self.killed.clear()

    def signal(self, number: int, *servers: str) -> None:
        """After SIGKILL, returns once the servers have gone."""
        for server in servers:
            with open(os.pidfd_open(int((self.folder / server / "pid").read_text()))) as pidfd:
                signal.pidfd_send_signal(pidfd.fileno(), number)
                if number == signal.SIGKILL:
                    select.select([pidfd], [], [], 60)
                    self.killed.add(server)

    def mount(self) -> None:
        self.path.mkdir(exist_ok=True)
        run(REDFS, "mount", self.folder / "cluster.toml", self.path)
        self.daemon = daemon_of(self.path)

    def unmount(self) -> None:
        """Returns once the daemon has gone, and its caches with it."""
        subprocess.run(["fusermount3", "-uzq", self.path])
        if self.daemon:
            with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(self.daemon)) as pidfd:
                select.select([pidfd], [], [], 60)
        self.daemon = 0

    def processes(self) -> dict[str, list[int]]:
        servers = [int(file.read_text()) for file in self.folder.glob("*/pid")
                   if file.parent.name not in self.killed]
        return {"daemon": [self.daemon], "servers": servers}

    def stream(self, direction: str, size: int) -> Figures:
        return fio(self.path, direction, size, STREAM, self.processes())


@contextlib.contextmanager
def new_cluster(scratch: Path) -> Iterator[Cluster]:
    cluster = Cluster(scratch / "cluster")
    try:
        cluster.up()
        cluster.mount()
        yield cluster
    finally:
        cluster.unmount()
        if (cluster.folder / "cluster.toml").exists():
            run(REDFS, "down", cluster.folder, "--force")
            shutil.rmtree(cluster.folder)
        os.sync()  # So that freeing the space does not slow the next measurement.


def median_of_each(samples: list[Figures]) -> Figures:
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def medians(samples: list[Figures]) -> Figures:
    rates = [sample["mib_per_s"] for sample in samples]
    return {**median_of_each(samples), "min_mib_per_s": min(rates), "max_mib_per_s": max(rates)}


def print_streams(results: dict[str, Figures], name_width: int) -> None:
    """A row for each of the results of medians()."""
    print(f"\n{'':{name_width}}{'MiB/s':>7}{'min':>7}{'max':>7}"
          "   CPU s/GiB: machine  daemon servers")
    for name, figures in results.items():
        rates = "".join(f"{figures[f'{kind}mib_per_s']:7.0f}" for kind in ("", "min_", "max_"))
        cpu = "".join(f"{value:8.2f}" for key, value in figures.items() if "_cpu_" in key)
        print(f"{name:{name_width}}{rates}{'':13}{cpu}")
