"""Rings beside FUSE: they agree, they respect permissions, and a bad job harms nobody."""

import errno
import gc
import mmap
import os
import random
import signal
import stat
import threading
from pathlib import Path

import pytest

from cluster import await_exit, run, wait_until
from rings import (MIB, await_no_mappings, counting, installed, job, next_line, python_command,
                   shared_mappings)

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as another user")


@pytest.fixture
def redfs(pytestconfig):
    yield installed(pytestconfig)
    gc.collect()  # A traceback may hold a ring, which holds its mount.


@pytest.fixture
def ring(redfs, folder):
    with redfs.Ring(folder) as made:
        yield made


def ring_read(ring, file, offset, size):
    buffer = bytearray(b"?" * size)
    return bytes(buffer[:ring.read([(file, offset, buffer)])[0]])


@pytest.mark.parametrize("seed", range(2))
def test_ring_and_fuse_agree_at_once_with_a_byte_array(redfs, ring, folder, seed):
    chance = random.Random(seed)
    model = bytearray()
    shared = ring.allocate(3 * MIB)
    with redfs.File(folder / "file", "w+") as file, open(file.path, "rb", buffering=0) as cached:
        for step in range(150):
            offset = chance.randrange(chance.choice([5000, 300_000, 6 * MIB]))
            size = 1 + chance.randrange(chance.choice([10, 9000, 200_000, 200_000, 3 * MIB]))
            action = chance.choice(["ring write", "write"] * 3 + ["truncate", "sync"])
            if action == "truncate":
                os.ftruncate(file.fileno(), offset)
                model = model[:offset].ljust(offset, b"\0")
            elif action == "sync":
                ring.sync(file)
            else:
                shared[:size] = data = chance.randbytes(size)
                if action == "write":
                    os.pwrite(file.fileno(), data, offset)
                else:
                    ring.write([(file, offset, shared[:size])])
                model = model.ljust(offset, b"\0")
                model[offset:offset + size] = data

            where = f"step {step}: {action} of {size} at {offset}"
            assert os.stat(file.path).st_size == len(model), where
            start = max(offset - chance.randrange(10_000), 0)
            length = min(size + 20_000, len(shared))
            [count] = ring.read([(file, start, shared[:length])])
            assert bytes(shared[:count]) == model[start:start + length], where
            assert os.pread(cached.fileno(), length, start) == model[start:start + length], where
    assert (folder / "file").read_bytes() == model


def test_rings_agree_with_mapped_pages(redfs, ring, folder):
    (folder / "file").write_bytes(b"a" * 20000)
    with redfs.File(folder / "file", "r+") as file, mmap.mmap(file.fileno(), 0) as pages:
        assert pages[:] == b"a" * 20000
        ring.write([(file, 4090, b"ring" * 3)])
        assert pages[4089:4103] == b"a" + b"ring" * 3 + b"a"
        pages[9000:9003] = b"map"
        assert ring_read(ring, file, 8999, 5) == b"amapa"
        pages[9000:9003] = b"MAP"  # A dirty page must neither be lost, nor undo the next write.
        ring.write([(file, 9003, b"ring")])
        assert pages[9000:9007] == ring_read(ring, file, 9000, 7) == b"MAPring"
    assert (folder / "file").read_bytes()[9000:9007] == b"MAPring"


def test_synced_and_write_through_data_outlives_the_daemon(redfs, mount):
    data = random.randbytes(300_000)
    files = [redfs.File(mount / name, "w") for name in ("synced", "through")]
    with redfs.Ring(mount) as plain, redfs.Ring(mount, write_through=True) as through:
        plain.write([(files[0], 0, data)])
        plain.sync(files[0])
        through.write([(files[1], 0, data)])
        mount.kill()
    for file in files:
        with pytest.raises(OSError):
            file.close()
    mount.mount()
    assert (mount / "synced").read_bytes() == (mount / "through").read_bytes() == data


