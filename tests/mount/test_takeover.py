"""A mount that freezes while it holds a file and a lock, and mounts that compete for a file."""

import contextlib
import errno
import fcntl
import os
import signal
import time

import pytest

from cluster import wait_until
from helpers import KIB, MIB, Job, data, errno_of, opened, same
from scenario import FORK, counter, holds, scenario, write

SHORT_LEASE = 3
BEFORE, AFTER, RIVALS = data(300 * KIB, "before"), data(300 * KIB, "after"), data(MIB, "rival")


class Holder:
    """A process that locks the file, and makes its next write while its mount is frozen.

    It has the descriptor to itself, since closing a copy would wait for the frozen mount.
    """

    def __init__(self, mount, prepare):
        self._mount, self._ready, self._frozen = mount, FORK.Event(), FORK.Event()
        self._job = Job(self._run, prepare)
        assert self._ready.wait(60)

    def _run(self, prepare):
        fd = os.open(self._mount / "file", os.O_RDWR)
        fcntl.flock(fd, fcntl.LOCK_EX)
        prepare(fd)
        self._ready.set()
        self._frozen.wait()
        errno_of(os.pwrite, fd, AFTER, len(BEFORE))  # A failure may show only in the next call.
        return [errno_of(os.fsync, fd), errno_of(os.pwrite, fd, b"!", 0), errno_of(os.close, fd)]

    @contextlib.contextmanager
    def frozen(self):
        os.kill(self._mount.pid, signal.SIGSTOP)
        try:
            self._frozen.set()
            self._job.await_blocked()
            yield
        finally:
            os.kill(self._mount.pid, signal.SIGCONT)

    def errors(self):
        """Of an fsync, a write and the close that follow the mount's waking."""
        return self._job.result()


def two_mounts(cluster, lease, contents=b""):
    cluster.configure("meta", lease=lease)
    first, second = cluster.mount(), cluster.mount()
    (second / "file").write_bytes(contents)
    return first, second


def take_over(mount):
    with opened(mount / "file", os.O_RDWR) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        write(fd, RIVALS, len(BEFORE))


def write_and_sync(fd):
    write(fd, BEFORE, 0)
    os.fsync(fd)


# A stall of the server starts the lease again, so the quick test allows for two.
@pytest.mark.parametrize("lease, seconds", [(SHORT_LEASE, 2 * SHORT_LEASE + 1),
                                            pytest.param(10, 10 + 2, marks=pytest.mark.full)])
def test_a_rival_takes_over_from_a_frozen_mount(cluster, lease, seconds):
    def every_node_stores(amount):
        return all(device["used_bytes"] >= amount for device in cluster.status()["devices"])

    frozen, rival = two_mounts(cluster, lease)
    holder = Holder(frozen, write_and_sync)
    with holder.frozen():
        start = time.monotonic()
        take_over(rival)
        assert time.monotonic() - start <= seconds
        # The heartbeat that reports the rival's shard is answered with the fence.
        wait_until(lambda: every_node_stores(len(RIVALS) // 4), "the nodes' heartbeats")

    assert holder.errors() == [errno.EIO] * 3
    assert "this mount has lost its lease, and may not write" in frozen.log.read_text()
    for mount in (frozen, rival):
        holds(mount / "file", BEFORE + RIVALS, "after the takeover")
    (frozen / "file").write_bytes(AFTER)
    holds(rival / "file", AFTER, "written through a new descriptor")


def test_a_write_does_not_outlive_its_lock(cluster):
    """The frozen mount has not yet written, so it could get the delegation afresh."""
    frozen, rival = two_mounts(cluster, SHORT_LEASE, BEFORE)
    holder = Holder(frozen, lambda fd: None)
    with holder.frozen():
        take_over(rival)
    assert holder.errors() == [errno.EIO] * 3
    for mount in (frozen, rival):
        holds(mount / "file", BEFORE + RIVALS, "after the takeover")


def test_a_pause_with_no_rival_loses_nothing(cluster):
    frozen, other = two_mounts(cluster, SHORT_LEASE)
    holder = Holder(frozen, lambda fd: write(fd, BEFORE, 0))
    with holder.frozen():
        (other / "unrelated").write_bytes(RIVALS)
        time.sleep(SHORT_LEASE + 2)
    assert holder.errors() == [0] * 3
    for mount in (frozen, other):
        holds(mount / "file", b"!" + BEFORE[1:] + AFTER, "after the pause")


@scenario
def test_two_appenders_both_make_progress(t):
    """Neither pauses or closes, and neither stops until both have had many turns."""
    turns, record_bytes = 20, 100
    seen = [counter(), counter()]

    def append(rank, root, barrier):
        count, expected_size = 0, None
        with opened(root / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
            barrier()
            while min(taken.value for taken in seen) < turns:
                write(fd, b"%d" % rank * record_bytes)
                count += 1
                size = os.fstat(fd).st_size
                seen[rank].value += size != expected_size
                expected_size = size + record_bytes
        return count

    counts = t.ranks(2, append)
    log = (t.a / "log").read_bytes()
    same([log.count(b"%d" % rank * record_bytes) for rank in (0, 1)], counts, "records")
    same(len(log), sum(counts) * record_bytes, "size")
    assert log.count(b"01") + log.count(b"10") >= turns


def test_unlocking_does_not_hide_a_lost_lock(cluster):
    def hold():
        fd = os.open(frozen / "file", os.O_RDWR | os.O_CREAT)
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.kill(frozen.pid, signal.SIGSTOP)
        try:
            with opened(rival / "file") as other:
                fcntl.flock(other, fcntl.LOCK_EX)
        finally:
            os.kill(frozen.pid, signal.SIGCONT)
        wait_until(lambda: errno_of(os.fsync, fd), "the mount to hear of its loss")
        errno_of(fcntl.flock, fd, fcntl.LOCK_UN)
        return errno_of(os.close, fd)

    cluster.configure("meta", lease=SHORT_LEASE)
    frozen, rival = cluster.mount(), cluster.mount()
    assert Job(hold).result() == errno.EIO
