"""Runs the same training workloads on several file systems, in turn, and prints JSON.

`scripts/benchmark --only peers` starts the file systems, and runs this with an interpreter that
has PyTorch and the redfs package. It needs root, to drop the kernel's caches, and an idle machine.
Each measurement gets new files, so no earlier read can have warmed a server's cache. The exception
is million-list, whose files are made once and left for the caller to remove with the file system.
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
from benchmark_common import await_idle, machine_seconds, positive, progress
from peer_report import left_behind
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
        return step(replace(task, seconds=seconds).started())

    return in_parallel([partial(call, task) for task in tasks], seconds)


def settle(seconds: float, drop_caches: bool) -> None:
    """Flushes, gives background work some time to end, and empties the kernel's caches."""
    os.sync()
    await_idle(seconds)
    if drop_caches:
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3")


@dataclass(frozen=True)
class Sample:
    rate: float
    cpu: float  # Seconds per GiB or per 1,000 operations.
    seconds: float
    quota: int
    cut_short: bool  # The preparation ran out of time.


@dataclass(frozen=True)
class Way:
    """One column of a row."""
    load: Workload
    folders: list[Path]  # One folder, as each mount sees it.
    scale: float


@dataclass
class Trial:
    """A new folder, and the shares of the processes that work in it."""
    way: Way
    roots: list[Path]
    tasks: list[Task]
    cut_short: bool = False

    @staticmethod
    def begin(way: Way, seed: str) -> "Trial":
        load, name = way.load, f"fsbench-{os.urandom(6).hex()}"
        spread = 1 if load.lasting else random.Random(seed).uniform(0.95, 1.05)
        quota = max(2, round(load.quota * way.scale * spread / load.processes))
        roots = [folder / name for folder in way.folders]
        return Trial(way, roots,
                     [Task(roots[0] / str(n), f"{seed}/{n}", quota) for n in range(load.processes)])


def run_untimed(step: Step | None, trials: list[Trial]) -> None:
    """Runs `step` in all the trials at once, and cuts their quotas to what it got through."""
    if not step:
        return
    seconds = trials[0].way.load.prepare_seconds * trials[0].way.scale
    made = iter(run_step(step, [task for trial in trials for task in trial.tasks], seconds).results)
    for trial in trials:
        wanted = trial.tasks[0].quota
        trial.tasks = [replace(task, quota=int(next(made).amount)) for task in trial.tasks]
        trial.cut_short |= any(task.quota < wanted * 0.9 for task in trial.tasks)


def prepare(trials: list[Trial]) -> None:
    homes = [task.home for trial in trials for task in trial.tasks]
    for level in [trial.roots[0] for trial in trials], homes:
        in_parallel([partial(os.mkdir, path) for path in level], 0)
    run_untimed(trials[0].way.load.prepare, trials)


def measure(trial: Trial) -> Sample:
    load, scale = trial.way.load, trial.way.scale
    in_parallel([partial(settle, 3 * scale, drop_caches=load.prepare is not None)], 3 * scale)
    if load.warm:
        run_untimed(load.run, [trial])
    root = trial.roots[-1 if load.cold else 0]
    tasks = [replace(task, home=root / task.home.name) for task in trial.tasks]
    outcome = run_step(load.run, tasks, RUN_SECONDS * scale)
    first = outcome.results[0]
    seconds = first.seconds or outcome.seconds
    if not (amount := sum(done.amount for done in outcome.results)):
        raise RuntimeError("nothing was done in time")
    busy = first.busy_seconds or outcome.busy_seconds
    cpu = busy / amount * (GIB / MIB if load.unit == "MiB/s" else 1000)
    return Sample(amount / seconds, cpu, seconds, sum(task.quota for task in tasks),
                  trial.cut_short)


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


def measure_anew(way: Way, seed: str) -> Sample:
    trial = Trial.begin(way, seed)
    try:
        prepare([trial])
        return measure(trial)
    finally:
        try:
            in_parallel([partial(remove, trial.roots[0])], 3 * way.load.prepare_seconds * way.scale)
        except RuntimeError as failure:
            progress(f"could not remove {trial.roots[0]}: {failure}")


def ways_of(load: Workload, mounts: dict[str, list[Path]],
            arguments: argparse.Namespace) -> dict[str, Way]:
    ways = {label: Way(load, folders, arguments.scale) for label, folders in mounts.items()}
    for label, way in list(ways.items()):
        if arguments.tenfold:
            ways[f"{label} x10"] = replace(way, scale=10 * way.scale)
            continue
        for interface, step in ("C", load.c_ring), ("Python", load.python_ring):
            if step and steps_ring.serves(way.folders[0]):
                ways[f"{label} {interface}"] = replace(way, load=load._replace(run=step))
    return ways


def compare(load: Workload, ways: dict[str, Way], seed: str, runs: int) -> dict[str, Result]:
    results = {label: Result() for label in ways}
    lasting = {label: Trial.begin(way, seed) for label, way in ways.items() if load.lasting}
    if lasting:
        try:
            prepare(list(lasting.values()))
        except RuntimeError as failure:
            return {label: Result(error=str(failure)) for label in ways}
    for run in range(runs):
        behind = left_behind(load.name, {label: result.rate for label, result in results.items()})
        for label, result in results.items():
            if result.error or label in behind:
                continue
            try:
                result.samples.append(measure(lasting[label]) if lasting
                                      else measure_anew(ways[label], f"{seed}/{run}"))
                result.rate = statistics.median(sample.rate for sample in result.samples)
                result.cpu = statistics.median(sample.cpu for sample in result.samples)
            except RuntimeError as failure:
                result.error, result.rate, result.cpu = str(failure), 0, 0
    return results


def main() -> None:
    names = [load.name for load in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="a,b", default=",".join(names), help=", ".join(names))
    parser.add_argument("--scale", type=positive, default=1, help="multiplies sizes and times")
    parser.add_argument("--runs", type=int, default=3, help="default 3")
    parser.add_argument("--seed", default=os.urandom(4).hex(), help="default: random")
    parser.add_argument("--tenfold", action="store_true",
                        help="measure at ten times the scale too, and no rings")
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
            results = compare(load, ways_of(load, mounts, arguments),
                              f"{arguments.seed}/{load.name}", arguments.runs)
            cells = (f"{label} {result.error or f'{result.rate:,.0f} ({result.cpu:.2g})'}"
                     for label, result in results.items())
            progress(f"{load.name}, {load.unit}: {'; '.join(cells)}")
            report[load.name] = {"unit": load.unit, "results": {
                label: asdict(result) for label, result in results.items()}}
    print(json.dumps({"seed": arguments.seed, "scale": arguments.scale, "workloads": report}))


if __name__ == "__main__":
    main()
