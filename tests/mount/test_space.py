"""Space comes back, `df` is true, and a full cluster stays usable."""

import contextlib
import errno
import http.client
import json
import os
import random
import re
import shutil

import pytest

from cluster import Cluster, redfs, run, wait_until
from helpers import GIB, KIB, MIB, counting, data, kept_in_cache, needs_root, opened, same

PARITY = 1.5


def start(make_cluster, compaction_delay=0.3, **settings):
    cluster = make_cluster(size="768M")  # Room for three times the largest file.
    cluster.configure("meta", compaction_delay=compaction_delay, **settings)
    return cluster


def df(mount):
    """Total and free bytes."""
    space = os.statvfs(mount)
    return space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize


def host_bytes(cluster):
    devices = [cluster.directory / node / "device" for node in cluster.nodes]
    return sum(device.stat().st_blocks * 512 for device in devices)


def appended_bytes(cluster, node):
    address = (cluster.directory / node / "metrics").read_text().strip()
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    return float(re.search(r"^redfs_store_appended_bytes_total\S* (\S+)", page, re.MULTILINE)[1])


def fsck(cluster):
    return json.loads(redfs("fsck", cluster.config, "--json", check=False).stdout)


def settle(cluster, seconds=120):
    """Waits until nothing is left to compact or delete, and returns the status."""
    def settled():
        status = cluster.status()
        pending = [status["pending_file_deletions"], status["pending_shard_deletions"],
                   status["reclaim"]["queued_files"], status["reclaim"]["narrow_files"]]
        return None if any(pending) else status
    # Twice, since the parts of a status are not from one moment.
    return wait_until(lambda: settled() and settled(), "compaction to end", seconds)


