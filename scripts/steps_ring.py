"""The steps of scripts/fsbench that go through RedFS's rings, from C and from Python."""

import json
import random
import time
from pathlib import Path

import redfs

from benchmark_common import REDFS, run
from steps import MIB, Done, Stopwatch, Task, check_mib

IN_FLIGHT_BYTES = 16 * MIB
FILES_PER_BATCH = 32


def bench(task: Task, load: str, unit_bytes: int, on_folder: bool = False) -> Done:
    """One load of `redfs bench`, which times itself. On a folder it makes its own files."""
    where = [str(task.home), f"--size={task.quota}M"] if on_folder else [task.path()]
    output = run(REDFS, "bench", *where, f"--load={load}", "--through=ring", "--json",
                 f"--time={max(task.deadline - time.monotonic(), 0.1):.3f}")
    [result] = json.loads(output)["results"]
    return Done(result["bytes"] / unit_bytes, result["seconds"])


def write_stream(task: Task) -> Done:
    with redfs.open(task.path(), "wb") as file:
        count = len([file.write(task.data(index, MIB)) for index in task.indices()])
    return Done(count)


def read_stream(task: Task) -> Done:
    with redfs.Ring(task.home) as ring, redfs.File(task.path()) as file:
        memory, count = ring.allocate(IN_FLIGHT_BYTES), 0
        for first in task.until_deadline(range(0, task.quota, IN_FLIGHT_BYTES // MIB)):
            [size] = ring.read([(file, first * MIB, memory)])
            for index in range(size // MIB):
                check_mib(task, first + index, memory[index * MIB:(index + 1) * MIB])
            count += size // MIB
    return Done(count)


def random_io(task: Task, block: int, unit_bytes: int, write: bool = False) -> Done:
    """Visits no block twice."""
    offsets = list(range(0, task.quota * MIB, block))
    random.Random(task.seed).shuffle(offsets)
    task, watch, moved = task.started(), Stopwatch(), 0
    with redfs.Ring(task.home) as ring, redfs.File(task.path(), "r+" if write else "r") as file:
        depth = min(1024, IN_FLIGHT_BYTES // block)
        memory = ring.allocate(depth * block)
        rows = [memory[at:at + block] for at in range(0, len(memory), block)]
        for first in task.until_deadline(range(0, len(offsets), depth)):
            batch = [(file, offset, row) for offset, row in zip(offsets[first:first + depth], rows)]
            (ring.write if write else ring.read)(batch)
            moved += len(batch) * block
        if write:
            ring.sync(file)
    return watch.done(moved / unit_bytes)


def read_files(task: Task) -> Done:
    order, count = random.Random(task.seed).sample(range(task.quota), task.quota), 0
    with redfs.Ring(task.home) as ring:
        for first in task.until_deadline(range(0, task.quota, FILES_PER_BATCH)):
            batch = order[first:first + FILES_PER_BATCH]
            for index, contents in zip(batch, ring.read_files(map(task.path, batch))):
                if bytes(contents) != bytes(task.sample(index)):
                    raise RuntimeError(f"wrong data in {task.path(index)}")
            count += len(batch)
    return Done(count)


def serves(folder: Path) -> bool:
    return bool(redfs.is_redfs(folder))
