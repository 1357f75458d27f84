"""A stalled call can be interrupted, a quick one is not, and the mount can always be unmounted."""

import errno
import os
import signal

from cluster import await_exit, run, wait_until
from helpers import MIB, Job, data, errno_of, fio, gather, libc_call, opened, same


def handle(number):
    signal.signal(number, lambda *_: None)


def test_signals_do_not_fail_quick_calls(folder):
    def work():
        handle(signal.SIGALRM)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        for number in range(100):
            fd = libc_call("open", bytes(folder / str(number)), os.O_RDWR | os.O_CREAT, 0o644)
            assert libc_call("write", fd, bytes(10_000), 10_000) == 10_000
            libc_call("fsync", fd)
            libc_call("close", fd)
        signal.setitimer(signal.ITIMER_REAL, 0)

    Job(work).result()


def test_stalled_calls_answer_to_signals(cluster, mount):
    def stalled(name, *arguments):
        def call():
            handle(signal.SIGINT)
            handle(signal.SIGUSR1)
            return errno_of(libc_call, name, *arguments)

        return Job(call).await_blocked()

    def read(name):
        buffer = b" " * 4096
        return stalled("read", os.open(mount / name, os.O_RDONLY | os.O_DIRECT), buffer, 4096)

    def scenario():
        cluster.pause(*cluster.nodes)
        interrupted, nudged, terminated, killed = (read(name) for name in "abcd")
        cluster.pause("meta")
        patient, doomed = (stalled("mkdirat", fd, b"new", 0o755) for fd in parents)

        os.kill(nudged.pid, signal.SIGUSR1)
        os.kill(killed.pid, signal.SIGUSR1)  # The kernel reports only this first signal.
        os.kill(patient.pid, signal.SIGINT)
        os.kill(interrupted.pid, signal.SIGINT)
        assert interrupted.result() == errno.EINTR
        terminated.kill(signal.SIGTERM)
        killed.kill()
        doomed.kill()
        cluster.resume(*cluster.servers)
        assert gather([nudged, patient]) == [0, 0]

    for name in "abcd":
        (mount / name).write_bytes(data(MIB))
    for name in "xy":
        (mount / name).mkdir()
    mount.remount()
    with opened(mount / "x") as x, opened(mount / "y") as y:
        parents = x, y
        Job(scenario).result()
    assert (mount / "x" / "new").is_dir()


def test_a_killed_writer_gets_free_of_a_full_pool(cluster):
    def write_for_ever(name):
        with opened(mount / name, os.O_WRONLY | os.O_CREAT) as fd:
            while True:
                os.write(fd, block)

    def stopped_moving():
        counts.append(mount.counters()["fuse_written_bytes_total"])
        return counts[-1] > 0 and counts[-5:] == [counts[-1]] * 5

    mount, block, counts = cluster.mount("memory=128M"), data(MIB), []
    cluster.pause(*cluster.nodes)
    writers = [Job(write_for_ever, str(number)) for number in range(12)]
    wait_until(stopped_moving, "the writers to stall")
    (mount / "other requests are served").mkdir()
    for writer in writers:
        os.kill(writer.pid, signal.SIGKILL)
    for writer in writers:
        writer.kill()

    cluster.resume(*cluster.nodes)
    for number in range(12):
        with opened(mount / str(number), os.O_RDWR) as fd:
            os.fsync(fd)
            size = os.fstat(fd).st_size
            for offset in range(0, size, MIB):
                same(os.pread(fd, MIB, offset), block[:size - offset])


def test_more_writes_in_flight_than_memory(cluster):
    fio(cluster.mount("memory=128M"), rw="randwrite", bs=MIB, size=48 * MIB, numjobs=4,
        ioengine="libaio", iodepth=48, direct=1)


def test_unmounting_a_dead_cluster(cluster):
    idle, busy = cluster.mount(), cluster.mount()
    cluster.kill(*cluster.servers)
    caller = Job(errno_of, os.mkdir, busy / "never").await_blocked()
    await_exit(busy.pid, signal.SIGTERM)
    assert caller.result() != 0 and not busy.mounted

    run(*(["umount"] if os.geteuid() == 0 else ["fusermount3", "-u"]), idle.path, timeout=60)
    await_exit(idle.pid)