def overwrite_at_random(path, model, unit, times):
    draw = random.Random(unit)
    pool = data(4 * MIB)
    with opened(path, os.O_WRONLY) as fd:
        for _ in range(int(times * len(model)) // unit):
            offset = draw.randrange(len(model) // unit) * unit
            start = draw.randrange(len(pool) - unit)
            model[offset:offset + unit] = piece = pool[start:start + unit]
            os.pwrite(fd, piece, offset)


def fill(folder, file_bytes):
    """Writes files until ENOSPC, and returns those that were stored."""
    contents, stored = data(file_bytes), []
    with pytest.raises(OSError) as failure:
        while True:
            path = folder / f"fill{len(stored)}"
            path.write_bytes(contents)
            stored.append(path)
    assert failure.value.errno == errno.ENOSPC
    return stored


def check_filling(cluster, mount, usable, file_bytes):
    old = data(3 * MIB + 1)
    (mount / "old").write_bytes(old)
    stored = fill(mount, file_bytes)
    share = (len(stored) * file_bytes + len(old)) / usable
    print(f"ENOSPC after {share:.1%} of {usable / MIB:.0f} MiB")
    assert share >= 0.9
    wait_until(lambda: df(mount)[1] <= 2 * file_bytes + usable / 100, "df to show it")

    mount.remount()
    same((mount / "old").read_bytes(), old)
    same(stored[-1].read_bytes(), data(file_bytes))
    for path in stored[:len(stored) // 2]:
        path.unlink()
    wait_until(lambda: df(mount)[1] > usable / 3, "df to show the deletions")
    (mount / "new").write_bytes(data(4 * file_bytes))
    assert fsck(cluster)["ok"]


@pytest.mark.parametrize("node_mib", [64, pytest.param(512, marks=pytest.mark.full)])
def test_a_cluster_fills_up_and_deleting_makes_it_writable(make_cluster, node_mib):
    cluster = make_cluster(size=f"{node_mib}M")
    mount = cluster.mount()
    usable = 6 * node_mib * MIB / PARITY
    total, free = df(mount)
    assert 0.93 * usable < total == free < usable
    check_filling(cluster, mount, usable, file_bytes=node_mib * MIB // 32)


@pytest.mark.full
def test_df_is_true_with_unequal_nodes(make_cluster):
    cluster = make_cluster(nodes=8, size="64M")
    for node, size in (("node1", "4G"), ("node2", "128M"), ("node3", "96M")):
        config = cluster.directory / node / "config.toml"
        config.write_text(re.sub(r"(?m)^size = .*", f'size = "{size}"', config.read_text()))
        cluster.kill(node)
    mount = cluster.up().mount()
    # The two largest are in every stripe, and the other six share four columns.
    wait_until(lambda: df(mount)[0] == (5 * 60 + 90) * MIB, "the new sizes")
    check_filling(cluster, mount, df(mount)[0], file_bytes=2 * MIB)


@contextlib.contextmanager
def small_disk(scratch, size):
    image, point = scratch / "image", scratch / "disk"
    point.mkdir()
    run("mkfs.ext4", "-q", "-m0", "-N1000", "-Jsize=4", "-b4096", "-Enodiscard", image, size)
    if run("mount", "-oloop", image, point, check=False).returncode != 0:
        pytest.skip("needs a loop device")
    try:
        yield point
    finally:
        run("umount", "-l", point)


@needs_root
def test_the_disk_under_a_cluster_fills_up(scratch):
    with small_disk(scratch, "400M") as disk:
        cluster = Cluster(disk / "home")
        cluster.home.mkdir()
        with contextlib.closing(cluster):
            mount = cluster.up().mount()
            _, free = df(mount)
            assert 0.4 < free * PARITY / shutil.disk_usage(disk).free < 1
            check_filling(cluster, mount, free, file_bytes=2 * MIB)


@pytest.mark.parametrize("size, unit", [
    (12 * MIB, 16 * KIB),
    pytest.param(GIB, 64 * KIB, marks=pytest.mark.full),
])
def test_a_file_overwritten_ten_times_settles(make_cluster, size, unit):
    cluster = start(make_cluster)
    mount = cluster.mount()
    model = bytearray().join(data(4 * MIB, seed) for seed in range(size // (4 * MIB)))
    (mount / "f").write_bytes(model)
    overwrite_at_random(mount / "f", model, unit, times=10)
    mtime = (mount / "f").stat().st_mtime_ns
    mount.remount()  # Closes the last group now, and not in 15 s.

    status = settle(cluster, seconds=240)
    print(f"{status['used_bytes'] / size:.2f} times its size, parity included")
    assert status["used_bytes"] < 2 * size
    assert status["reclaim"]["moved_bytes"] >= size * 0.9
    assert len(mount.layout("f")["extents"]) <= size / MIB
    same((mount / "f").read_bytes(), model)
    assert (mount / "f").stat().st_mtime_ns == mtime


def test_space_goes_back_to_the_host_and_readers_keep_their_pages(make_cluster):
    cluster = start(make_cluster, compaction_delay=1)
    writer, reader = cluster.mount(), cluster.mount()
    contents = data(32 * MIB)
    for name in ("deleted", "truncated"):
        (writer / name).write_bytes(contents)
    assert host_bytes(cluster) >= 2 * len(contents) * PARITY
    (writer / "deleted").unlink()
    os.truncate(writer / "truncated", MIB)
    writer.unmount()

    same((reader / "truncated").read_bytes(), contents[:MIB])
    with kept_in_cache(reader / "truncated"):
        assert settle(cluster)["used_bytes"] == MIB * PARITY
        with counting(reader) as growth:
            same((reader / "truncated").read_bytes(), contents[:MIB])
    assert growth["client_shard_reads_total"] == 0
    wait_until(lambda: host_bytes(cluster) < 24 * MIB, "the devices to shrink")


@pytest.mark.full
def test_overwriting_goes_on_in_a_nearly_full_cluster(make_cluster):
    """Dead bytes fill the cluster, and the writer only waits."""
    cluster = make_cluster(size="64M")
    mount = cluster.mount()
    contents = data(4 * MIB)
    files = [mount / str(number) for number in range(52)]  # 87% of what df offers.
    for path in files:
        path.write_bytes(contents)
    new = data(2 * MIB, seed=1)
    files = files[:30]
    for path in files:
        with opened(path, os.O_WRONLY) as fd:
            os.pwrite(fd, new, MIB)
    assert cluster.status()["reclaim"]["moves"] > 0
    mount.remount()
    for path in files:
        same(path.read_bytes(), contents[:MIB] + new + contents[3 * MIB:], path.name)


def test_a_killed_mount_leaks_nothing(make_cluster):
    cluster = start(make_cluster, lease=3)
    mount = cluster.mount("io_timeout=2")
    synced = data(MIB + 1000)
    log, fresh = (os.open(mount / name, os.O_WRONLY | os.O_CREAT) for name in ("log", "fresh"))
    for fd, contents in ((log, synced), (fresh, b"inline")):
        os.write(fd, contents)
        os.fsync(fd)
    # It leaves a redo tail, stripes past a group's committed end, and a group never committed.
    cluster.pause("meta")
    for fd in (log, fresh):
        os.write(fd, data(2 * MIB))
    wait_until(lambda: all(appended_bytes(cluster, node) >= 1.25 * MIB for node in cluster.nodes))
    mount.kill()
    for fd in (log, fresh):
        with contextlib.suppress(OSError):
            os.close(fd)
    cluster.kill("meta")
    cluster.up()

    short_stripe = 3 * 4 * KIB
    wait_until(lambda: cluster.status()["used_bytes"] == MIB * PARITY + short_stripe,
               "only the synced bytes to be left")
    # A commit in the background may have added a redo, of three shards, for either file.
    assert settle(cluster)["reclaim"]["orphan_shards"] in (6, 9, 12)
    report = fsck(cluster)
    assert report["ok"] and report["leaked_bytes"] + report["uncommitted_bytes"] == 0
    same((mount.mount() / "log").read_bytes(), synced)
    assert (mount / "fresh").read_bytes() == b"inline"


@pytest.mark.full
def test_the_sweep_spares_a_live_writer(make_cluster):
    cluster = start(make_cluster, sweep_period=0.05)
    mount = cluster.mount()
    contents = data(MIB)
    with opened(mount / "f", os.O_WRONLY | os.O_CREAT) as fd:
        sweeps = cluster.status()["reclaim"]["sweeps"]
        while cluster.status()["reclaim"]["sweeps"] < sweeps + 5:
            os.pwrite(fd, contents, 0)
    same((mount.remount() / "f").read_bytes(), contents)
    assert fsck(cluster)["ok"]


@pytest.mark.full
def test_a_node_that_returns_after_its_repair_is_emptied(make_cluster):
    cluster = make_cluster(nodes=7)
    cluster.configure("meta", compaction_delay=0.3, repair_delay=0, rebalance=False)
    mount = cluster.mount()
    contents = data(MIB)
    (mount / "f").write_bytes(contents)
    node = mount.layout("f")["groups"][0]["shards"][0]["node"]
    cluster.kill(node)
    wait_until(lambda: cluster.status()["upkeep"]["repaired_shards"] == 1, "the repair")
    redfs("remove-node", cluster.config, node)  # So that no order to delete waits for it.
    wait_until(lambda: cluster.status()["pending_shard_deletions"] == 0)
    (cluster.directory / f"{node}.removed").unlink()
    cluster.up()
    wait_until(lambda: cluster.status()["reclaim"]["orphan_shards"] == 1, "the sweep")
    wait_until(lambda: cluster.status()["used_bytes"] == MIB * PARITY)
    same((mount.remount() / "f").read_bytes(), contents)


def test_narrow_groups_are_widened_by_their_policy(make_cluster):
    cluster = start(make_cluster)
    mount = cluster.mount()
    (mount / "mirrored").mkdir()
    redfs("policy", mount / "mirrored", "--code", "2+2")
    contents = data(3 * MIB + 5)
    cluster.kill("node2", "node4", "node6")
    for name in ("f", "mirrored/f"):
        (mount / name).write_bytes(contents)
        assert {group["k"] for group in mount.layout(name)["groups"]} == {1}
    cluster.up()
    mount.remount()
    settle(cluster)
    for name, k in (("f", 4), ("mirrored/f", 2)):
        assert {(group["k"], group["m"]) for group in mount.layout(name)["groups"]} == {(k, 2)}
        same((mount / name).read_bytes(), contents)