def test_aligned_reads_copy_nothing_in_the_daemon(redfs, shared_cluster):
    mount = shared_cluster.mount()
    data = random.randbytes(8 * MIB)
    (mount / "aligned").write_bytes(data)
    mount.remount()
    with redfs.Ring(mount) as ring, redfs.File(mount / "aligned", "r+") as file:
        shared = ring.allocate(len(data))
        with counting(mount) as grown:
            for size in (4096, 128 << 10, len(data)):
                end = min(256 * size, len(data))
                ring.read((file, at, shared[at:at + size]) for at in range(0, end, size))
        assert bytes(shared) == data
        assert grown["usrbio_read_bytes_total"] == 17 * MIB
        assert grown["client_copied_bytes_total"] == 0
        assert grown["usrbio_unsealed_copied_bytes_total"] == 0

        with counting(mount) as grown:
            ring.write([(file, 0, shared[:MIB])])
        assert grown["client_copied_bytes_total"] == MIB  # A write's one snapshot.
        del shared


def test_a_busy_ring_makes_few_system_calls(redfs, ring, shared_mount, folder):
    (folder / "file").write_bytes(random.randbytes(MIB))
    shared = ring.allocate(5000 * 4096)
    with redfs.File(folder / "file") as file, counting(shared_mount) as grown:
        ring.read((file, at % MIB, shared[at:at + 4096]) for at in range(0, len(shared), 4096))
    assert grown["usrbio_requests_total"] == 5000
    assert grown["usrbio_daemon_wakeups_total"] + grown["usrbio_job_wakeups_total"] < 500


def test_an_idle_ring_lets_the_daemon_sleep(ring, shared_mount, folder):
    (folder / "file").write_bytes(b"x")
    ring.read_files([folder / "file"])

    def runs():
        return Path(f"/proc/{shared_mount.pid}/schedstat").read_text()

    seen = [None]
    wait_until(lambda: seen.append(runs()) or seen[-1] == seen[-2], "the loop to sleep for a while")


@needs_root
def test_an_unprivileged_user_in_namespaces_gets_only_what_it_can_open(redfs, shared_mount):
    home = shared_mount / "contained"
    home.mkdir()
    for name, mode in {"secret": 0o600, "readable": 0o644, "setuid": 0o4777}.items():
        (home / name).write_bytes(name.encode())
        (home / name).chmod(mode)
    with redfs.File(home / "secret", "r+") as secret:
        run("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "unshare",
            "--map-root-user", "--mount", "--pid", "--net", "--ipc", "--fork", *python_command("""
            import errno, os, sys, pytest, redfs
            os.chroot(sys.argv[1])
            os.chdir("/contained")
            assert os.getpid() == 1 and not os.path.exists("/proc")
            ring = redfs.Ring(".")
            assert ring.read_files(["readable"]) == [b"readable"]
            ring.write([("setuid", 0, b"SET")])
            pytest.raises(PermissionError, ring.read_files, ["secret"])
            pytest.raises(PermissionError, ring.write, [("readable", 0, b"x")])
            file = redfs.File("readable")
            assert pytest.raises(OSError, ring.write, [(file, 0, b"x")]).value.errno == errno.EBADF
            file._key = int(sys.argv[2])  # Another user's, even if it leaks, opens nothing.
            for call in (ring.read, ring.write):
                failure = pytest.raises(OSError, call, [(file, 0, bytearray(1))])
                assert failure.value.errno == errno.EBADF
            """, shared_mount, secret._key), cwd="/")
    assert [(home / name).read_bytes() for name in ("secret", "readable", "setuid")] == [
        b"secret", b"readable", b"SETuid"]
    assert stat.S_IMODE((home / "setuid").stat().st_mode) == 0o777


def test_a_job_killed_in_flight_leaks_nothing_though_its_child_lives(redfs, shared_mount, folder):
    await_no_mappings(shared_mount)
    data = random.randbytes(4 * MIB)
    (folder / "file").write_bytes(data)
    with job("""
            import os, sys, redfs
            ring, file = redfs.Ring(sys.argv[1]), redfs.File(sys.argv[1], "r+")
            shared = ring.allocate(4 << 20)
            ring.read([(file, 0, shared)])
            if os.fork() == 0:
                sys.stdin.read()
                os._exit(0)
            print("ready", flush=True)
            while True:
                ring.write([(file, 0, shared)] * 4)
            """, folder / "file") as process:
        assert shared_mappings(shared_mount) == 2
        written = shared_mount.counters()["usrbio_written_bytes_total"]
        wait_until(lambda: shared_mount.counters()["usrbio_written_bytes_total"] > written)
        process.kill()
        await_no_mappings(shared_mount)
    assert (folder / "file").read_bytes() == data


