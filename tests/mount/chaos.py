"""Runs checked writers and readers, through FUSE and rings on two mounts, while data nodes are
killed, frozen, wiped and corrupted, the metadata server is killed and frozen, and mounts are
killed. No more than two nodes are impaired at a time, unless all are killed at once.

It fails if a call fails on a live mount, a read returns a wrong byte, an acknowledged byte is lost,
a process crashes or hangs, `redfs fsck` is not clean at the end, or space has leaked.

The cluster is made under $TMPDIR or /var/tmp, with the program in $REDFS_BUILD; without that,
build/ is built first. A seed fixes the faults and the calls, but not how they interleave.
"""

import argparse
import collections
import contextlib
import fcntl
import json
import os
import random
import re
import select
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaos_load import Board, Editor, Publisher, Reader
from cluster import Cluster, destroy, redfs
from helpers import MIB, Job, same
from rings import install_for

PAGE = 4096
NODES = 7  # One more than a stripe, so that repair has somewhere to go.
WORKERS = [Editor, Editor, Editor, Publisher, Reader, Reader]
PATIENCE_SECONDS = 180

# Upkeep that would take minutes or days happens within the run.
SETTINGS = {"lease": 4, "repair_delay": 3, "scrub_period": 10, "upkeep_share": 50,
            "compaction_delay": 1, "backup_interval": 30}


def flip_bytes(device, chance, count):
    """Inverts a byte in each of up to `count` pages that have been written, past the superblock."""
    with open(device, "r+b", buffering=0) as file:
        pages, end = [], MIB
        with contextlib.suppress(OSError):  # ENXIO: there is no more data.
            while True:
                start = file.seek(end, os.SEEK_DATA)
                end = file.seek(start, os.SEEK_HOLE)
                pages += range(start, end, PAGE)
        for page in chance.sample(pages, min(count, len(pages))):
            offset = page + chance.randrange(PAGE)
            (byte,) = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), bytes([byte ^ 0xff]), offset)
        os.fsync(file.fileno())


