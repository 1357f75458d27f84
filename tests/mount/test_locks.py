"""flock and fcntl locks, within a mount and across mounts."""

import errno
import fcntl
import os
import signal
import sqlite3
import struct

from cluster import wait_until
from helpers import Job, errno_of, fails, opened, read_to_end, same
from scenario import counter, holds, range_lock, scenario, write


@scenario
def test_filestore_flock_carries_data(t):
    """torch's FileStore extends a file under flock; the next holder's open fd sees it all."""
    turns, size = 40, 37
    taken = counter()
    expected = t.data(4 * turns * size)

    def rank_main(rank, root, barrier):
        with opened(root / "store", os.O_RDWR | os.O_CREAT) as fd:
            for _ in range(turns):
                barrier()
                fcntl.flock(fd, fcntl.LOCK_EX)
                end = taken.value * size
                same(os.lseek(fd, 0, os.SEEK_END), end, "end of file under the lock")
                same(read_to_end(fd), expected[:end], "contents under the lock")
                write(fd, expected[end:end + size])
                taken.value += 1
                fcntl.flock(fd, fcntl.LOCK_UN)

    t.ranks(4, rank_main)
    holds(t.b / "store", expected, "at the end")


@scenario
def test_fcntl_locks_carry_data(t):
    """Ranks bump counters in one page under byte-range locks; no update is lost."""
    slots, turns = 3, 60
    (t.a / "counters").write_bytes(bytes(8 * slots))

    def rank_main(rank, root, barrier):
        with opened(root / "counters", os.O_RDWR) as fd:
            if rank == 0:
                range_lock(fd, fcntl.F_SETLK, fcntl.F_WRLCK, 8, 8)
            barrier()
            if rank == 1:
                fails(errno.EAGAIN, range_lock, fd, fcntl.F_SETLK, fcntl.F_RDLCK, 15, 2)
                holder = range_lock(fd, fcntl.F_GETLK, fcntl.F_WRLCK)
                same(holder, (fcntl.F_WRLCK, 8, 8), "F_GETLK (type, start, length)")
                range_lock(fd, fcntl.F_SETLK, fcntl.F_WRLCK, 16, 8)
            barrier()
            range_lock(fd, fcntl.F_SETLK, fcntl.F_UNLCK)
            for turn in range(turns):
                if turn % 5 == 0:
                    barrier()
                at = 8 * ((turn + rank) % slots)
                range_lock(fd, fcntl.F_SETLKW, fcntl.F_WRLCK, at, 8)
                (value,) = struct.unpack("<Q", os.pread(fd, 8, at))
                write(fd, struct.pack("<Q", value + 1), at)
                range_lock(fd, fcntl.F_SETLK, fcntl.F_UNLCK, at, 8)

    t.ranks(4, rank_main)
    totals = struct.unpack(f"<{slots}Q", (t.b / "counters").read_bytes())
    same(totals, (4 * turns // slots,) * slots, "counters")


@scenario
def test_flock_ends_with_its_holder(t):
    """h5py's non-blocking flock is refused while held, and granted after a close or a kill."""
    shared, exclusive = fcntl.LOCK_SH | fcntl.LOCK_NB, fcntl.LOCK_EX | fcntl.LOCK_NB
    (t.a / "f.h5").touch()
    for turn in range(20):
        here, there = t.mount(turn) / "f.h5", t.mount(turn + 1) / "f.h5"
        with opened(here) as first, opened(there) as second:
            fcntl.flock(first, shared)
            fcntl.flock(second, shared)
            with opened(there, os.O_RDWR) as third:
                fails(errno.EWOULDBLOCK, fcntl.flock, third, exclusive)
        with opened(here, os.O_RDWR) as first, opened(there) as second:
            fcntl.flock(first, exclusive)
            os.close(os.dup(first))
            fails(errno.EWOULDBLOCK, fcntl.flock, second, shared)

    held, tell = os.pipe()

    def holder():
        fcntl.flock(os.open(t.a / "f.h5", os.O_RDWR), fcntl.LOCK_EX)
        os.write(tell, b"!")
        signal.pause()

    job = Job(holder)
    os.close(tell)
    if not os.read(held, 1):
        job.result()
    with opened(t.b / "f.h5", os.O_RDWR) as fd:
        fails(errno.EWOULDBLOCK, fcntl.flock, fd, exclusive)
        job.kill()
        fcntl.flock(fd, fcntl.LOCK_EX)


@scenario
def test_lock_waits_end_on_a_signal_or_a_grant(t):
    def wait(lock):
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        with opened(t.b / "f", os.O_RDWR) as fd:
            ready.value = 1
            try:
                lock(fd, fcntl.LOCK_EX)
            except KeyboardInterrupt:
                return "interrupted"
            return "granted"

    def waiter(lock):
        ready.value = 0
        job = Job(wait, lock)
        wait_until(lambda: ready.value)
        return job.await_blocked()

    ready = counter()
    for lock in (fcntl.flock, fcntl.lockf):
        with opened(t.a / "f", os.O_RDWR | os.O_CREAT) as fd:
            lock(fd, fcntl.LOCK_EX)
            waiter(lock).kill()
            job = waiter(lock)
            os.kill(job.pid, signal.SIGUSR1)
            assert job.result() == "interrupted"
            job = waiter(lock)
            lock(fd, fcntl.LOCK_UN)
            assert job.result() == "granted"


@scenario
def test_record_locks_end_with_the_right_close(t):
    def is_free(root):
        with opened(root / "f", os.O_RDWR) as fd:
            return errno_of(range_lock, fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK) == 0

    (t.a / "f").touch()
    for rival in (t.a, t.b):
        with opened(t.a / "f") as fd:
            range_lock(fd, fcntl.F_SETLK, fcntl.F_RDLCK)
            assert not Job(is_free, rival).result()
        assert Job(is_free, rival).result()

        with opened(t.a / "f", os.O_RDWR) as fd:
            range_lock(fd, fcntl.F_SETLK, fcntl.F_WRLCK)
            os.close(os.open(t.a / "f", os.O_RDONLY))  # Any close drops a process's locks.
            assert Job(is_free, rival).result()

            range_lock(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK)
            os.close(os.dup(fd))
            assert not is_free(rival)
        assert is_free(rival)


@scenario
def test_sqlite_transactions_from_two_mounts(t):
    """Ranks add rows to one database, each numbered from the rows that it sees."""
    turns = 10

    def rank_main(rank, root, barrier):
        database = sqlite3.connect(root / "db", timeout=120, isolation_level=None)
        database.execute("create table if not exists turns (number primary key, padding)")
        for turn in range(turns):
            database.execute("begin immediate")
            database.execute("insert into turns select count(*), ? from turns",
                             [t.data(3000, rank, turn)])
            database.execute("commit")
        barrier()
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        return database.execute("select count(*), max(number) from turns").fetchone()

    assert t.ranks(4, rank_main) == [(4 * turns, 4 * turns - 1)] * 4
