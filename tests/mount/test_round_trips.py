"""How many calls to the servers a mount makes for what programs do most."""

import contextlib
import os
import random
import time

import pytest

from cluster import wait_until
from helpers import KIB, counting, data, errno_of, kept_in_cache, opened, same

SMALL = data(100 * KIB)
COLUMNS, DATA_COLUMNS = 6, 4


@pytest.fixture(scope="module")
def quiet_cluster(shared_cluster):
    """Its leases outlast any stall of the machine, which would empty the caches."""
    shared_cluster.configure("meta", lease=120)
    return shared_cluster


@pytest.fixture
def fresh_mount(quiet_cluster):
    """Makes a mount that has the root cached and is connected to the data nodes."""
    def make():
        def has_root():
            with counting(mount) as counts:
                os.stat(mount)
            return counts["meta_client_calls_total"] == 0

        mount = quiet_cluster.mount("threads=1")  # Each thread fetches the cluster map.
        (mount / f"{mount.path.name}.first").write_bytes(SMALL)
        wait_until(has_root)  # Nobody may cache it for a moment after several mounts changed it.
        return mount

    return make


@contextlib.contextmanager
def costs(mount, metadata, reads=0, appends=0):
    """No shard is called twice, so the calls to data nodes make one parallel round."""
    with counting(mount) as counts:
        yield
    names = "meta_client_calls_total", "client_shard_reads_total", "client_shard_appends_total"
    assert [counts[name] for name in names] == [metadata, reads, appends]


def test_create_write_and_close(fresh_mount):
    mount = fresh_mount()
    (mount / "new").mkdir()
    with costs(mount, metadata=2, appends=COLUMNS):
        (mount / "new" / "small").write_bytes(SMALL)
    with costs(mount, metadata=2):
        (mount / "new" / "inline").write_bytes(b"tiny")
    with costs(mount, metadata=3, appends=COLUMNS):
        with opened(mount / "new" / "copied", os.O_WRONLY | os.O_CREAT) as fd:
            os.write(fd, SMALL)
            os.utime(fd, (1, 1))


def test_renewing_the_cluster_map_is_no_part_of_a_write(fresh_mount):
    mount = fresh_mount()
    (mount / "aged").mkdir()
    time.sleep(5.5)  # The map's lifetime.
    with costs(mount, metadata=2, appends=COLUMNS):
        (mount / "aged" / "small").write_bytes(SMALL)


def test_a_listing_fetches_each_page_once_and_one_ahead(fresh_mount):
    mount = fresh_mount()
    (mount / "long").mkdir()
    for number in range(1100):
        os.mknod(mount / "long" / f"{number:0200}")
    with os.scandir(mount / "long") as entries:
        with costs(mount, metadata=1):
            next(entries)
        with costs(mount, metadata=2):
            for _ in range(300):
                next(entries)
        with costs(mount, metadata=2):
            assert len(list(entries)) == 1100 - 301


def test_reading_cold_and_warm(fresh_mount):
    writer = fresh_mount()
    (writer / "set").mkdir()
    for name in "abc":
        (writer / "set" / name).write_bytes(SMALL)
    writer.unmount()

    mount = fresh_mount()
    folder = mount / "set"
    folder.stat()
    with costs(mount, metadata=1, reads=DATA_COLUMNS):
        same((folder / "a").read_bytes(), SMALL)
        kept = kept_in_cache(folder / "a")
    with costs(mount, metadata=1):
        assert sorted(os.listdir(folder)) == list("abc")
    with costs(mount, metadata=0, reads=DATA_COLUMNS):
        same((folder / "b").read_bytes(), SMALL)

    # The kernel has had no chance to cache a missing name, so that goes to the daemon.
    with kept, costs(mount, metadata=0):
        for name in "abc":
            assert (folder / name).stat().st_size == len(SMALL)
            with opened(folder / name) as fd:
                os.fstat(fd)
        assert errno_of(os.stat, folder / "missing") != 0
        assert sorted(os.listdir(folder)) == list("abc")
        same((folder / "a").read_bytes(), SMALL)


def test_a_shuffled_pass_prefetches_siblings(fresh_mount):
    writer = fresh_mount()
    (writer / "epoch").mkdir()
    names = [f"epoch/{number}" for number in range(600)]
    for name in names:
        (writer / name).write_text(name)
    writer.unmount()

    mount = fresh_mount()
    random.Random(1).shuffle(names)
    with counting(mount) as counts:
        for name in names:
            assert (mount / name).read_text() == name
    assert counts["meta_client_calls_total"] < 60
    assert counts["meta_client_prefetched_inodes_total"] <= len(names)

    (writer.mount() / names[-1]).write_text("changed")
    assert (mount / names[-1]).read_text() == "changed"