class Chaos:
    def __init__(self, cluster, seed, pace, rest):
        self.cluster = cluster
        self.seed = seed
        self.pace = pace
        self.rest = rest
        self.random = random.Random(seed)
        self.start = time.monotonic()
        self.jobs = []
        self.lock_holders = {}
        self.faults = collections.Counter()
        self.killed = set()
        self.frozen = set()
        self.damaged = set()  # Wiped or corrupted, and not yet known to be repaired.

    def say(self, text):
        print(time.strftime("%H:%M:%S"), f"{time.monotonic() - self.start:7.1f}", text, flush=True)

    def wait(self, seconds):
        """Sleeps, but fails at once if a worker does."""
        for job in select.select(self.jobs, [], [], seconds)[0]:
            self.jobs.remove(job)
            job.result()

    def wait_until(self, condition, what, period=0.1):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"waited {PATIENCE_SECONDS} s for {what()}"
            self.wait(period)

    # Each fault returns what it struck, or None if that would be more than is promised.

    def spare_node(self):
        impaired = (self.killed | self.frozen | self.damaged) - {"meta"}
        candidates = self.cluster.nodes if len(impaired) < 2 else self.damaged
        running = sorted(set(candidates) - self.killed - self.frozen)
        return self.random.choice(running) if running else None

    def kill(self, server):
        if server and server not in self.killed:
            self.cluster.kill(server)
            self.killed.add(server)
            self.frozen.discard(server)
            return server

    def freeze(self, server):
        if server and server not in self.killed | self.frozen:
            self.cluster.pause(server)
            self.frozen.add(server)
            return server

    def kill_node(self):
        return self.kill(self.spare_node())

    def freeze_node(self):
        return self.freeze(self.spare_node())

    def kill_metadata(self):
        return self.kill("meta")

    def freeze_metadata(self):
        return self.freeze("meta")

    def kill_all(self):
        return ", ".join(filter(None, map(self.kill, self.cluster.servers)))

    def wipe_node(self):
        if node := self.kill_node():
            self.check_logs()
            shutil.rmtree(self.cluster.directory / node)
            self.damaged.add(node)
            return node

    def corrupt_node(self):
        if node := self.spare_node():
            flip_bytes(self.cluster.directory / node / "device",
                       random.Random(self.random.random()), self.random.choice([20, 2000]))
            self.damaged.add(node)
            return node

    def kill_mount(self):
        number = self.random.randrange(len(self.cluster.mounts))
        if self.board.lives[number] % 2 == 0:
            self.board.lives[number] += 1
            self.cluster.mounts[number].kill()
            return self.cluster.mounts[number].path.name

    FAULTS = [kill_node, freeze_node, wipe_node, corrupt_node, kill_metadata, freeze_metadata,
              kill_mount, kill_all]

    def check_logs(self):
        for path, text in self.cluster.logs().items():
            assert "broken invariant" not in text, f"see {path}"

    def hold_lock(self, mount):
        """A killed mount keeps its space for its io_timeout, unless a rival wants its lock."""
        def hold():
            with contextlib.suppress(OSError):
                fcntl.flock(os.open(mount / "locks" / str(mount.pid), os.O_CREAT), fcntl.LOCK_EX)
            signal.pause()

        if mount in self.lock_holders:
            self.lock_holders.pop(mount).kill()
        self.lock_holders[mount] = Job(hold)

    def restore(self):
        for server in set(self.cluster.servers) - self.killed:
            assert self.cluster.pid(server), f"{server} has died by itself"
        self.cluster.resume(*self.frozen)
        self.cluster.up()
        self.killed, self.frozen = set(), set()
        for number, mount in enumerate(self.cluster.mounts):
            if self.board.lives[number] % 2:
                self.hold_lock(mount.mount())
                self.board.lives[number] += 1
        self.say("all are running")

    def await_fsck(self, condition, what):
        def passes():
            result = redfs("fsck", self.cluster.config, "--data", "--json", check=False)
            self.report = json.loads(result.stdout) if result.stdout else result.stderr
            return result.returncode == 0 and condition(self.report)

        self.wait_until(passes, lambda: f"{what}: {self.report}", period=2)

    def await_repair(self):
        # Bytes that were on their way when a node was damaged are committed first.
        self.await_progress()
        self.wait(2)
        self.await_fsck(lambda _: True, f"the repair of {sorted(self.damaged)}")
        self.damaged = set()
        self.say("all is repaired")

    def await_progress(self):
        before = list(self.board.steps)

        def stuck():
            return [number for number, steps in enumerate(before)
                    if self.board.steps[number] == steps]

        self.wait_until(lambda: not stuck(), lambda: f"workers {stuck()} to go on")

    def strike(self, seconds, faults):
        """Deals the faults like cards, a few at a time, until time is up and each has struck."""
        deadline = time.monotonic() + seconds
        deck = []
        while time.monotonic() < deadline or len(self.faults) < len(faults):
            deck = deck or self.random.sample(faults, len(faults))
            for _ in range(min(len(deck), self.random.randint(1, 4))):
                if not (victim := deck[-1](self)):
                    break
                name = deck.pop().__name__.replace("_", " ")
                self.faults[name] += 1
                self.say(f"{name}: {victim}")
                self.wait(self.random.choice([0, 0.1, 1]) * self.random.random())
            self.wait(self.random.choice([0.2, 1, self.rest]) * self.random.uniform(1, 2.5))
            self.restore()
            self.await_progress()
            # Other faults may strike while one node is being repaired.
            if len(self.damaged) > self.random.randrange(2):
                self.await_repair()
            self.wait(self.rest * self.random.random())

    def finish(self, job, what):
        assert select.select([job], [], [], PATIENCE_SECONDS)[0], f"{what} hangs"
        self.jobs.remove(job)
        return job.result()

    def on_mount(self, function, *arguments):
        """In a process of its own, which may hang."""
        self.jobs.append(Job(function, self.cluster.mounts[0].path, *arguments))
        self.finish(self.jobs[-1], function.__name__)

    def run(self, seconds, faults=FAULTS):
        cluster = self.cluster
        cluster.configure("meta", **SETTINGS)
        mounts = [cluster.mount(f"memory={size}", "io_timeout=120") for size in ("256M", "128M")]
        self.board = Board(mounts, len(WORKERS))
        workers = [kind(self.board, number, self.seed, self.pace)
                   for number, kind in enumerate(WORKERS)]
        self.on_mount(make_folders, workers)
        try:
            for mount in mounts:
                self.hold_lock(mount)
            self.jobs += [Job(worker.run) for worker in workers]
            self.await_progress()
            self.wait(1)
            self.strike(seconds, faults)
            self.board.stopping[0] = True
            results = [self.finish(job, "a worker") for job in list(self.jobs)]
            self.judge({name: contents for files, _ in results for name, contents in files.items()})
        finally:
            for job in [*self.jobs, *self.lock_holders.values()]:
                os.kill(job.pid, signal.SIGKILL)
        self.say(f"clean: {sum(self.board.steps)} steps, "
                 f"{sum(checked for _, checked in results) >> 20} MiB read and checked, "
                 f"{self.faults.total()} faults {dict(self.faults)}")

    def holds_only_backups(self, report):
        status = self.cluster.status()
        padding = status["shards"] * (PAGE - 1)
        return (report["shards"] + report["orphan_shards"] + report["uncommitted_shards"] +
                report["deleting_shards"] == 0 and
                status["used_bytes"] <= report["backup_bytes"] + padding)

    def judge(self, files):
        cluster = self.cluster
        while self.lock_holders:
            self.lock_holders.popitem()[1].kill()
        self.on_mount(fence_dead_mounts)
        for mount in cluster.mounts:
            mount.unmount()
        self.await_fsck(lambda report: report["leaked_bytes"] + report["uncommitted_bytes"] == 0,
                        "a clean fsck with no leaked bytes")
        self.say(f"fsck is clean: {self.report['groups']} groups")
        cluster.kill(*self.random.sample(cluster.nodes, 2))
        cluster.mounts[0].mount()
        self.on_mount(verify, files)
        self.say(f"all {len(files)} files read back without two nodes")

        cluster.up()
        self.on_mount(delete_all)
        cluster.mounts[0].unmount()
        self.await_fsck(self.holds_only_backups, "the space of deleted files to come back")
        self.say("with the files deleted, the nodes hold nothing but metadata backups")
        self.check_logs()


