"""Runs the same training workloads on several file systems, in turn, and prints JSON.

`scripts/benchmark --only peers` starts the file systems, and runs this with an interpreter that
has PyTorch and the redfs package. It needs root, to drop the kernel's caches, and an idle machine.
Every measurement gets new files, so no earlier read can have warmed a server's cache.
"""

import argparse
import json
import os
import random
import select
import shutil
import signal
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import steps_ring
from benchmark_common import machine_seconds, positive, progress
from steps import GIB, MIB, Done, Step, Task
from workloads import WORKLOADS, Workload

RUN_SECONDS = 5  # At scale 1, a workload stops after this long or at its quota.
GRACE_SECONDS = 90  # A step that overruns by this much has hung.

Call = Callable[[], Done | None]


def fork(call: Call, gate: tuple[int, int]) -> tuple[int, int]:
    """Runs `call` in a new process group, once the pipe `gate` is closed. Returns the group's id
    and a pipe with the outcome."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, reader
    try:
        os.setpgid(0, 0)
        os.close(gate[1])
        os.read(gate[0], 1)
        os.write(writer, json.dumps(call() or Done(0)).encode())
    except BaseException as error:
        os.write(writer, json.dumps(str(error)[:300] or repr(error)).encode())
    finally:
        os._exit(0)


@dataclass(frozen=True)
class Outcome:
    results: list[Done]
    seconds: float
    busy_seconds: float  # Of the whole machine.


def in_parallel(calls: Iterable[Call], seconds: float) -> Outcome:
    """Only children touch the file systems, so one that hangs cannot stop the rest."""
    gate, results = os.pipe(), []
    children = [fork(call, gate) for call in calls]
    busy, start = machine_seconds(), time.monotonic()
    for end in gate:
        os.close(end)
    try:
        for _, pipe in children:
            left = start + seconds + GRACE_SECONDS - time.monotonic()
            if not select.select([pipe], [], [], max(0, left))[0]:
                raise RuntimeError(f"no answer in {seconds + GRACE_SECONDS:.0f} s")
            outcome = json.loads(os.read(pipe, 4096) or '"killed by a signal"')
            if isinstance(outcome, str):
                raise RuntimeError(outcome)
            results.append(Done(*outcome))
        return Outcome(results, time.monotonic() - start, machine_seconds() - busy)
    finally:
        for pid, pipe in children:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            select.select([pipe], [], [], 1)  # Ready once it has exited; a stuck one is left.
            os.close(pipe)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def run_step(step: Step, tasks: list[Task], seconds: float) -> Outcome:
    def call(task: Task) -> Done:
        return step(replace(task, deadline=time.monotonic() + seconds))

    return in_parallel([partial(call, task) for task in tasks], seconds)


def settle(seconds: float, drop_caches: bool) -> None:
    """Flushes, gives background work some time to end, and empties the kernel's caches."""
    os.sync()
    for _ in range(round(seconds * 10)):
        before = machine_seconds()
        time.sleep(0.1)
        if machine_seconds() - before < 0.025:
            break
    if drop_caches:
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3")


@dataclass(frozen=True)
class Sample:
    rate: float
    cpu: float  # Seconds per GiB or per 1,000 operations.
    seconds: float
    cut_short: bool  # The preparation ran out of time.


