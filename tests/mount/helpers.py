"""What several test files need: seeded data, fio, other processes and other users."""

import contextlib
import ctypes
import mmap
import os
import pickle
import random
import select
import signal
import traceback
from pathlib import Path

import pytest

from cluster import run, wait_until

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
LIBC = ctypes.CDLL(None, use_errno=True)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as other users")


def data(size, seed=0):
    return random.Random(f"{size}/{seed}").randbytes(size)


def same(got, want, what="contents"):
    """Like assert, but for long byte strings says only where they first differ."""
    if got == want:
        return
    if not all(isinstance(value, (bytes, bytearray)) for value in (got, want)):
        raise AssertionError(f"{what}: got {got!r:.200}, want {want!r:.200}")
    at = len(os.path.commonprefix([bytes(got), bytes(want)]))
    raise AssertionError(f"{what}: got {len(got)} bytes, want {len(want)}; at {at} "
                         f"got [{got[at:at + 8].hex()}], want [{want[at:at + 8].hex()}]")


def errno_of(call, *arguments, **options):
    """The errno that the call fails with, or 0."""
    try:
        call(*arguments, **options)
    except OSError as error:
        return error.errno
    return 0


def fails(code, call, *arguments, **options):
    same(os.strerror(errno_of(call, *arguments, **options)), os.strerror(code), call.__name__)


@contextlib.contextmanager
def opened(path, flags=os.O_RDONLY, mode=0o644):
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        os.close(fd)


def kept_in_cache(path):
    """Maps the whole file, because the kernel may evict any page that is not mapped."""
    with opened(path) as fd:
        return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)


def read_to_end(fd, offset=0):
    parts = []
    while part := os.pread(fd, MIB, offset):
        parts.append(part)
        offset += len(part)
    return b"".join(parts)


def libc_call(name, *arguments):
    """Unlike Python's own calls, this does not retry after EINTR."""
    result = getattr(LIBC, name)(*arguments)
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def fallocate(fd, mode, offset, length):
    libc_call("fallocate64", fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


@contextlib.contextmanager
def counting(mount):
    """Yields a dict that afterwards holds how much each of the daemon's counters grew."""
    before, growth = mount.counters(), {}
    yield growth
    growth.update({name: value - before[name] for name, value in mount.counters().items()})


def fio(directory, **options):
    """Runs one job. Its checksummed blocks can be checked again with verify_only=1."""
    options = dict(name="fio", directory=directory, verify="crc32c", verify_fatal=1,
                   verify_state_save=0, verify_dump=0) | options
    run("fio", *(f"--{name}={value}" for name, value in options.items()))


class Job:
    """A function running in a forked process."""

    def __init__(self, function, *arguments):
        self.pipe, sender = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                outcome = None, function(*arguments)
            except BaseException:
                outcome = traceback.format_exc(), None
            try:
                with open(sender, "wb", closefd=False) as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(sender)

    def fileno(self):
        return self.pipe

    def result(self):
        """Waits for the process, and returns the function's result or fails with its error."""
        with open(self.pipe, "rb") as pipe:
            error, value = pickle.load(pipe)
        os.waitpid(self.pid, 0)
        assert error is None, error
        return value

    def kill(self, number=signal.SIGKILL):
        """Returns once the process has died of the signal."""
        os.kill(self.pid, number)
        _, status = os.waitpid(self.pid, 0)
        os.close(self.pipe)
        assert os.waitstatus_to_exitcode(status) == -number

    def await_blocked(self):
        """Waits until the process sleeps in a call to a mount."""
        wchan = Path(f"/proc/{self.pid}/wchan")
        wait_until(lambda: any(word in wchan.read_text() for word in ("request_wait", "fuse")),
                   "the call to block")
        return self


def gather(jobs):
    """Waits for all the jobs and returns their results. The first failure is raised at once."""
    results = {}
    while waiting := [job for job in jobs if job not in results]:
        for job in select.select(waiting, [], [])[0]:
            results[job] = job.result()
    return [results[job] for job in jobs]


def as_user(uid, function, *arguments, groups=()):
    """Calls the function as a user whose group has the same number."""
    def become():
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)
        return function(*arguments)

    return Job(become).result()
