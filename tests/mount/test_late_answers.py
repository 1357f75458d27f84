"""Sizes stay right while the kernel has yet to get, or to store, the answer to another call."""

import os
import select
import signal
import subprocess
from pathlib import Path

import pytest

from cluster import wait_until
from helpers import Job, fallocate, gather, opened

CORES = sorted(os.sched_getaffinity(0))
REAL_TIME = subprocess.run(["chrt", "--fifo", "1", "true"], capture_output=True).returncode == 0

hogs_a_core = pytest.mark.skipif(len(CORES) < 2 or not REAL_TIME,
                                 reason="keeps a process off its core with a real-time one")


def on_first_core(function, *arguments):
    os.sched_setaffinity(0, CORES[:1])
    function(*arguments)


def hog(parent):
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    while os.getppid() == parent:
        pass


def truncate(path):
    os.truncate(path, 1)


def link(path):
    os.link(path, f"{path}.link")


@hogs_a_core
@pytest.mark.parametrize("change", [truncate, link])
def test_a_late_answer_does_not_hide_a_later_change(shared_cluster, mount_pair, change):
    here, there = (mount / change.__name__ for mount in mount_pair)
    here.touch()
    before = here.stat().st_ctime_ns
    shared_cluster.pause("meta")
    late = Job(on_first_core, change, here).await_blocked()
    busy = Job(on_first_core, hog, os.getpid())
    try:
        wait_until(lambda: os.sched_getscheduler(busy.pid) == os.SCHED_FIFO)
        shared_cluster.resume("meta")
        wait_until(lambda: there.stat().st_ctime_ns != before)
        os.truncate(there, 2)
    finally:
        busy.kill()
    late.result()
    # Asking for the size alone lets the kernel answer from whatever it has cached of it.
    with open(here, "rb") as file:
        assert file.seek(0, os.SEEK_END) == 2
    assert here.stat().st_size == 2


@pytest.mark.parametrize("resize", [os.ftruncate, lambda fd, size: fallocate(fd, 0, 0, size)],
                         ids=["truncate", "fallocate"])
def test_a_resize_that_waits_does_not_hide_another_mounts(cluster, resize):
    def write_and_freeze():
        with opened(writer / "f", os.O_WRONLY) as fd:
            os.write(fd, bytes(20))
            os.kill(writer.pid, signal.SIGSTOP)

    def open_and_resize(mount, size):
        with opened(mount / "f", os.O_WRONLY) as fd:
            resize(fd, size)

    def start_waiting(mount, size):
        def stays_blocked():
            calls = mount.counters()["meta_client_calls_total"]
            select.select([job.await_blocked()], [], [], 0.1)
            return mount.counters()["meta_client_calls_total"] == calls

        job = Job(open_and_resize, mount, size)
        wait_until(stays_blocked)
        return job

    here, writer, rival = (cluster.mount() for _ in range(3))
    (here / "f").touch()
    try:
        # The rival gets the file after the writer, and keeps this mount waiting for it.
        writing = Job(write_and_freeze)
        wait_until(lambda: "\nState:\tT" in Path(f"/proc/{writer.pid}/status").read_text())
        jobs = [start_waiting(rival, 25)]
        os.kill(rival.pid, signal.SIGSTOP)
        jobs.append(start_waiting(here, 30))
        os.kill(writer.pid, signal.SIGCONT)
        writing.result()
        asker = Job(os.path.getsize, here / "f")
        select.select([asker], [], [], 0.3)  # Time enough for a wrong answer.
    finally:
        os.kill(writer.pid, signal.SIGCONT)
        os.kill(rival.pid, signal.SIGCONT)
    assert asker.result() in (20, 25, 30)
    gather(jobs)
