"""Programs carry on, and read only right bytes, while servers die and freeze."""

import contextlib
import errno
import itertools
import os
import select

import pytest

from chaos_load import Fuse, Ringed, shared_numbers
from cluster import wait_until
from helpers import KIB, MIB, Job, counting, data, gather, opened, same
from rings import installed

NODES = [f"node{number}" for number in range(1, 7)]
PAIRS = list(itertools.combinations(NODES, 2))
SIZES = [100, 5000, 100 * KIB, 256 * KIB, MIB + 1, 5 * MIB + 12345]


def write_files(mount, stem, copies=1):
    files = {f"{stem}-{size}-{copy}": data(size, f"{stem}{copy}")
             for size in SIZES for copy in range(copies)}
    for name, contents in files.items():
        (mount / name).write_bytes(contents)
    # The last keeps its tail in a redo.
    files[f"{stem}-redo"] = data(300 * KIB, stem)
    with open(mount / f"{stem}-redo", "wb", buffering=0) as file:
        file.write(files[f"{stem}-redo"])
        os.fsync(file.fileno())
    return files


def read_files(mount, files, when):
    for name, contents in files.items():
        same((mount / name).read_bytes(), contents, f"{name} {when}")


@pytest.mark.parametrize("pairs", [PAIRS[::7], pytest.param(PAIRS, marks=pytest.mark.full)],
                         ids=["some", "all"])
def test_two_nodes_killed_and_then_two_more(cluster, mount, pairs):
    # Placement rotates, so over these files the dead nodes hold every kind of column.
    old = write_files(mount, "old", copies=2)
    reader = cluster.mount()
    for number, pair in enumerate(pairs):
        cluster.kill(*pair)
        read_files(reader.remount(), old, f"without {pair}")
        new = write_files(mount, f"new{number}")
        further = list(itertools.combinations(sorted(set(NODES) - set(pair)), 2))[number % 6]
        cluster.kill(*further)
        read_files(reader, new, f"without {pair} and {further}")
        cluster.up()
        for name in new:
            (mount / name).unlink()


def test_three_nodes_killed(cluster, mount):
    files = write_files(mount, "file")
    mount.unmount()
    reader = cluster.mount("io_timeout=2")
    cluster.kill(*NODES[:3])

    def count_failures(name):
        failures = 0
        with opened(reader / name, os.O_RDONLY | os.O_DIRECT) as fd:
            for offset, size in [(0, MIB), (0, 4 * KIB), (64 * KIB, 4 * KIB)]:
                try:
                    same(os.pread(fd, size, offset), files[name][offset:offset + size], name)
                except OSError as error:
                    assert error.errno == errno.EIO
                    failures += 1
        return failures

    assert 0 < sum(gather([Job(count_failures, name) for name in files])) < 3 * len(files)
    cluster.up()
    read_files(mount.mount(), files, "with the nodes back")


def test_writers_see_no_error(pytestconfig, cluster, mount):
    def block(number):
        return data([100 * KIB, MIB, 7000][number % 3], number % 11)

    def write(index, kind):
        (mount / str(index)).touch()
        with contextlib.closing(kind(mount / str(index), os.O_WRONLY)) as file:
            offset = 0
            for number in itertools.count(1):
                wait_until(lambda: not synced[index] >= allowed[0] > 0, seconds=300)
                file.write(offset, block(number))
                offset += len(block(number))
                if number % 4 == 0:
                    file.sync()
                    synced[index] += 1
                    if allowed[0] == 0:
                        return number

    def await_syncs(count, ahead=0):
        """The writers are then under way, and have `ahead` more to make."""
        wanted = max(synced) + count
        allowed[0] = wanted + ahead
        wait_until(lambda: min(synced) >= wanted or select.select(writers, [], [], 0)[0],
                   "the writers")

    installed(pytestconfig)
    synced, allowed = shared_numbers(2), shared_numbers(1)
    allowed[0] = 1
    writers = [Job(write, index, kind) for index, kind in enumerate([Fuse, Ringed])]
    with counting(mount) as growth:
        await_syncs(1, ahead=10)
        cluster.kill("node1", "node2")
        await_syncs(3)
        cluster.up()
        await_syncs(1, ahead=10)
        cluster.pause("node3", "node4")
        await_syncs(3)
        cluster.resume("node3", "node4")
        await_syncs(1, ahead=10)
        cluster.kill("meta")
        cluster.up()
        await_syncs(3)
        allowed[0] = 0
        counts = gather(writers)
    assert growth["client_group_failovers_total"] >= 4
    mount.remount()
    for index, count in enumerate(counts):
        same((mount / str(index)).read_bytes(), b"".join(map(block, range(1, count + 1))))


def test_a_late_answer_never_reaches_a_ring_s_buffer(pytestconfig, cluster, mount):
    redfs = installed(pytestconfig)
    contents = data(2 * MIB)
    (mount / "file").write_bytes(contents)
    (group,) = mount.layout("file")["groups"]
    late = group["shards"][0]["node"]
    with redfs.Ring(mount) as ring, redfs.File(mount / "file") as file:
        memory = ring.allocate(len(contents))
        cluster.pause(late)
        with counting(mount) as growth:
            ring.read([(file, 0, memory)])
        same(bytes(memory), contents)
        assert growth["client_late_shard_reads_total"] > 0
        memory[:] = bytes(len(memory))
        cluster.resume(late)
        # The node now has to answer again, and does so after its late answers.
        cluster.kill(*(shard["node"] for shard in group["shards"][4:]))
        other = ring.allocate(len(contents))
        ring.read([(file, 0, other)])
        same(bytes(other), contents)
        same(bytes(memory), bytes(len(memory)))
