"""The programs that test_deploy.py runs on its machines. Any error ends them with a traceback."""

import fcntl
import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

MOUNT = Path("/mnt/redfs")


def contents(name, number):
    source = random.Random(f"{name}/{number}")
    return source.randbytes(source.choice([100, 20_000, 300_000]))


def work(name, stop):
    """Saves files, and counts under a lock that both clients take. Prints when each round ends."""
    folder = MOUNT / name
    folder.mkdir()
    with open(folder / "log", "ab", buffering=0) as log:  # Open through every fault.
        for number in itertools.count():
            if Path(stop).exists():
                break
            (folder / "draft").write_bytes(contents(name, number))
            (folder / "draft").rename(folder / str(number))
            with open(os.open(MOUNT / "count", os.O_RDWR | os.O_CREAT), "r+b") as counter:
                fcntl.flock(counter, fcntl.LOCK_EX)
                count = int(counter.read() or 0)
                counter.seek(0)
                counter.write(b"%d" % (count + 1))
            log.write(b"%d\n" % number)
            os.fsync(log.fileno())
            print(time.monotonic(), flush=True)
    Path(f"{stop}.{name}").touch()


def check(*counts):
    rounds = {name: int(count) for name, count in (word.split("=") for word in counts)}
    assert int((MOUNT / "count").read_text()) == sum(rounds.values())
    for name, count in rounds.items():
        assert (MOUNT / name / "log").read_text().split() == [str(n) for n in range(count)]
        assert len(os.listdir(MOUNT / name)) == count + 1
        for number in range(count):
            assert (MOUNT / name / str(number)).read_bytes() == contents(name, number)


def ask(program, server, stop):
    """Prints when each question began and ended that the server answered as the active one."""
    while not Path(stop).exists():
        asked = time.monotonic()
        result = subprocess.run([program, "status", f"{server}:7400", "--json", "--keyfile",
                                 "/etc/redfs/cluster.key"], capture_output=True)
        if result.stdout:
            print(asked, time.monotonic(), flush=True)
        time.sleep(0.1)


if __name__ == "__main__":
    {"work": work, "check": check, "ask": ask}[sys.argv[1]](*sys.argv[2:])
