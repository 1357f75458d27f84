"""The kernel's size and mapped pages keep up with writes that it does not see."""

import ctypes
import gc
import mmap
import os

import pytest

from helpers import KIB, LIBC, Job, counting, data, gather, opened, same
from rings import installed

PAGE = mmap.PAGESIZE


@pytest.fixture
def redfs(pytestconfig):
    yield installed(pytestconfig)
    gc.collect()  # A traceback may hold a ring, which holds its mount.


def map_past_the_end(fd, size):
    """Python's own mmap refuses to."""
    call = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int,
                            ctypes.c_int, ctypes.c_int, ctypes.c_int64)(("mmap", LIBC))
    return call(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)


@pytest.mark.parametrize("way", ["mapping", "copy"])
def test_a_file_that_a_ring_has_grown_is_whole(redfs, folder, way):
    def grow_and_read():
        with redfs.Ring(folder) as ring, redfs.File(folder / "f", "w") as file, \
                opened(folder / "f") as fd, opened(folder / "copy", os.O_RDWR | os.O_CREAT) as copy:
            address = map_past_the_end(fd, 64 * KIB)
            for size in (100, 5 * PAGE + 1, 2 * PAGE, 5 * PAGE + 1):
                os.ftruncate(file.fileno(), 50)
                ring.write([(file, 0, data(size))])
                if way == "mapping":
                    same(ctypes.string_at(address, size), data(size))
                else:
                    copied = os.copy_file_range(fd, copy, 64 * KIB, 0, 0)
                    same(os.pread(copy, copied, 0), data(size))

    Job(grow_and_read).result()  # The old size would mean SIGBUS.


def test_ring_writes_that_nobody_reads_need_few_notifications(redfs, shared_mount, folder):
    with redfs.Ring(folder) as ring, redfs.File(folder / "f", "w") as file:
        with counting(shared_mount) as counts:
            for index in range(50):
                ring.write([(file, index * KIB, data(KIB))])
    assert counts["fuse_notifications_total"] < 10


@pytest.mark.parametrize("way", ["ring", "write-only", "O_DIRECT"])
def test_stores_to_a_page_do_not_undo_a_write_to_its_other_bytes(redfs, folder, way):
    def store():
        with opened(path, os.O_RDWR) as fd, mmap.mmap(fd, 0) as view:
            count = 0
            while not stop[0]:
                count += 1
                view[:8] = view[-8:] = count.to_bytes(8)
        return count.to_bytes(8)

    path, stop = folder / "f", mmap.mmap(-1, 1)
    path.write_bytes(bytes(PAGE))
    storer = Job(store)
    try:
        with redfs.Ring(folder) as ring, redfs.File(path, "r+") as file, \
                opened(path, os.O_RDWR | os.O_DIRECT if way == "O_DIRECT" else os.O_WRONLY) as fd:
            for step in range(200):
                if way == "ring":
                    ring.write([(file, KIB, data(KIB, step))])
                else:
                    os.pwrite(fd, data(KIB, step), KIB)
                same(os.pread(file.fileno(), KIB, KIB), data(KIB, step), f"step {step}")
    finally:
        stop[0] = 1
        last = storer.result()
    want = last.ljust(KIB, b"\0") + data(KIB, 199) + last.rjust(PAGE - 2 * KIB, b"\0")
    same(path.read_bytes(), want)


def test_racing_readers_see_all_that_another_mount_has_appended(shared_cluster, folder):
    def follow(niceness):
        os.nice(niceness)  # One that is slow to take its answer overtakes a later one.
        with opened(here / folder.name / "f") as fd:
            while not stop[0]:
                if count := durable.value:
                    same(os.pread(fd, 100, (count - 1) * 100), records[count], f"record {count}")

    here = shared_cluster.mount("prefer_cache")
    durable, stop = ctypes.c_uint64.from_buffer(mmap.mmap(-1, 8)), mmap.mmap(-1, 1)
    records = [data(100, count) for count in range(300)]
    (folder / "f").touch()
    readers = [Job(follow, niceness) for niceness in [0, 19] * 8]
    try:
        with opened(folder / "f", os.O_WRONLY | os.O_SYNC) as fd:
            for count in range(1, len(records)):
                os.write(fd, records[count])
                durable.value = count
    finally:
        stop[0] = 1
    gather(readers)
    here.unmount()
