"""Which opens use the kernel's page cache, and that every mix of opens sees the same bytes."""

import contextlib
import itertools
import mmap
import os
import platform
import random
import re

import pytest

from cluster import wait_until
from helpers import KIB, MIB, Job, counting, data, opened, read_to_end, same

LARGE = 20 * MIB
KERNEL = tuple(int(part) for part in re.findall(r"\d+", platform.release())[:2])
needs_direct_mappings = pytest.mark.skipif(KERNEL < (6, 6), reason="needs Linux 6.6")


def check_fill(attempt, size):
    """The kernel may evict a page at any time, which can only add to the bytes that it fetches."""
    fills = (attempt()["fuse_cache_fill_bytes_total"] for _ in range(3))
    assert next((fill for fill in fills if fill <= size), "too much") == size


def read_in_calls(path, call_bytes, total_bytes):
    with opened(path) as fd:
        for offset in range(0, total_bytes, call_bytes):
            os.pread(fd, call_bytes, offset)


@pytest.mark.parametrize("options", [[], ["prefer_cache"]], ids=["default", "prefer_cache"])
@pytest.mark.parametrize("size", [256 * KIB, LARGE])
def test_opens_of_every_kind_and_mappings_agree(shared_cluster, folder, options, size):
    mount = shared_cluster.mount(*options)
    path, rng, span = mount / folder.name / "f", random.Random(size), 64 * KIB
    model = bytearray(data(size))
    path.write_bytes(model)
    with contextlib.ExitStack() as stack:
        plain, write_only, direct, appending = (
            stack.enter_context(opened(path, flags)) for flags in
            (os.O_RDWR, os.O_WRONLY, os.O_RDWR | os.O_DIRECT, os.O_RDWR | os.O_APPEND))
        view = stack.enter_context(mmap.mmap(plain, 0))
        for step in range(150):
            at, piece = rng.randrange(span), rng.randbytes(rng.randrange(1, 9000))
            model[at:at + len(piece)] = piece
            if (writer := rng.choice([plain, write_only, direct, view])) is view:
                view[at:at + len(piece)] = piece
            else:
                os.pwrite(writer, piece, at)
            reader = rng.choice([plain, direct, appending, view])
            got = view[:2 * span] if reader is view else os.pread(reader, 2 * span, 0)
            same(got, model[:2 * span], f"step {step}, written by {writer}, read by {reader}")
    mount.unmount()
    same((folder / "f").read_bytes(), model)


def test_a_small_file_is_fetched_once_until_it_changes(mount_pair, folder):
    def opens_cached():
        with counting(here) as counts, opened(folder / "f"):
            pass
        return counts["fuse_cached_opens_total"]

    def change_and_read():
        version = next(versions)
        with opened(there / folder.name / "f", os.O_WRONLY | os.O_CREAT) as fd:
            os.write(fd, data(MIB, version))
            os.utime(fd, (1, 1))
        wait_until(opens_cached, "the file to be taken for settled")
        with counting(here) as counts:
            for _ in range(3):
                same((folder / "f").read_bytes(), data(MIB, version))
        assert counts["fuse_flushes_total"] == 0
        return counts

    (here, there), versions = mount_pair, itertools.count()
    for _ in range(2):
        check_fill(change_and_read, MIB)


def test_an_open_file_sees_a_change_that_keeps_size_and_mtime(mount_pair, folder):
    with opened(mount_pair[1] / folder.name / "f", os.O_WRONLY | os.O_CREAT) as writer:
        os.write(writer, data(KIB))
        with opened(folder / "f") as reader:
            for version in range(10):
                os.pwrite(writer, data(KIB, version), 0)
                os.utime(writer, (1, 1))
                os.fsync(writer)
                same(read_to_end(reader), data(KIB, version))


@needs_direct_mappings
def test_a_stream_takes_one_request_a_call_and_no_copy(shared_mount, folder):
    with mmap.mmap(-1, MIB) as block, opened(folder / "f", os.O_RDWR | os.O_CREAT) as fd:
        with counting(shared_mount) as counts:
            for _ in range(64):
                os.write(fd, block)
            for offset in range(0, 64 * MIB, MIB):
                os.preadv(fd, [block], offset)
    assert counts["fuse_write_copied_bytes_total"] == 0
    assert counts["fuse_direct_read_bytes_total"] == 64 * MIB
    assert counts["fuse_requests_total"] < 128 + 30  # Reading the counters takes some.


@needs_direct_mappings
@pytest.mark.parametrize("lesson", ["small reads", "rereads"])
def test_a_large_file_is_cached_once_that_would_help(shared_mount, folder, lesson):
    def teach_and_read():
        path = folder / "f"
        path.unlink(missing_ok=True)
        path.write_bytes(data(LARGE))
        with opened(path, os.O_PATH):  # Keeps the inode, and so its history, in the kernel.
            with counting(shared_mount) as first:
                if lesson == "small reads":
                    read_in_calls(path, 4 * KIB, 100 * KIB)  # Too few to mark the thread.
                else:
                    read_in_calls(path, MIB, LARGE)
                    read_in_calls(path, MIB, LARGE)
            with counting(shared_mount) as later:
                read_in_calls(path, MIB, LARGE)
                read_in_calls(path, MIB, LARGE)
        assert first["fuse_cache_fill_bytes_total"] == later["fuse_direct_read_bytes_total"] == 0
        return later

    check_fill(teach_and_read, LARGE)


@needs_direct_mappings
def test_a_thread_that_streams_in_small_calls_gets_the_cache_for_a_while(shared_mount, folder):
    def cached_opens(name, times=1):
        with counting(shared_mount) as counts:
            for _ in range(times):
                os.close(os.open(folder / name, os.O_RDONLY))
        return counts["fuse_cached_opens_total"]

    def read_shards():
        read_in_calls(folder / "header", 4 * KIB, 200 * KIB)
        with opened(folder / "samples") as fd:
            for page in random.Random(1).sample(range(LARGE // (4 * KIB)), 500):
                os.pread(fd, 4 * KIB, page * 4 * KIB)
        assert cached_opens("next") == 0
        read_in_calls(folder / "shard", 8 * KIB, 4 * MIB)
        assert Job(cached_opens, "next").result() == 0
        assert cached_opens("next", 100) == 64

    for name in "header", "samples", "shard", "next":
        (folder / name).touch()
        os.truncate(folder / name, LARGE)
    Job(read_shards).result()


def test_what_was_synced_survives_the_daemon(shared_cluster, folder):
    def write_and_kill_the_daemon():
        for name, flags in (("direct", os.O_WRONLY), ("cached", os.O_RDWR)):
            os.write(os.open(directory / name, flags | os.O_SYNC), b"durable")
        synced, unmapped = (mmap.mmap(os.open(directory / name, os.O_RDWR), 0) for name in maps)
        synced[:] = unmapped[:] = b"durable"
        synced.flush()
        unmapped.close()
        mount.kill()

    mount = shared_cluster.mount()
    directory, maps = mount / folder.name, ["synced", "unmapped"]
    for name in ["direct", "cached", *maps]:
        (directory / name).write_bytes(b"earlier")
    Job(write_and_kill_the_daemon).result()
    for name in ["direct", "cached", *maps]:
        assert (folder / name).read_bytes() == b"durable", name