def measure(load: Workload, roots: list[Path], seed: str, scale: float) -> Sample:
    """`roots` is one new folder, as each mount sees it."""
    share = load.quota * scale * random.Random(seed).uniform(0.95, 1.05) / load.processes
    quota = max(2, round(share))
    tasks = [Task(roots[0] / str(n), f"{seed}/{n}", quota) for n in range(load.processes)]

    def untimed(step: Step) -> list[Task]:
        made = run_step(step, tasks, load.prepare_seconds * scale).results
        return [replace(task, quota=int(done.amount)) for task, done in zip(tasks, made)]

    for level in [roots[0]], [task.home for task in tasks]:
        in_parallel([partial(os.mkdir, path) for path in level], 0)
    if load.prepare:
        tasks = untimed(load.prepare)
    cut_short = any(task.quota < quota * 0.9 for task in tasks)
    in_parallel([partial(settle, 3 * scale, drop_caches=load.prepare is not None)], 3 * scale)
    if load.warm:
        tasks = untimed(load.run)
    if load.cold:
        tasks = [replace(task, home=roots[-1] / task.home.name) for task in tasks]
    outcome = run_step(load.run, tasks, RUN_SECONDS * scale)
    seconds = outcome.results[0].seconds or outcome.seconds
    if not (amount := sum(done.amount for done in outcome.results)):
        raise RuntimeError("nothing was done in time")
    cpu = outcome.busy_seconds / amount * (GIB / MIB if load.unit == "MiB/s" else 1000)
    return Sample(amount / seconds, cpu, seconds, cut_short)


def remove(root: Path) -> None:
    for path in root.glob("*/000000?.bin"):
        with suppress(OSError):  # MooseFS holds an unlinked file's space for many minutes.
            os.truncate(path, 0)
    if root.exists():
        shutil.rmtree(root)


@dataclass
class Result:
    samples: list[Sample] = field(default_factory=list)
    error: str | None = None
    rate: float = 0  # The median, as is the next.
    cpu: float = 0


def compare(load: Workload, mounts: dict[str, list[Path]],
            arguments: argparse.Namespace) -> dict[str, Result]:
    ways = {label: (load, folders) for label, folders in mounts.items()}
    for label, folders in mounts.items():
        for interface, step in ("C", load.c_ring), ("Python", load.python_ring):
            if step and steps_ring.serves(folders[0]):
                ways[f"{label} {interface}"] = load._replace(run=step), folders
    results = {label: Result() for label in ways}
    for run in range(arguments.runs):
        for label, result in [item for item in results.items() if not item[1].error]:
            way, folders = ways[label]
            name = f"fsbench-{os.urandom(6).hex()}"
            roots = [folder / name for folder in folders]
            try:
                result.samples.append(
                    measure(way, roots, f"{arguments.seed}/{load.name}/{run}", arguments.scale))
                result.rate = statistics.median(sample.rate for sample in result.samples)
                result.cpu = statistics.median(sample.cpu for sample in result.samples)
            except RuntimeError as failure:
                result.error, result.rate, result.cpu = str(failure), 0, 0
            try:
                in_parallel([partial(remove, roots[0])], 3 * load.prepare_seconds * arguments.scale)
            except RuntimeError as failure:
                progress(f"could not remove {roots[0]}: {failure}")
    return results


def main() -> None:
    names = [load.name for load in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="a,b", default=",".join(names), help=", ".join(names))
    parser.add_argument("--scale", type=positive, default=1, help="multiplies sizes and times")
    parser.add_argument("--runs", type=int, default=3, help="default 3")
    parser.add_argument("--seed", default=os.urandom(4).hex(), help="default: random")
    parser.add_argument("--on", nargs="+", action="append", required=True, metavar="WORD",
                        help="a label, a folder, and optionally that folder on a second mount")
    arguments = parser.parse_args()
    mounts = {label: [Path(name).absolute() for name in rest] for label, *rest in arguments.on}
    if not all(folders and all(map(Path.is_dir, folders)) for folders in mounts.values()):
        parser.error("--on takes a label and existing folders")
    if unknown := set(arguments.only.split(",")) - set(names):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    report = {}
    for load in WORKLOADS:
        if load.name in arguments.only.split(","):
            results = compare(load, mounts, arguments)
            cells = (f"{label} {result.error or f'{result.rate:,.0f} ({result.cpu:.2g})'}"
                     for label, result in results.items())
            progress(f"{load.name}, {load.unit}: {'; '.join(cells)}")
            report[load.name] = {"unit": load.unit, "results": {
                label: asdict(result) for label, result in results.items()}}
    print(json.dumps({"seed": arguments.seed, "scale": arguments.scale, "workloads": report}))


if __name__ == "__main__":
    main()
