"""What one process of scripts/fsbench does with ordinary file calls."""

import contextlib
import io
import json
import mmap
import os
import random
import resource
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from benchmark_common import machine_seconds

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
NOISE = memoryview(os.urandom(32 * MIB))  # All data is cut from this, at unaligned offsets.
T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    """One process's share of a step."""

    home: Path  # a directory of its own
    seed: str
    quota: int  # MiB, files or appends; after a preparation, as many as that made
    seconds: float = 0  # the time limit
    deadline: float = 0

    def started(self) -> "Task":
        return replace(self, deadline=time.monotonic() + self.seconds)

    def until_deadline(self, items: Iterable[T]) -> Iterator[T]:
        """Always yields the first item."""
        for item in items:
            yield item
            if time.monotonic() > self.deadline:
                return

    def indices(self, shuffled: bool = False) -> Iterator[int]:
        order, rng = range(self.quota), random.Random(self.seed)
        return self.until_deadline(rng.sample(order, len(order)) if shuffled else order)

    def path(self, index: int = 0) -> str:
        return f"{self.home}/{index:07}.bin"

    def data(self, index: int, size: int) -> memoryview:
        start = (hash(self.seed) + index * 1_299_709) % (len(NOISE) - size)
        return NOISE[start:start + size]

    def sample(self, index: int) -> memoryview:
        """A small file's content: 75 to 125 KiB."""
        return self.data(index, 75 * KIB + hash((self.seed, index)) % (50 * KIB))


class Done(NamedTuple):
    amount: float  # MiB or operations
    seconds: float = 0  # set only by a step that times itself, as is the next
    busy_seconds: float = 0  # of the whole machine


class Stopwatch:
    """For a step that has work of its own to do first."""

    def __init__(self) -> None:
        self.busy, self.start = machine_seconds(), time.monotonic()

    def done(self, amount: float) -> Done:
        return Done(amount, time.monotonic() - self.start, machine_seconds() - self.busy)


Step = Callable[[Task], Done]


def write_stream(task: Task, size: int = MIB, call: int = MIB, sync_each: bool = False) -> Done:
    """Each of the quota's pieces of `size` bytes is written in calls of at most `call`."""
    with open(task.path(), "ab" if sync_each else "wb", buffering=0) as file:
        for count, index in enumerate(task.indices(), 1):
            piece = task.data(index, size)
            if sum(file.write(piece[at:at + call]) for at in range(0, size, call)) != size:
                raise RuntimeError("short write")
            if sync_each:
                os.fsync(file)
        os.fsync(file)
    return Done(count)


def check_mib(task: Task, index: int, buffer: memoryview) -> None:
    if buffer[-64:] != task.data(index, MIB)[-64:]:
        raise RuntimeError(f"wrong data in MiB {index}")


def read_stream(task: Task, call: int = MIB) -> Done:
    buffer = memoryview(bytearray(MIB))
    parts = [buffer[at:at + call] for at in range(0, MIB, call)]
    with open(task.path(), "rb", buffering=0) as file:
        for count, index in enumerate(task.indices(), 1):
            if sum(file.readinto(part) or 0 for part in parts) != MIB:
                raise RuntimeError("short read")
            check_mib(task, index, buffer)
    return Done(count)


