"""The kernel stores an answer when its caller next runs, which may be after a later invalidation."""

import os
import subprocess

import pytest

from cluster import wait_until
from helpers import Job

CORES = sorted(os.sched_getaffinity(0))
REAL_TIME = subprocess.run(["chrt", "--fifo", "1", "true"], capture_output=True).returncode == 0

pytestmark = pytest.mark.skipif(len(CORES) < 2 or not REAL_TIME,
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
