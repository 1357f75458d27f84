"""How files are laid out on the data nodes, and what that costs."""

import os

import pytest

from cluster import wait_until
from helpers import GIB, KIB, MIB, data, fio, opened, same


def await_used_bytes(cluster, low, high):
    """Nodes report their use with their heartbeats, and delete in the background."""
    wait_until(lambda: low <= cluster.status()["used_bytes"] <= high,
               f"between {low} and {high} bytes to be used")


def test_a_redo_tail_grows_and_becomes_a_stripe(cluster, mount):
    with opened(mount / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
        def append(step):
            os.write(fd, data(64 * KIB, step))
            os.fsync(fd)
            (group,) = mount.layout("log")["groups"]
            return group

        for step in (1, 2, 3):
            group = append(step)
            assert (group["tail"], group["tail_bytes"]) == ("redo", step * 64 * KIB)
            assert group["striped_length"] == 0
            assert len(set(group["redo"]["nodes"])) == 3
        await_used_bytes(cluster, 3 * 192 * KIB, 3 * 192 * KIB)

        group = append(4)
        assert (group["k"], group["m"], group["striped_length"]) == (4, 2, 256 * KIB)
        assert group["tail"] == "none" and "redo" not in group
        assert sorted(shard["node"] for shard in group["shards"]) == cluster.nodes
        await_used_bytes(cluster, 384 * KIB, 384 * KIB)
    same((mount.remount() / "log").read_bytes(), b"".join(data(64 * KIB, s) for s in (1, 2, 3, 4)))


@pytest.mark.parametrize("size", [128 * MIB, pytest.param(GIB, marks=pytest.mark.full)])
def test_space_of_a_large_file(cluster, mount, size):
    fio(mount, filename="large", rw="write", bs=MIB, size=size, do_verify=0)
    stored = mount.layout("large")["stored_bytes"]
    assert 1.5 * size <= stored <= 1.51 * size
    await_used_bytes(cluster, stored, 1.51 * size)
    (mount / "large").unlink()
    await_used_bytes(cluster, 0, 0)


def test_space_of_small_files(cluster, mount):
    count, size = 50, 100 * KIB
    for number in range(count):
        (mount / str(number)).write_bytes(data(size, number))
    stored = mount.layout("0")["stored_bytes"]
    assert 1.5 * size <= stored <= 1.6 * size
    await_used_bytes(cluster, count * stored, 1.6 * count * size)
