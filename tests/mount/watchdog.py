"""Frees a test that hangs on a mount, and cleans up after the run, however it ends.

It is a process of its own because a page fault on a hung mount blocks all of Python's threads.
Each line of its input is a new time limit in seconds; 0 means none.
"""

import os
import select
import signal
import sys
from pathlib import Path

from cluster import abort_mounts, destroy


def watch(scratch, pytest_pid):
    limit = None
    while True:
        if not select.select([0], [], [], limit)[0]:
            os.kill(pytest_pid, signal.SIGALRM)
            abort_mounts(scratch)
            limit = None
        elif lines := os.read(0, 4096).split():
            limit = float(lines[-1]) or None
        else:
            return


if __name__ == "__main__":
    try:
        watch(Path(sys.argv[1]), os.getppid())
    finally:
        destroy(Path(sys.argv[1]))
