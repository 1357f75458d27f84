"""3FS's Python modules and its 3fs-virt directory, used the way its callers use them."""

import contextlib
import datetime
import errno
import os
import random
import stat
import uuid
from multiprocessing.shared_memory import SharedMemory

import pytest

from cluster import run
from rings import MIB, await_no_mappings, installed, job, python_command


@pytest.fixture
def io(pytestconfig):
    return installed(pytestconfig, "hf3fs_fuse.io")


@pytest.fixture
def native(pytestconfig):
    return installed(pytestconfig, "hf3fs_py_usrbio")


@pytest.fixture
def shm():
    memory = SharedMemory(create=True, size=MIB)
    yield memory
    memory.close()
    with contextlib.suppress(FileNotFoundError):
        memory.unlink()


@pytest.fixture(scope="module")
def virtual(shared_cluster):
    return shared_cluster.mount("hf3fs")


@contextlib.contextmanager
def registered(io, path):
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    io.register_fd(fd)
    try:
        yield fd
    finally:
        io.deregister_fd(fd)
        os.close(fd)


def test_a_kv_cache_publishes_pages_to_another_mount_without_fsync(io, shared_mount, virtual, shm):
    page = 100_000
    places = [7, 0, (1 << 40) // page - 1, 3]
    assert io.extract_mount_point(str(shared_mount)) == str(shared_mount)
    readable = SharedMemory(create=True, size=MIB)
    writes, reads = io.make_iovec(shm, str(shared_mount)), io.make_iovec(readable, str(virtual))
    shm.unlink()
    readable.unlink()

    def transfer(mount, iov, read, fd):
        ring = io.make_ioring(str(mount), 8, for_read=read, timeout=1)
        for index, place in enumerate(places):
            ring.prepare(iov[index * page:(index + 1) * page], read, fd, place * page, place)
        done = ring.submit().wait(min_results=4, timeout=datetime.timedelta(seconds=60))
        assert [(part.userdata, part.result) for part in done] == [(at, page) for at in places]

    with registered(io, shared_mount / "cache") as out, registered(io, virtual / "cache") as back:
        os.ftruncate(out, 1 << 40)
        for _ in range(2):
            shm.buf[:4 * page] = random.randbytes(4 * page)
            transfer(shared_mount, writes, False, out)
            transfer(virtual, reads, True, back)
            assert bytes(readable.buf) == bytes(shm.buf)
    readable.close()  # With its iovec still alive.
    del writes, reads
    await_no_mappings(shared_mount)


def test_iovecs_slice_and_waits_expire(io, shared_mount, folder, shm):
    iov = io.make_iovec(shm, str(shared_mount))
    iov[10:15] = b"hello"
    part = iov[8:][2:7]
    assert (bytes(memoryview(part)), part.base_off) == (b"hello", 10)
    with shm.buf[11:13] as inner:
        assert part.slice_by(inner).base_off == 11
    pytest.raises(IndexError, part.slice_by, shm.buf)
    pytest.raises(ValueError, iov.__getitem__, slice(None, None, 2))

    ring = io.make_ioring(str(shared_mount), 1)
    assert ring.ior.entries == 1 and ring.wait() == ring.wait(min_results=1, timeout=0.01) == []
    with registered(io, folder / "empty") as fd:
        assert pytest.raises(OSError, io.register_fd, fd).value.errno == errno.EINVAL
        ring.prepare(part, True, fd, 0)
        assert pytest.raises(OSError, ring.prepare, iov, True, fd, 0).value.errno == errno.EAGAIN
        [done] = ring.submit().wait(min_results=1)
        assert done is part and done.result == 0
    ring.ior.destroy()
    del iov


def test_the_plain_functions(io, folder, scratch):
    data = random.randbytes(10_000)
    path = str(folder / "file")
    (folder / "file").write_bytes(data)
    assert io.extract_mount_point(str(scratch)) is None
    assert io.read_file(path) == data and io.read_file(path, block_size=999, off=5) == data[5:]
    seen = []
    io.read_file(path, block_size=10, cb=lambda view, at: seen.append(bytes(view)) or at > 0 or 50)
    assert seen == [data[:10], data[50:60]]

    io.hardlink(path, path + ".link")
    io.punch_hole(path, [10, 100], [20, 10_000])
    assert (folder / "file.link").read_bytes() == data[:10] + bytes(10) + data[20:100] + bytes(9900)
    pytest.raises(RuntimeError, io.punch_hole, path, [1], [])
    with open(path) as file:
        assert (io.force_fsync(file.fileno()), io.force_fsync(-1)) == (0, -1)


def test_the_virtual_directory_needs_its_option_and_cannot_be_changed(shared_mount, virtual):
    assert not (shared_mount / "3fs-virt").exists()
    assert (virtual / "3fs-virt").stat().st_mode == stat.S_IFDIR | 0o555
    assert (virtual / "3fs-virt/iovs").stat().st_mode == stat.S_IFDIR | 0o777
    assert os.listdir(virtual / "3fs-virt") == ["iovs"]
    (virtual / "real").mkdir()
    iovs = virtual / "3fs-virt/iovs"
    for change in ((iovs / "file").touch, (iovs / "folder").mkdir, iovs.rmdir,
                   lambda: iovs.chmod(0), lambda: (virtual / "real").rename(iovs / "real"),
                   lambda: (virtual / "real").rename(virtual / "3fs-virt"),
                   lambda: (virtual / "3fs-virt").rename(virtual / "other"),
                   lambda: os.setxattr(iovs, "user.name", b"")):
        pytest.raises(PermissionError, change)


def test_a_symlink_registers_memory(io, native, virtual, shm):
    id = str(uuid.uuid4())
    link = virtual / "3fs-virt/iovs" / f"{id}.b4096"
    link.symlink_to(f"/dev/shm/{shm.name}")
    shm.unlink()
    assert os.listdir(link.parent) == [link.name] and os.readlink(link) == f"/dev/shm/{shm.name}"
    assert not os.path.lexists(link.with_name(id))

    (virtual / "linked").write_bytes(b"through a link")
    ring = native.ioring(str(virtual), 1)
    iov = native.iovec(shm.buf, id, str(virtual))
    with registered(io, virtual / "linked") as fd:
        assert ring.prepare(iov, True, fd, 0).submit().wait(min_results=1)[0].result == 14
        assert shm.buf[:14] == b"through a link"
        link.unlink()
        ring.prepare(iov, True, fd, 0).submit()
        assert ring.wait(min_results=1)[0].result == -errno.EINVAL
    ring.destroy()
    pytest.raises(FileNotFoundError, link.unlink)
    await_no_mappings(virtual)


def test_only_a_plain_file_in_dev_shm_can_be_linked(virtual, scratch, shm):
    iovs = virtual / "3fs-virt/iovs"
    target = f"/dev/shm/{shm.name}"
    (scratch / "file").write_bytes(b"x")
    os.symlink(target, target + ".link")
    try:
        for name, wrong in [("no uuid", target), (uuid.uuid4(), scratch / "file"),
                            (uuid.uuid4(), f"/dev/shm/../..{scratch}/file"),
                            (uuid.uuid4(), target + ".link"), (uuid.uuid4(), "/dev/shm/")]:
            assert pytest.raises(OSError, os.symlink, wrong, iovs / str(name)).value.errno == (
                errno.EINVAL)
    finally:
        os.unlink(target + ".link")
    assert not os.listdir(iovs)


@pytest.mark.skipif(os.geteuid() != 0, reason="acts as another user")
def test_links_are_private_to_their_user(virtual, shm):
    link = virtual / "3fs-virt/iovs" / str(uuid.uuid4())
    link.symlink_to(f"/dev/shm/{shm.name}")
    run(*python_command("""
        import os, sys, pytest
        link, target = sys.argv[1:]
        os.setuid(65534)
        assert not os.listdir(os.path.dirname(link))
        pytest.raises(FileNotFoundError, os.readlink, link)
        pytest.raises(FileNotFoundError, os.unlink, link)
        pytest.raises(PermissionError, os.symlink, target, link)
        """, link, f"/dev/shm/{shm.name}"))
    link.unlink()


def test_a_dead_process_loses_its_links(virtual, shm):
    iovs = virtual / "3fs-virt/iovs"
    with job("""
            import os, sys, threading, uuid
            def link():
                for _ in range(150):
                    os.symlink(sys.argv[1], f"{sys.argv[2]}/{uuid.uuid4()}")
                print("linked", flush=True)
            threading.Thread(target=link).start()
            sys.stdin.read()
            """, f"/dev/shm/{shm.name}", iovs):
        assert len(set(os.listdir(iovs))) == 150
    await_no_mappings(virtual)
    assert not os.listdir(iovs)