def test_a_job_whose_ring_is_overwritten_gets_an_error_and_goes_on(redfs, folder):
    (folder / "file").write_bytes(b"intact")
    run(*python_command("""
        import ctypes, errno, sys, pytest, redfs
        ring = redfs.Ring(sys.argv[1])
        [line] = [line for line in open("/proc/self/maps") if "redfs-ring" in line]
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        ctypes.memset(start, 0x5a, end - start)
        assert pytest.raises(OSError, ring.read_files, sys.argv[1:]).value.errno == errno.EPROTO
        assert ring.read_files(sys.argv[1:]) == [b"intact"]
        """, folder / "file"))


def test_a_buffer_that_changes_in_flight_corrupts_no_stripe(redfs, cluster, mount):
    with redfs.Ring(mount) as ring, redfs.File(mount / "file", "w") as file:
        shared = ring.allocate(2 * MIB)
        done, changed = threading.Event(), threading.Event()

        def scribble():
            noise = memoryview(random.randbytes(3 * MIB))
            while not done.is_set():
                shared[:] = noise[random.randrange(MIB):][:len(shared)]
                changed.set()

        scribbler = threading.Thread(target=scribble)
        scribbler.start()
        try:
            for index in range(6):
                changed.clear()
                assert changed.wait(30)
                ring.write([(file, index * len(shared), shared)])
            ring.sync(file)
        finally:
            done.set()
            scribbler.join()
        shared.release()
    stored = (mount.remount() / "file").read_bytes()
    assert len(stored) == 12 * MIB and len(set(stored[::2 * MIB])) > 1
    group = mount.layout("file")["groups"][0]
    cluster.kill(*[shard["node"] for shard in group["shards"][:2]])
    assert (mount.remount() / "file").read_bytes() == stored


def test_a_stalled_wait_can_be_interrupted_and_ends_when_the_daemon_dies(redfs, cluster, mount):
    (mount / "file").write_bytes(random.randbytes(MIB))
    mount.remount()
    with job("""
            import signal, sys, redfs
            signal.signal(signal.SIGINT, signal.default_int_handler)  # Even if inherited ignored.
            ring, file = redfs.Ring(sys.argv[1]), redfs.File(sys.argv[1])
            print("ready", flush=True)
            sys.stdin.readline()
            while True:
                try:
                    ring.read([(file, 0, bytearray(1 << 20))])
                except KeyboardInterrupt:
                    print("interrupted", flush=True)
                except OSError as error:
                    print(error.errno, flush=True)
                    sys.stdin.read()
            """, mount / "file") as process:
        cluster.pause(*cluster.nodes)
        process.stdin.write(b"\n")
        wait_until(lambda: mount.counters()["usrbio_requests_total"] == 1)
        process.send_signal(signal.SIGINT)
        assert next_line(process) == "interrupted"
        wait_until(lambda: mount.counters()["usrbio_requests_total"] == 2)
        mount.kill()
        assert next_line(process) == str(errno.ENOTCONN)


def test_a_daemon_that_is_told_to_stop_does_so_under_a_busy_ring(redfs, shared_cluster):
    mount = shared_cluster.mount()
    (mount / "busy").write_bytes(random.randbytes(MIB))
    with job("""
            import sys, redfs
            ring, file = redfs.Ring(sys.argv[1]), redfs.File(sys.argv[1])
            batch = [(file, 0, ring.allocate(1 << 17))] * 1000  # The same bytes, again and again.
            print(ring.read(batch[:1]), flush=True)
            try:
                while True:
                    ring.read(batch)
            except OSError:
                print("failed", flush=True)
            """, mount / "busy") as process:
        await_exit(mount.pid, signal.SIGTERM)
        assert next_line(process) == "failed"
    assert not mount.mounted


def test_ring_writes_on_a_sync_mount_are_committed(redfs, shared_cluster, folder):
    there = shared_cluster.mount("sync") / folder.name
    with redfs.Ring(there) as ring, redfs.File(there / "file", "w") as file:
        ring.write([(file, 0, b"committed")])
        assert file.size() == (folder / "file").stat().st_size == len(b"committed")