def make_folders(root, workers):
    (root / "locks").mkdir()
    for worker in workers:
        if not isinstance(worker, Reader):
            (root / worker.folder).mkdir()


def fence_dead_mounts(root):
    for path in (root / "locks").iterdir():
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
        path.unlink()


def verify(root, files):
    same(sorted(str(path.relative_to(root)) for folder in root.iterdir()
                for path in folder.iterdir()), sorted(files), "the names")
    for name, contents in files.items():
        same((root / name).read_bytes(), contents, name)


def delete_all(root):
    for folder in root.iterdir():
        shutil.rmtree(folder)


def seconds(text):
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(s|m|min|h)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 10m or 1h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def parse_arguments():
    names = {fault.__name__.replace("_", "-"): fault for fault in Chaos.FAULTS}
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--time", type=seconds, default=600, metavar="T",
                        help="such as 90, 10m (default) or 1h; each fault strikes at least once")
    parser.add_argument("--pace", type=float, default=8, metavar="N",
                        help=f"calls a second by each of the {len(WORKERS)} workers (default 8)")
    parser.add_argument("--rest", type=seconds, default=4, metavar="T",
                        help="the longest pause between rounds of faults (default 4)")
    parser.add_argument("--only", action="append", choices=names, metavar="FAULT",
                        help=f"may be repeated: {', '.join(names)}")
    parser.add_argument("--keep", action="store_true",
                        help="after a failure, leave the cluster and its mounts running")
    arguments = parser.parse_args()
    if not arguments.pace > 0:
        parser.error("--pace must be above zero")
    arguments.faults = [fault for name, fault in names.items() if name in (arguments.only or names)]
    return arguments


def main():
    arguments = parse_arguments()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit("interrupted"))
    home = Path(tempfile.mkdtemp(prefix="redfs-chaos-", dir=os.environ.get("TMPDIR", "/var/tmp")))
    cluster = Cluster(home.resolve(), nodes=NODES, size="2G")
    print(f"seed {arguments.seed}, in {home}", flush=True)
    keep = False
    try:
        install_for(sys.executable, home / "packages", os.environ)
        sys.path.insert(0, str(home / "packages"))
        chaos = Chaos(cluster.up(), arguments.seed, arguments.pace, arguments.rest)
        chaos.run(arguments.time, arguments.faults)
        cluster.down()
    except Exception:
        keep = arguments.keep
        logs = home.with_suffix(".log")
        logs.write_text("".join(f"--- {path}\n{text}" for path, text in cluster.logs().items()))
        print(f"FAILED with seed {arguments.seed}; the logs are in {logs}", flush=True)
        raise
    finally:
        if not keep:
            destroy(home)


if __name__ == "__main__":
    main()
