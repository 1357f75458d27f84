"""Processes on three mounts race through random operations, and their history is checked.

The operations follow from the seed, $REDFS_SEED or 1; their interleaving does not. The model is
that of docs/semantics.md: a call sees every change that was complete when it began, and may or may
not see those that overlap it.
"""

import collections
import contextlib
import errno
import fcntl
import itertools
import os
import random
import struct
import time

import pytest

from helpers import KIB, Job, errno_of, gather, opened, read_to_end, same
from scenario import write

Event = collections.namedtuple("Event", "kind key value start end mount", defaults=[None])

ABSENT = 0  # Also what every register starts as. Every other value is written only once.
WORD = struct.Struct("<Q")
NAMES = ["x", "y"]
# The (offset, length) of ranges of one file: inline, and across a page, a stripe and a block.
RANGES = [(0, 64), (4000, 800), (250 * KIB, 12 * KIB), (4090 * KIB, 8 * KIB)]


def padded(value):
    """The value, over and over: inline, in one page or in several shards."""
    return WORD.pack(value) * (1, 600, 9000)[value % 3]


def words(contents):
    return [word for (word,) in WORD.iter_unpack(contents)]


class Worker:
    """Each op_ method does something with a new value, and yields (kind, key, value) facts."""

    def __init__(self, root, rng):
        self.root, self.rng = root, rng
        self.ranges = os.open(root / "ranges", os.O_RDWR)
        self.counter = os.open(root / "counter", os.O_RDWR)
        self.claims = itertools.count()

    def run(self, operation, value):
        start = time.monotonic_ns()
        facts = list(getattr(self, operation)(value))
        end = time.monotonic_ns()
        return [Event(*fact, start, end, self.root) for fact in facts]

    def op_overwrite(self, value):
        offset, length = key = self.rng.choice(RANGES)
        write(self.ranges, WORD.pack(value) * (length // WORD.size), offset)
        os.fsync(self.ranges)
        yield "set", key, value

    def op_read_ranges(self, _):
        with opened(self.root / "ranges", self.rng.choice([os.O_RDONLY, os.O_DIRECT])) as fresh:
            fd = self.rng.choice([fresh, self.ranges])
            for offset, length in RANGES:
                for value in set(words(os.pread(fd, length, offset).ljust(length, b"\0"))):
                    yield "get", (offset, length), value

    def op_replace(self, value):
        name, draft = self.rng.choice(NAMES), self.root / f"draft{value}"
        with opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            write(fd, padded(value))
            os.rename(draft, self.root / "names" / name)  # This alone must commit the contents.
            yield "set", name, value

    def op_unlink(self, _):
        name = self.rng.choice(NAMES)
        error = errno_of(os.unlink, self.root / "names" / name)
        assert error in (0, errno.ENOENT), os.strerror(error)
        yield "get" if error else "set", name, ABSENT

    def op_read_names(self, _):
        for name in NAMES:
            value = ABSENT
            with contextlib.suppress(FileNotFoundError):
                contents = (self.root / "names" / name).read_bytes()
                (value,) = WORD.unpack_from(contents)
                same(contents, padded(value), name)
            yield "get", name, value

    def op_list(self, _):
        listed = os.listdir(self.root / "names")
        assert len(set(listed)) == len(listed) and set(listed) <= set(NAMES)
        for name in NAMES:
            yield ("exists", name, None) if name in listed else ("get", name, ABSENT)

    def op_truncate(self, value):
        os.truncate(self.root / "sized", value)
        yield "set", "size", value

    def op_utime(self, value):
        os.utime(self.root / "marked", ns=(0, value))
        yield "set", "mtime", value

    def op_set_xattr(self, value):
        os.setxattr(self.root / "marked", "user.value", b"%d" % value)
        yield "set", "xattr", value

    def op_read_attributes(self, _):
        yield "get", "size", os.stat(self.root / "sized").st_size
        yield "get", "mtime", os.stat(self.root / "marked").st_mtime_ns
        yield "get", "xattr", int(os.getxattr(self.root / "marked", "user.value"))

    def op_append(self, value):
        with opened(self.root / "log", os.O_WRONLY | os.O_APPEND) as fd:
            write(fd, WORD.pack(value))
        yield "append", "log", value

    def op_read_log(self, _):
        with opened(self.root / "log") as fd:
            yield "tail", "log", tuple(words(read_to_end(fd)))

    def op_increment(self, _):
        """Only the lock carries the count from one mount to the next."""
        fcntl.lockf(self.counter, fcntl.LOCK_EX)
        count = int(os.pread(self.counter, 20, 0) or 0)
        write(self.counter, b"%d" % (count + 1), 0)
        fcntl.lockf(self.counter, fcntl.LOCK_UN)
        yield "increment", "counter", count

    def op_claim(self, _):
        number = next(self.claims)
        error = errno_of(os.mkdir, self.root / f"claim{number}")
        assert error in (0, errno.EEXIST), os.strerror(error)
        assert (self.root / f"claim{number}").is_dir()
        yield "claim", number, error == 0


OPERATIONS = [name for name in vars(Worker) if name.startswith("op_")]
READS = [name for name in OPERATIONS if name.startswith("op_read")]


def check_registers(events):
    sets = collections.defaultdict(lambda: [Event("set", None, ABSENT, -1, -1)])
    for event in events["set"]:
        sets[event.key].append(event)
    for read in events["get"] + events["exists"]:
        changes = sets[read.key]
        if read.key == "size" and any(change.mount == read.mount and change.start < read.end
                                      and read.start < change.end for change in changes):
            # "A size that races": the kernel may answer with one that the file had before.
            assert read.value in {change.value for change in changes if change.start < read.end}
            continue
        # Whatever had ended before a complete change began has been replaced.
        horizon = max(change.start for change in changes if change.end < read.start)
        allowed = {change.value for change in changes
                   if change.start < read.end and change.end >= horizon}
        fits = allowed - {ABSENT} if read.kind == "exists" else read.value in allowed
        assert fits, f"{read} should have seen one of {sorted(allowed)}"


def check_order(ordered):
    latest_start = -1
    for event in ordered:
        assert event.end > latest_start, f"{event} took effect after one that began later"
        latest_start = max(latest_start, event.start)


def check_log(events):
    appends = {event.value: event for event in events["append"]}
    final = max(events["tail"], key=lambda event: event.start).value
    assert sorted(final) == sorted(appends)
    check_order(appends[value] for value in final)
    for read in events["tail"]:
        assert read.value == final[:len(read.value)]
        missed = [value for value in final[len(read.value):] if appends[value].end < read.start]
        assert not missed, f"a read of the log missed {missed}"


def check(history):
    events = collections.defaultdict(list)
    for event in history:
        events[event.kind].append(event)
    check_registers(events)
    check_log(events)

    increments = sorted(events["increment"], key=lambda event: event.value)
    assert [event.value for event in increments] == list(range(len(increments)))
    check_order(increments)

    winners = sorted(event.key for event in events["claim"] if event.value)
    assert winners == sorted({event.key for event in events["claim"]})


def test_the_model_refuses_what_is_stale_or_unwritten():
    def with_read(value, start):
        check([Event("set", "x", 1, 10, 20), Event("set", "x", 2, 30, 40),
               Event("tail", "log", (), 0, 1), Event("get", "x", value, start, start + 1)])

    for value, start in [(0, 15), (1, 15), (1, 35), (2, 35), (2, 45)]:
        with_read(value, start)
    for value, start in [(0, 25), (2, 25), (1, 45), (3, 35)]:
        with pytest.raises(AssertionError):
            with_read(value, start)


@pytest.mark.parametrize("steps", [150, pytest.param(3000, marks=pytest.mark.full)])
def test_history_of_three_mounts(cluster, steps):
    def work(rank):
        worker = Worker(mounts[rank % len(mounts)].path, random.Random(f"{seed}/{rank}"))
        return [event for value in range(rank * steps + 1, (rank + 1) * steps + 1)
                for event in worker.run(worker.rng.choice(OPERATIONS + READS), value)]

    def read_everything(mount):
        worker = Worker(mount.path, random.Random(seed))
        return [event for operation in READS for event in worker.run(operation, None)]

    seed = os.environ.get("REDFS_SEED", "1")
    print(f"REDFS_SEED={seed}")
    mounts = [cluster.mount() for _ in range(3)]
    (mounts[0] / "names").mkdir()
    for name in ("ranges", "counter", "sized", "marked", "log"):
        (mounts[0] / name).touch()
    os.utime(mounts[0] / "marked", ns=(0, ABSENT))
    os.setxattr(mounts[0] / "marked", "user.value", b"%d" % ABSENT)

    histories = gather([Job(work, rank) for rank in range(2 * len(mounts))])
    endings = [Job(read_everything, mount).result() for mount in mounts]
    check(itertools.chain(*histories, *endings))
    assert len({tuple((event.key, event.value) for event in ending) for ending in endings}) == 1
