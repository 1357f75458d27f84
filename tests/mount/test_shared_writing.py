"""Files that several processes and mounts write and read at once."""

import ctypes
import os
import struct

from helpers import KIB, MIB, Job, gather, opened, read_to_end, same
from scenario import counter, holds, scenario, write


@scenario
def test_close_is_not_the_last_close(t):
    """A writer dups and forks; every close publishes the data and the file stays writable."""
    parts = [t.data(size, size) for size in (100, 70_000, 4096, MIB + 1)]
    fd = os.open(t.a / "out", os.O_WRONLY | os.O_CREAT, 0o644)
    os.close(os.dup(fd))
    holds(t.b / "out", b"", "after closing a duplicate of an empty file")
    write(fd, parts[0])
    os.close(os.dup(fd))
    holds(t.b / "out", parts[0], "after closing a duplicate")
    Job(write, fd, parts[1]).result()
    holds(t.b / "out", b"".join(parts[:2]), "after a child wrote and exited")
    write(fd, parts[2])
    survivor = os.dup(fd)
    os.close(fd)
    write(survivor, parts[3])
    os.close(survivor)
    holds(t.b / "out", b"".join(parts), "after the last close")


@scenario
def test_list_while_writing(t):
    """Someone runs ls -l in a loop beside a writer; the file never shrinks or loses bytes."""
    data = t.data(3 * MIB)
    written, closed, done = counter(), counter(), counter()
    (t.a / "log").touch()

    def writer():
        while written.value < len(data):
            with opened(t.a / "log", os.O_WRONLY) as fd:
                for _ in range(25):
                    at = os.lseek(fd, 0, os.SEEK_END)
                    same(at, written.value, "end of file as the writer sees it")
                    piece = data[at:at + t.rng.randrange(1, 6000)]
                    write(fd, piece)
                    written.value = at + len(piece)
            closed.value = written.value
        done.value = 1

    def watcher(root, floor):
        while not done.value:
            at_least = floor.value
            (size,) = (entry.stat().st_size for entry in os.scandir(root))
            assert at_least <= size <= len(data), f"size {size} after {at_least} bytes were written"

    gather([Job(watcher, t.a, written), Job(watcher, t.b, closed), Job(writer)])
    holds(t.b / "log", data, "at the end")


@scenario
def test_append_from_two_mounts(t):
    """Ranks log to one file with O_APPEND; each record is there once, whole and in order."""
    count = 120

    def record(rank, number):
        rng = t.random(rank, number)
        size = rng.choice([rng.randrange(1, 200), rng.randrange(3000, 9000), 70_000])
        return struct.pack("<BH", rank, number) + rng.randbytes(size)

    def rank_main(rank, root, barrier):
        path, flags = root / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with opened(path, flags) as kept:
            for number in range(count):
                if number % 10 == 0:
                    barrier()
                if rank < 2:
                    write(kept, record(rank, number))
                else:  # like a shell's >>
                    with opened(path, flags) as fd:
                        write(fd, record(rank, number))

    t.ranks(4, rank_main)
    log, at, seen = (t.a / "log").read_bytes(), 0, [0] * 4
    while at < len(log):
        rank = log[at]
        assert rank < 4, f"no record starts at offset {at}"
        want = record(rank, seen[rank])
        same(log[at:at + len(want)], want, f"record {seen[rank]} of rank {rank} at offset {at}")
        seen[rank] += 1
        at += len(want)
    same(seen, [count] * 4, "records per rank")
    holds(t.b / "log", log, "log on B")


@scenario
def test_follow_a_growing_log(t):
    """TensorBoard follows another mount's log; it gets all that was synced, and never filler."""
    data = t.data(2 * MIB)
    synced = counter()
    (t.a / "events").touch()

    def writer():
        with opened(t.a / "events", os.O_WRONLY | os.O_APPEND) as fd:
            at = 0
            while at < len(data):
                for _ in range(12):
                    piece = data[at:at + t.rng.randrange(1, 12_000)]
                    write(fd, piece)
                    at += len(piece)
                os.fsync(fd)
                synced.value = at

    def follower():
        at = 0
        while at < len(data):
            at_least = synced.value
            with opened(t.b / "events") as fd:
                fresh = read_to_end(fd, at)
            same(fresh, data[at:at + len(fresh)], f"bytes from offset {at}")
            at += len(fresh)
            assert at >= at_least, f"end of file at {at} after {at_least} bytes were synced"

    gather([Job(follower), Job(writer)])


@scenario
def test_disjoint_ranges_of_one_file(t):
    """Ranks fill interleaved, unaligned slices of one file; none damages its neighbour's."""
    for name, slice_size, slices in (("rows", 1001, 400), ("blocks", 256 * KIB + 13, 36)):
        for version in ("new", "overwritten"):
            data = t.data(slice_size * slices, name, version)

            def rank_main(rank, root, barrier):
                with opened(root / name, os.O_RDWR | os.O_CREAT) as fd:
                    read_to_end(fd)  # cached pages must not be written back over a neighbour
                    barrier()
                    mine = range(rank * slice_size, len(data), 4 * slice_size)
                    for at in reversed(mine) if rank == 1 else mine:
                        write(fd, data[at:at + slice_size], at)
                    barrier()
                barrier()
                holds(root / name, data, f"{name}, {version}, on rank {rank}")

            t.ranks(4, rank_main)


@scenario
def test_racing_readers_see_each_overwrite(t):
    """Readers poll a status word through cached descriptors; none gets one older than a sync."""
    last, published = 300, counter()

    def writer():
        with opened(t.a / "f", os.O_WRONLY) as fd:
            for number in range(1, last + 1):
                write(fd, struct.pack("<Q", number), 0)
                os.fsync(fd)
                published.value = number

    def reader(fd):
        while (at_least := published.value) < last:
            (seen,) = struct.unpack("<Q", os.pread(fd, 8, 0))
            assert seen >= at_least, f"saw version {seen} after {at_least}"

    (t.a / "f").write_bytes(bytes(8))
    with opened(t.a / "f") as here, opened(t.b / "f") as there:
        gather([Job(reader, fd) for fd in (here, here, there, there, there)] + [Job(writer)])


@scenario
def test_asynchronous_direct_reads_see_a_file_grow(t):
    """Linux's own AIO reads past the size that the file had when it was opened."""
    def read_asynchronously(fd, offset):
        context, buffer = ctypes.c_ulong(), ctypes.create_string_buffer(4 * KIB)
        request = ctypes.create_string_buffer(struct.pack(
            "<16xHhIQQq16x", 0, 0, fd, ctypes.addressof(buffer), len(buffer), offset))
        event, aio = ctypes.create_string_buffer(32), ctypes.CDLL("libaio.so.1")
        one = ctypes.c_long(1)
        assert aio.io_setup(1, ctypes.byref(context)) == 0
        assert aio.io_submit(context, one, ctypes.byref(ctypes.pointer(request))) == 1
        assert aio.io_getevents(context, one, one, event, None) == 1
        return buffer[:struct.unpack("<16xq8x", event)[0]]

    (t.a / "f").write_bytes(bytes(4 * KIB))
    with opened(t.b / "f", os.O_RDONLY | os.O_DIRECT) as fd:
        with open(t.a / "f", "ab") as file:
            file.write(t.data(4 * KIB))
        same(read_asynchronously(fd, 4 * KIB), t.data(4 * KIB))