def load_mapped(task: Task) -> Done:
    """Copy tensors of up to 16 MiB, in order, out of a private mapping."""
    rng, tensor, offset = random.Random(task.seed), memoryview(bytearray(16 * MIB)), 0
    with open(task.path(), "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        while offset < len(mapped) and time.monotonic() < task.deadline:
            size = min(rng.randint(4 * KIB, len(tensor)), len(mapped) - offset)
            tensor[:size] = memoryview(mapped)[offset:offset + size]
            offset += size
    return Done(offset / MIB)


def random_io(task: Task, mode: str, block: int, jobs: int, in_mib: bool = False) -> Done:
    """Each job has its own slice of the file and visits no block twice."""
    share = task.quota * MIB // jobs // block * block
    options = (
        f"--name=random --filename={Path(task.path()).name} --allow_file_create=0 --thread "
        f"--ioengine=psync --rw=rand{mode} --bs={block} --numjobs={jobs} --size={share} "
        f"--offset_increment={share} --randseed={random.Random(task.seed).getrandbits(31)} "
        f"--runtime={max(1, round(task.deadline - time.monotonic()))} --group_reporting "
        f"--output-format=json {'--direct=1' if mode == 'read' else '--end_fsync=1'}"
    )
    fio = subprocess.run(["fio", *options.split()], cwd=task.home, capture_output=True, text=True)
    if fio.returncode:
        raise RuntimeError((fio.stderr or fio.stdout or "fio died").strip().splitlines()[0])
    total = json.loads(fio.stdout[fio.stdout.index("{"):])["jobs"][0][mode]
    return Done(total["io_bytes"] / (MIB if in_mib else block), total["runtime"] / 1000)


def create_files(task: Task, empty: bool = False) -> Done:
    for count, index in enumerate(task.indices(), 1):
        fd = os.open(task.path(index), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        if not empty and os.write(fd, content := task.sample(index)) != len(content):
            raise RuntimeError("short write")
        os.close(fd)
    fd = os.open(task.home, os.O_RDONLY | os.O_DIRECTORY)
    os.fsync(fd)
    os.close(fd)
    return Done(count)


def read_files(task: Task) -> Done:
    for count, index in enumerate(task.indices(shuffled=True), 1):
        with open(task.path(index), "rb", buffering=0) as file:
            if file.read() != bytes(task.sample(index)):
                raise RuntimeError(f"wrong data in {task.path(index)}")
    return Done(count)


def each_file(task: Task, call: Callable[[str], object]) -> Done:
    return Done(len([call(task.path(index)) for index in task.indices(shuffled=True)]))


def list_directory(task: Task) -> Done:
    with os.scandir(task.home) as entries:
        sizes = [entry.stat(follow_symlinks=False).st_size
                 for entry in task.until_deadline(entries)]
    if len(sizes) != task.quota and time.monotonic() < task.deadline:
        raise RuntimeError(f"listed {len(sizes)} of {task.quota} files")
    return Done(len(sizes))


def create_large_files(task: Task, size: int) -> Done:
    for count, index in enumerate(task.indices(), 1):
        with open(task.path(index), "wb") as file:
            for at in range(0, size, MIB):
                file.write(task.data(index + at // MIB, min(MIB, size - at)))
            os.fsync(file)
    return Done(count)


def read_large_files(task: Task, call: int) -> Done:
    buffer, moved = bytearray(call), 0
    for index in task.indices():
        with open(task.path(index), "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                moved += count
    return Done(moved / MIB)


def with_all_open(task: Task, mode: str) -> Done:
    """Writes or reads 1 MiB of each file, going round all of them for each 128 KiB."""
    piece = 128 * KIB
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(task.path(index), mode, buffering=0))
                 for index in range(task.quota)]
        for at in range(0, MIB, piece):
            for index, file in enumerate(files):
                content = task.data(index, MIB)[at:at + piece]
                if file.writable():
                    file.write(content)
                elif file.read(piece)[-64:] != content[-64:]:
                    raise RuntimeError(f"wrong data in {task.path(index)}")
    return Done(task.quota)


def source_tree(task: Task) -> Iterator[bytes]:
    """The members of an archive shaped like a source tree: 15 files to a directory, of 6 KiB at
    the median and 16 KiB on average."""
    rng = random.Random(task.seed)
    for index in range(task.quota):
        member = tarfile.TarInfo(f"tree/{index // 225}/{index // 15}/{index}.c")
        member.size = min(round(rng.lognormvariate(8.7, 1.4)), MIB)
        member.mtime = 1_700_000_000
        padding = bytes(-member.size % tarfile.BLOCKSIZE)
        yield member.tobuf(tarfile.USTAR_FORMAT) + task.data(index, member.size) + padding


def untar(task: Task) -> Done:
    members = list(source_tree(task))
    task, watch = task.started(), Stopwatch()
    with subprocess.Popen(["tar", "x", "--no-same-owner", "-C", task.home],
                          stdin=subprocess.PIPE) as tar:
        assert isinstance(tar.stdin, io.BufferedWriter)
        count = len([tar.stdin.write(member) for member in task.until_deadline(members)])
        tar.stdin.write(bytes(tarfile.RECORDSIZE))
    if tar.returncode:
        raise RuntimeError("tar failed")
    return watch.done(count)


def remove_tree(task: Task) -> Done:
    subprocess.run(["rm", "-r", task.home / "tree"], check=True)
    return Done(task.quota)
