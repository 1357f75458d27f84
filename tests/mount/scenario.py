"""Runs what users of a shared file system do, on two mounts of one cluster.

Data and operations follow from the seed, $REDFS_SEED or 1; the order of racing processes does
not. No scenario sleeps or retries to let a cache catch up.
"""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import random
import shutil
import signal
import struct

from helpers import Job, gather, opened, read_to_end, same

FORK = multiprocessing.get_context("fork")


def write(fd, data, offset=None):
    """One write(2) or pwrite(2), which must take all of the data."""
    count = os.write(fd, data) if offset is None else os.pwrite(fd, data, offset)
    same(count, len(data), "bytes accepted by one write")


def holds(path, want, what):
    """Requires stat, and then a fresh open, to show exactly these contents."""
    same(os.stat(path).st_size, len(want), f"{what}: size")
    with opened(path) as fd:
        same(read_to_end(fd), want, what)
    # This caches the attributes again, so that the next change has something to invalidate.
    same(os.stat(path).st_size, len(want), f"{what}: size after reading")


def names(directory):
    return sorted(os.listdir(directory))


def range_lock(fd, command, kind, start=0, length=0):
    """An fcntl(2) lock request. Returns (kind, start, length) as the kernel left them."""
    layout = "hhqqi4x"
    reply = fcntl.fcntl(fd, command, struct.pack(layout, kind, os.SEEK_SET, start, length, 0))
    kind, _, start, length, _ = struct.unpack(layout, reply)
    return kind, start, length


def counter():
    """An integer in shared memory, to pass progress outside the file system."""
    return FORK.RawValue(ctypes.c_int64, 0)


class Context:
    """What a scenario gets: its directory through each mount (a, b), and seeded data."""

    def __init__(self, a, b, seed):
        self.a, self.b, self.seed = a, b, seed
        self.rng = self.random("main")

    def random(self, *key):
        return random.Random(f"{self.seed}/{key}")

    def data(self, size, *key):
        """Bytes that depend only on the seed and the key, so any process can recompute them."""
        return self.random(*key).randbytes(size)

    def mount(self, index):
        return (self.a, self.b)[index % 2]

    def ranks(self, count, function):
        """Runs function(rank, directory, barrier) in processes, even on A and odd on B."""
        barrier = FORK.Barrier(count)
        return gather([Job(function, r, self.mount(r), barrier.wait) for r in range(count)])


def scenario(function):
    """Makes a test of function(context), run in a process group and a directory of its own."""
    def isolated(context):
        os.setpgid(0, 0)
        os.umask(0o022)
        os.mkdir(context.a)
        function(context)
        shutil.rmtree(context.a)

    def test(mount_pair):
        seed = os.environ.get("REDFS_SEED", "1")
        print(f"REDFS_SEED={seed}")
        leaf = f"{function.__name__}.{os.urandom(4).hex()}"
        a, b = (mount / leaf for mount in mount_pair)
        job = Job(isolated, Context(a, b, f"{seed}/{function.__name__}"))
        try:
            job.result()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)

    test.__doc__ = function.__doc__
    return test
