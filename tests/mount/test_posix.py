"""One mount behaves as a local file system does."""

import contextlib
import errno
import fcntl
import mmap
import os
import stat
import time

import pytest

from cluster import run
from helpers import (KIB, MIB, TIB, counting, data, fails, fallocate, libc_call, opened,
                     read_to_end, same)

AT_FDCWD = -100
NOREPLACE, EXCHANGE, WHITEOUT = 1, 2, 4
KEEP_SIZE, PUNCH_HOLE = 1, 2
CREATE = os.O_RDWR | os.O_CREAT


def rename2(source, target, flags):
    libc_call("renameat2", AT_FDCWD, bytes(source), AT_FDCWD, bytes(target), flags)


def test_rename_flags(folder):
    a, b = folder / "a", folder / "b"
    a.write_text("file")
    b.mkdir()
    fails(errno.EEXIST, rename2, a, b, NOREPLACE)
    fails(errno.EINVAL, rename2, a, folder / "c", WHITEOUT)
    rename2(a, b, EXCHANGE)
    assert a.is_dir() and b.read_text() == "file"


def test_special_files_links_and_times_survive_a_remount(shared_mount, folder):
    times = (-1_000_000_001, 5_000_000_000_123_456_789)
    os.mkfifo(folder / "fifo", 0o640)
    os.mknod(folder / "socket", stat.S_IFSOCK | 0o600)
    os.symlink("x" * 4000, folder / "symlink")
    (folder / "file").write_text("text")
    os.link(folder / "file", folder / "link")
    os.utime(folder / "file", ns=times)
    shared_mount.remount()

    assert os.lstat(folder / "fifo").st_mode == stat.S_IFIFO | 0o640
    assert os.lstat(folder / "socket").st_mode == stat.S_IFSOCK | 0o600
    assert os.readlink(folder / "symlink") == "x" * 4000
    info = os.stat(folder / "link")
    assert (info.st_nlink, info.st_atime_ns, info.st_mtime_ns) == (2, *times)


def test_truncating_at_open_sets_mtime(folder):
    for contents in (b"", b"old"):
        (folder / "f").write_bytes(contents)
        os.utime(folder / "f", (1, 1))
        with opened(folder / "f", os.O_RDWR | os.O_TRUNC) as fd:
            assert read_to_end(fd) == b"" and os.fstat(fd).st_mtime > 1


def test_removed_things_stay_open(folder):
    os.mkfifo(folder / "fifo")
    os.mkdir(folder / "directory")
    with opened(folder / "fifo", os.O_RDWR) as fifo, opened(folder / "directory") as directory:
        os.unlink(folder / "fifo")
        os.rmdir(folder / "directory")
        assert os.fstat(fifo).st_nlink == os.fstat(directory).st_nlink == 0


def test_xattrs(folder):
    path, value = folder / "f", data(30_000)
    path.touch()
    os.setxattr(path, "user.large", value)
    os.setxattr(path, "user.empty", b"")
    fails(errno.EEXIST, os.setxattr, path, "user.empty", b"x", os.XATTR_CREATE)
    fails(errno.ENODATA, os.setxattr, path, "user.absent", b"x", os.XATTR_REPLACE)
    fails(errno.ERANGE, libc_call, "getxattr", bytes(path), b"user.large", b" " * 10, 10)
    assert sorted(os.listxattr(path)) == ["user.empty", "user.large"]
    assert (os.getxattr(path, "user.large"), os.getxattr(path, "user.empty")) == (value, b"")
    os.removexattr(path, "user.large")
    assert os.listxattr(path) == ["user.empty"]


def test_a_sparse_file_of_many_terabytes(shared_mount, folder):
    size, offsets = 64 * TIB, [0, 4 * MIB - 100, 3 * TIB, 50 * TIB + 12288]
    with opened(folder / "f", CREATE) as fd:
        os.ftruncate(fd, size)
        for offset in offsets:
            os.pwrite(fd, data(8 * KIB, offset), offset)
    shared_mount.remount()

    with opened(folder / "f", os.O_RDWR) as fd:
        assert os.fstat(fd).st_size == size and os.fstat(fd).st_blocks * 512 == 32 * KIB
        for offset in offsets:
            same(os.pread(fd, 12 * KIB, offset), data(8 * KIB, offset) + bytes(4 * KIB))
        assert os.pread(fd, 100, size - 10) == bytes(10)
        assert os.lseek(fd, TIB, os.SEEK_DATA) == 3 * TIB
        assert os.lseek(fd, 3 * TIB, os.SEEK_HOLE) == 3 * TIB + 8 * KIB
        fallocate(fd, KEEP_SIZE | PUNCH_HOLE, TIB, 10 * TIB)
        assert os.lseek(fd, TIB, os.SEEK_DATA) == offsets[-1]
        fails(errno.ENXIO, os.lseek, fd, 51 * TIB, os.SEEK_DATA)
        fails(errno.ENXIO, os.lseek, fd, -1, os.SEEK_HOLE)


