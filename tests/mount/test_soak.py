"""stress-ng and dbench on two mounts at once. scripts/soak runs this for a given time.

The load comes in rounds. Each runs some of the stressors beside dbench and deletes its files; then
the daemons' memory is measured.
"""

import collections
import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from cluster import abort_mounts, wait_until

SECONDS = int(os.environ.get("REDFS_SOAK_SECONDS", "40"))
GROUPS = 5  # The stressors take turns: all at once, the slow ones never finish an operation.
ROUNDS = GROUPS * math.ceil(SECONDS / GROUPS / 30)
HANG_SECONDS = 120  # How long a program may take to finish once its time is up.

# The smallest budgets, so that caches are full early.
BUDGET_MIB = 128
META_BUDGET_MIB = 32
OVERHEAD_MIB = 64  # Code, stacks and the allocator's spare memory.
LONG = SECONDS >= 480  # In a shorter run, caches are still filling.
GROWTH_MIB = 8

# Only those that keep to their directory: dir, iomix, link, open, touch and others do not.
# The io-uring stressor of stress-ng 0.15 fails on ext4 too.
STRESSORS = """
    access aiol chdir chmod chown copy-file dentry dirdeep dirmany fallocate fcntl filename
    flock fpunch fsize hdd locka lockf lockofd mmap msync readahead rename seek symlink
    sync-file utime xattr
""".split()
# By default these make gigabytes or many thousands of names, and spend a round setting up.
SIZES = """
    --chdir-dirs=64 --copy-file-bytes=128M --dentries=256 --dirdeep-inodes=500
    --fallocate-bytes=16M --filename-opts=ext --hdd-bytes=16M --mmap-bytes=1M --mmap-file
    --msync-bytes=4M --readahead-bytes=16M --seek-size=16M --sync-file-bytes=16M
""".split()


def stress_ng(directory, stressors, seconds):
    return ["stress-ng", "--verify", "--metrics-brief", f"--timeout={seconds}",
            f"--temp-path={directory}", *SIZES, *(f"--{name}=1" for name in stressors)]


def dbench(directory, seconds):
    measured = math.ceil(seconds / 1.2)  # It warms up for a fifth of this.
    return ["dbench", f"--timelimit={measured}", f"--directory={directory}", "2"]


def stress_ng_operations(output):
    assert not re.search(r"^stress-ng: (fail|error|warn)|skipping", output, re.MULTILINE), output
    rows = re.findall(r"\] ([a-z-]+) +(\d+) +\d+\.\d+ ", output)
    return {name: int(count) for name, count in rows}


def dbench_operations(output):
    assert "Throughput" in output and not re.search(r"ERROR|^\[\d+\] ", output, re.M), output
    return {"dbench": sum(map(int, re.findall(r"^ [A-Z]\w+ +(\d+) ", output, re.MULTILINE)))}


def run_round(cluster, scratch, stressors, seconds):
    """Runs both programs on every mount, and returns how many operations each load did."""
    loads = []
    for mount in cluster.mounts:
        own = mount / mount.path.name
        own.mkdir()
        loads += [(stress_ng(mount, stressors, seconds), stress_ng_operations),
                  (dbench(own, seconds), dbench_operations)]

    operations = collections.Counter()
    deadline = time.monotonic() + seconds + HANG_SECONDS
    with contextlib.ExitStack() as stack:
        running = []
        for index, (command, parse) in enumerate(loads):
            log = scratch / f"load{index}"
            with log.open("w") as output:
                process = subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output,
                                           start_new_session=True)
            stack.callback(end, process, cluster)
            running.append((process, log, parse))
        for process, log, parse in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            output = log.read_text(errors="replace")
            assert process.returncode is not None, f"{process.args[0]} hangs\n{output}"
            assert process.returncode == 0, output
            operations.update(parse(output))

    for mount in cluster.mounts:
        shutil.rmtree(mount / mount.path.name)
    assert [os.listdir(mount) for mount in cluster.mounts] == [[], []]
    return operations


def end(process, cluster):
    """Ends a load that still runs, with its children, even if they are stuck on a mount."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        abort_mounts(cluster.home)
        process.wait()


def resident_mib(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def budget_mib(daemon):
    return META_BUDGET_MIB if daemon == "meta" else BUDGET_MIB


def check_memory(samples):
    """`samples` has each daemon's memory after each round. The first half is the warm-up."""
    for name, sizes in samples.items():
        assert max(sizes) <= budget_mib(name) + OVERHEAD_MIB, f"{name} is over its budget"
        if LONG:
            # Write buffers fill and empty, so the end is the least of the last few rounds.
            warm, last = max(sizes[:ROUNDS // 2]), min(sizes[-3:])
            assert last <= warm + GROWTH_MIB, f"{name} grew from {warm:.0f} to {last:.0f} MiB"


@pytest.mark.full
@pytest.mark.time_limit(SECONDS + (ROUNDS + 2) * HANG_SECONDS)
def test_stress_ng_and_dbench_cause_no_error_hang_or_growth(make_cluster, scratch):
    cluster = make_cluster(size="4G")
    for server in cluster.servers:
        cluster.configure(server, memory=f"{budget_mib(server)}M")
    cluster.configure("meta", backup_interval="off")  # A backup would add shards of its own.
    pids = {server: cluster.pid(server) for server in cluster.servers}
    for _ in range(2):
        mount = cluster.mount(f"memory={BUDGET_MIB}M")
        pids[mount.path.name] = mount.pid
    empty = cluster.status()

    operations = collections.Counter()
    samples = {name: [] for name in pids}
    print("\nMiB after", *(f"{name:>7}" for name in pids))
    start = time.monotonic()
    for number in range(ROUNDS):
        stressors = STRESSORS[number % GROUPS::GROUPS]
        operations.update(run_round(cluster, scratch, stressors, math.ceil(SECONDS / ROUNDS)))
        for name, pid in pids.items():
            samples[name].append(resident_mib(pid))
        print(f"{time.monotonic() - start:7.0f} s",
              *(f"{sizes[-1]:7.0f}" for sizes in samples.values()), flush=True)
    print("Operations:", ", ".join(f"{name} {count}" for name, count in operations.items()))

    assert set(operations) == {*STRESSORS, "dbench"}
    # One operation of xattr is many thousands of durable changes, which can outlast a round.
    busy = set(operations) - {"xattr"} if LONG else {"dbench"}
    assert [name for name in busy if not operations[name]] == []
    assert cluster.status()["problems"] == []
    for figure in ("inodes", "shards"):
        wait_until(lambda: cluster.status()[figure] == empty[figure], f"the {figure} to be freed")
    if "libasan" not in Path(f"/proc/{pids['meta']}/maps").read_text():  # It keeps freed memory.
        check_memory(samples)