def test_copy_file_range_stays_in_the_daemon(shared_mount, folder):
    contents = data(5 * MIB + 7)
    (folder / "source").write_bytes(contents)
    with opened(folder / "source") as source, opened(folder / "target", CREATE) as target:
        os.write(target, b"x" * 2000)
        assert os.pread(target, 2000, 0) == b"x" * 2000
        with counting(shared_mount) as counts:
            assert os.copy_file_range(source, target, 9 * MIB, 3, 1000) == len(contents) - 3
        assert counts["fuse_written_bytes_total"] == 0
        same(read_to_end(target), b"x" * 1000 + contents[3:])


def test_append_mode_can_change_and_spares_mappings(shared_mount, folder):
    (folder / "f").write_bytes(b"0123")
    with opened(folder / "f", os.O_RDWR) as fd, mmap.mmap(fd, 0) as view:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        os.write(fd, b"a")
        view[1:2] = b"m"
    with opened(folder / "f", os.O_WRONLY | os.O_APPEND) as fd:
        os.pwrite(fd, b"b", 0)
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)
        os.pwrite(fd, b"c", 0)
    shared_mount.remount()
    assert (folder / "f").read_bytes() == b"cm23ab"


def test_a_long_listing_can_be_resumed_and_rewound(folder):
    names = {f"{number:0100}" for number in range(600)}
    with opened(folder) as directory:
        assert os.listdir(directory) == []
        for name in names:
            os.mknod(folder / name)
        assert sorted(os.listdir(directory)) == sorted(names)
    assert len(run("ls", "-la", folder).stdout.splitlines()) == len(names) + 3


def test_listing_does_not_bring_back_an_old_size(folder):
    for number in range(100):
        (folder / str(number)).touch()
    with os.scandir(folder) as entries:
        next(entries).stat()
        for number in range(100):
            (folder / str(number)).write_bytes(b"grown")
        assert {entry.stat().st_size for entry in entries} == {5}


@pytest.mark.parametrize("written", ["after the fetch", "before it, and committed after it"])
def test_a_page_that_was_fetched_ahead_does_not_bring_back_an_old_size(folder, written):
    for number in range(700):
        os.mknod(folder / f"{number:0200}")
    late = os.listdir(folder)[512:560]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(opened(folder / name, os.O_WRONLY)) for name in late]

        def write_all():
            for fd in files:
                os.write(fd, b"grown")

        if written != "after the fetch":
            write_all()
            time.sleep(0.6)  # The commits come after a second, and the page then has 0.6 s left.
        entries = stack.enter_context(os.scandir(folder))
        for _ in range(300):
            next(entries).stat()
        if written == "after the fetch":
            write_all()
        else:
            time.sleep(0.6)
        sizes = {entry.name: entry.stat().st_size for entry in entries}
    assert [sizes[name] for name in late] == [5] * len(late)


@pytest.mark.parametrize("size", [10, 100 * KIB])
@pytest.mark.parametrize("before", [b"", b"older bytes"])
def test_an_mtime_that_is_set_before_close_stays_until_the_next_write(mount_pair, folder, size,
                                                                      before):
    def seen():
        stats = [(mount / folder.name / "f").stat() for mount in mount_pair]
        assert stats[0].st_ctime >= began - 1
        [both] = {(each.st_size, each.st_mtime) for each in stats}
        return both

    began = time.time()
    if before:
        (folder / "f").write_bytes(before)
    with opened(folder / "f", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
        os.write(fd, data(size))
        os.utime(fd, (1, 2))
        assert seen() == (len(before) + size, 2)
    assert seen() == (len(before) + size, 2)
    with opened(folder / "f", os.O_WRONLY) as fd:
        os.write(fd, b"x")
    assert seen()[1] >= began - 1


def test_unknown_ioctls_are_refused(folder):
    with opened(folder) as fd:
        fails(errno.ENOTTY, fcntl.ioctl, fd, 0x1234)


def test_read_only_and_subdirectory_mounts(shared_cluster, folder):
    (folder / "inner").mkdir()
    (folder / "inner" / "program").write_text("#!/bin/sh\n")
    (folder / "inner" / "program").chmod(0o755)
    mount = shared_cluster.mount("ro", "noexec", f"subdir=/{folder.name}/inner")
    assert os.listdir(mount) == ["program"]
    assert os.stat(mount).st_ino == os.stat(folder / "inner").st_ino
    fails(errno.EROFS, os.mkdir, mount / "new")
    with pytest.raises(PermissionError):
        run(mount / "program")
    (folder / "inner").chmod(0o750)
    assert stat.S_IMODE(os.stat(mount).st_mode) == 0o750
