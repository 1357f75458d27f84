"""Repair, scrub, draining and rebalancing, on real processes."""

import contextlib
import json
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster import redfs, redfs_json, run, wait_until
from drives import await_shards, equip, loop_device
from helpers import KIB, MIB, counting, data, opened, same

PAGE = 4 * KIB
SIZES = [100, 5000, 20 * KIB, 100 * KIB, 256 * KIB, MIB + 1, 5 * MIB + 12345]


def write_files(folder, sizes=SIZES, copies=2):
    """Placement rotates, so over these files each node holds every kind of column."""
    files = {f"{size}-{copy}": data(size, copy) for size in sizes for copy in range(copies)}
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    return files


def check_files(folder, files):
    for name, contents in files.items():
        same((folder / name).read_bytes(), contents, name)


def upkeep(cluster):
    return cluster.status()["upkeep"]


def await_upkeep(cluster, what, condition):
    def reached():
        state = upkeep(cluster)
        return state if state["surveyed"] and condition(state) else None
    return wait_until(reached, what, seconds=120)


def await_protected(cluster):
    return await_upkeep(cluster, "all groups to be whole", lambda state: state["protected"])


def fsck(cluster, *options):
    result = redfs("fsck", cluster.config, "--json", *options, check=False)
    report = json.loads(result.stdout)
    assert (result.returncode == 0) == report["ok"]
    return report


def await_no_waste(cluster):
    """Every stored shard belongs to a group, and every group is sound."""
    def clean():
        report = fsck(cluster, "--data")
        assert report["ok"], report
        return report["leaked_bytes"] + report["uncommitted_bytes"] + report["deleting_shards"] == 0
    wait_until(clean, "replaced shards to be deleted")


def wipe(cluster, *nodes):
    cluster.kill(*nodes)
    for node in nodes:
        shutil.rmtree(cluster.directory / node)


def restart_meta_without(cluster, *nodes):
    """The new server finds all of the nodes down at one moment."""
    cluster.kill("meta", *filter(cluster.pid, nodes))
    for node in nodes:
        (cluster.directory / f"{node}.removed").touch()  # So that `up` leaves it dead.
    cluster.up()


def nodes_of(mount, name):
    return [[shard["node"] for shard in group["shards"]] for group in mount.layout(name)["groups"]]


def used_bytes(cluster):
    return {device["node"]: device["used_bytes"] for device in cluster.status()["devices"]}


def flip_bytes(cluster, nodes, choose):
    """Flips a byte in each written page of the nodes' devices for which `choose(node, page)`."""
    cluster.down()  # So that no page waits in a log, and repair has no cause to read any.
    for node in nodes:
        with open(cluster.directory / node / "device", "r+b") as device:
            contents = device.read(64 * MIB)
            for start in range(PAGE, len(contents), PAGE):
                page = contents[start:start + PAGE]
                if page != bytes(PAGE) and choose(node, page):
                    os.pwrite(device.fileno(), bytes([page[0] ^ 0x40]), start)
            os.fsync(device.fileno())
    cluster.up()


def refused(*arguments):
    result = redfs(*arguments, check=False)
    assert result.returncode == 1, result
    return result.stderr


@contextlib.contextmanager
def foreground_reads(path):
    """Keeps the data nodes busy, without using much of the machine."""
    stop = threading.Event()

    def read():
        with opened(path) as fd:
            while not stop.wait(0.1):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                assert os.pread(fd, 8 * MIB, 0)

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_two_wiped_nodes_are_refilled_and_then_two_others_can_die(cluster, mount):
    files = write_files(mount)
    (mount / "wide").mkdir()
    redfs("policy", mount / "wide", "--code", "2+4")
    wide = write_files(mount / "wide", copies=1)
    assert fsck(cluster)["ok"]

    wipe(cluster, "node2", "node5")
    assert not fsck(cluster)["ok"]
    cluster.up()
    wait_until(lambda: fsck(cluster)["ok"], "fsck to pass")
    assert await_protected(cluster)["repaired_shards"] >= 2 * 8
    await_no_waste(cluster)
    with counting(mount) as grown:
        check_files(mount, files)
    # Its cached layouts have gone, so nothing but a slow node makes it rebuild.
    assert grown["client_rebuilt_bytes_total"] == 0 or grown["client_late_shard_reads_total"] > 0

    cluster.kill("node1", "node4")
    check_files(mount.remount(), files)
    check_files(mount / "wide", wide)


def test_scrub_mends_bytes_flipped_all_over_two_devices(cluster, mount):
    files = write_files(mount)
    mount.unmount()
    chance = random.Random(1)
    flip_bytes(cluster, ["node1", "node2"], lambda *_: chance.random() < 0.3)
    assert not fsck(cluster, "--data")["ok"]

    report = redfs_json("scrub", cluster.config)
    assert report["ok"] and report["damaged_shards"] >= 8
    await_no_waste(cluster)
    again = redfs_json("scrub", cluster.config)
    assert (again["damaged_shards"], again["checked_bytes"]) == (0, report["checked_bytes"])
    assert again["checked_bytes"] >= 1.5 * sum(len(c) for c in files.values() if len(c) > PAGE)

    cluster.kill("node3", "node4")
    check_files(mount.mount(), files)
    assert mount.counters()["client_damaged_shard_reads_total"] == 0


def test_readers_see_no_flipped_byte_and_their_reports_are_acted_on(cluster, mount):
    files = write_files(mount, sizes=[MIB], copies=8)
    mount.unmount()
    flip_bytes(cluster, ["node1", "node2"], lambda *_: True)
    check_files(mount.mount(), files)
    assert mount.counters()["client_damaged_shard_reads_total"] > 0
    state = await_upkeep(cluster, "mends", lambda s: s["repaired_shards"] and s["protected"])
    assert state["confirmed_reports"] > 0 and state["scrub"]["finished_round"] == 0

    # Readers need no parity, so finding the rest is left to a scheduled scrub.
    cluster.configure("meta", scrub_period=1)
    await_upkeep(cluster, "a scrub", lambda s: s["scrub"]["finished_round"] and s["protected"])
    await_no_waste(cluster)


@pytest.mark.parametrize("hopeless", [False, pytest.param(True, marks=pytest.mark.full)])
def test_scrub_mends_four_corrupt_shards_if_their_pages_differ(cluster, mount, hopeless):
    contents = data(4 * MIB)
    (mount / "file").write_bytes(contents)
    (columns,) = nodes_of(mount, "file")
    mount.unmount()

    def page_of(column, stripe):
        start = (4 * stripe + column) * 64 * KIB
        return contents[start:start + PAGE]

    flip_bytes(cluster, columns[:4], lambda node, page: page == page_of(*[columns.index(node)] * 2))
    assert redfs_json("scrub", cluster.config)["damaged_shards"] == 4
    await_no_waste(cluster)
    if not hopeless:
        return

    # The same page of three columns is beyond mending, and must be left as it is.
    flip_bytes(cluster, cluster.nodes, lambda _, page: page in [page_of(c, 9) for c in range(3)])
    assert "cannot be repaired" in refused("scrub", cluster.config)
    assert upkeep(cluster)["groups_lacking"] == {"3": 1}
    assert fsck(cluster)["leaked_bytes"] == 0
    with opened(mount.mount() / "file") as fd:
        same(os.pread(fd, PAGE, 0), contents[:PAGE])


def test_a_down_node_is_waited_for_until_the_delay_or_the_last_spare(make_cluster):
    cluster = make_cluster(nodes=8)
    mount = cluster.mount()
    files = write_files(mount, sizes=[256 * KIB], copies=24)
    groups = {name: nodes_of(mount, name)[0] for name in files}

    cluster.kill("node1")
    lacking = sum("node1" in nodes for nodes in groups.values())
    state = await_upkeep(cluster, "the death to be noticed", lambda s: s["groups_lacking"])
    assert (state["groups_lacking"], state["waiting_groups"]) == ({"1": lacking}, lacking)
    assert f"{lacking} groups lacking 1 shard" in redfs("status", cluster.config).stdout
    assert (state["due_groups"], state["repaired_shards"]) == (0, 0)

    cluster.kill("node2")
    both = sum({"node1", "node2"} <= set(nodes) for nodes in groups.values())
    state = await_upkeep(cluster, "groups with no spare to be repaired",
                         lambda s: s["repaired_shards"] and "2" not in s["groups_lacking"])
    assert state["repaired_shards"] == 2 * both

    config = cluster.directory / "meta/config.toml"
    config.write_text("repair_delay = 0.5\n" + config.read_text())
    restart_meta_without(cluster, "node1", "node2")
    await_upkeep(cluster, "the rest", lambda s: s["repaired_shards"] and s["protected"])
    for name in files:
        assert sorted(nodes_of(mount, name)[0]) == cluster.nodes[2:]


@pytest.mark.full
def test_under_load_repair_slows_down_starts_with_the_worst_and_survives_a_restart(make_cluster):
    cluster = make_cluster(nodes=8)
    mount = cluster.mount()
    files = write_files(mount, sizes=[256 * KIB], copies=40)
    (mount / "busy").write_bytes(data(8 * MIB))
    cluster.configure("meta", upkeep_share="5%", repair_delay=0)
    with foreground_reads(mount / "busy"):
        await_upkeep(cluster, "the load to be noticed", lambda s: s["yielding"])
        restart_meta_without(cluster, "node1", "node2")
        samples = []

        def some_of_the_worst_are_done(state):
            if state["groups_lacking"].get("2"):
                samples.append(state["groups_lacking"])
            return state["repaired_shards"] >= 8 and samples

        await_upkeep(cluster, "some repairs", some_of_the_worst_are_done)
        assert len({sample.get("1") for sample in samples}) == 1, samples
        cluster.kill("meta")
    cluster.up()
    await_upkeep(cluster, "the rest", lambda s: s["repaired_shards"] and s["protected"])
    cluster.kill("node3", "node4")
    check_files(mount.remount(), files)


@pytest.mark.parametrize("writer", ["idle", "dead"])
def test_an_open_group_is_closed_and_repaired_with_its_redo(cluster, writer):
    cluster.configure("meta", lease=1)
    mount, reader = cluster.mount(), cluster.mount()
    contents = data(300 * KIB)
    fd = os.open(mount / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    try:
        os.write(fd, contents)
        os.fsync(fd)
        (group,) = mount.layout("log")["groups"]
        assert not group["closed"]
        if writer == "dead":
            mount.kill()
        first, second, third = group["redo"]["nodes"]
        wipe(cluster, first, second)
        cluster.up()
        await_upkeep(cluster, "the repair", lambda s: s["repaired_shards"] and s["protected"])
        if writer == "idle":
            os.write(fd, b"more")
            os.fsync(fd)
            contents += b"more"
    finally:
        with contextlib.suppress(OSError):
            os.close(fd)
    assert reader.layout("log")["groups"][0]["closed"]
    cluster.kill(third, next(node for node in cluster.nodes if node not in (first, second, third)))
    same((reader.remount() / "log").read_bytes(), contents)


@pytest.mark.skipif(not os.access("/dev/loop-control", os.W_OK), reason="needs loop devices")
def test_the_shards_of_a_failed_drive_are_rebuilt_at_once(scratch, make_cluster):
    with loop_device(scratch / "backing", 1024 * MIB) as path:
        cluster = make_cluster(nodes=3, size="1G")
        equip(cluster, {"node1": ({}, [{"path": "device", "size": "1G"}, {"path": path}])})
        mount = cluster.mount()
        files = write_files(mount, sizes=[8 * KIB], copies=30)
        await_shards(cluster, "node1")
        os.truncate(scratch / "backing", 0)
        run("losetup", "--set-capacity", path)

        def write_until_it_fails():
            files.update(write_files(mount, sizes=[8 * KIB + len(files)], copies=1))
            return "FAILED" in redfs("status", cluster.config).stdout

        wait_until(write_until_it_fails, "the failure to be reported")
        await_upkeep(cluster, "the repair", lambda s: s["repaired_shards"] and s["protected"])
        cluster.kill("node2", "node3")
        check_files(mount.remount(), files)
        mount.unmount()
        cluster.down()


def test_a_node_is_added_and_another_drained_and_removed_while_files_are_written(cluster, mount):
    files = write_files(mount, sizes=[MIB], copies=42) | write_files(mount, copies=1)
    assert "add a node first" in refused("drain", cluster.config, "node3")
    assert "use `redfs drain`" in refused("up", cluster.directory, "--nodes", 5)
    assert "no data node is called node9" in refused("drain", cluster.config, "node9")
    assert "has not been drained" in refused("remove-node", cluster.config, "node3")

    cluster.nodes.append("node7")
    cluster.servers.append("node7")
    cluster.up()

    def even():
        used = used_bytes(cluster).values()
        return not upkeep(cluster)["rebalancing"] and min(used) > 0.8 * max(used)

    wait_until(even, "the new node to get its share")
    redfs("drain", cluster.config, "node3", "--no-wait")
    cluster.kill("meta")
    cluster.up()

    def drained():
        name = f"late-{len(files)}"
        files[name] = data(50 * KIB, name)
        (mount / name).write_bytes(files[name])
        (drain,) = upkeep(cluster)["drains"]
        return drain["done"]

    wait_until(drained, "the drain to end", seconds=120)
    assert "holds no file data" in redfs("drain", cluster.config, "node3").stdout
    wait_until(lambda: used_bytes(cluster)["node3"] == 0, "the node to be empty")
    redfs("remove-node", cluster.config, "node3")
    cluster.up()
    assert cluster.pid("node3") is None and "node3" not in used_bytes(cluster)
    assert await_protected(cluster)["repaired_shards"] == 0
    await_no_waste(cluster)
    cluster.kill("node1", "node2")
    check_files(mount, files)


@pytest.mark.parametrize("others", ["have yet to report", "are down", "are given up on"])
def test_a_new_node_gets_its_share_though_others_usage_is_unknown(cluster, mount, others):
    if others == "are given up on":
        cluster.configure("meta", repair_delay=0)
    write_files(mount, sizes=[MIB], copies=14)
    old = list(cluster.nodes)
    cluster.nodes.append("node7")
    cluster.servers.append("node7")
    if others != "have yet to report":
        cluster.kill(*old)
        markers = [cluster.directory / f"{node}.removed" for node in old]
        for marker in markers:
            marker.touch()  # So that `up` leaves them dead.
        cluster.up()
        time.sleep(4)
        for marker in markers:
            marker.unlink()
        cluster.up()
    else:
        cluster.pause(*old)
        with ThreadPoolExecutor() as background:
            started = background.submit(cluster.up)
            time.sleep(2)
            cluster.resume(*old)
            started.result()
    wait_until(lambda: used_bytes(cluster)["node7"] >= 2 * MIB, "the new node to get its share")


@pytest.mark.full
def test_undoing_a_drain_refills_the_node_and_removing_a_dead_one_repairs_at_once(make_cluster):
    cluster = make_cluster(nodes=7)
    mount = cluster.mount()
    files = write_files(mount, sizes=[MIB], copies=42)
    redfs("drain", cluster.config, "node1")
    wait_until(lambda: used_bytes(cluster)["node1"] == 0, "the node to be empty")
    redfs("drain", cluster.config, "node1", "--undo")
    wait_until(lambda: used_bytes(cluster)["node1"] > 7 * MIB, "the node to be refilled")

    cluster.kill("node2")
    redfs("remove-node", cluster.config, "node2")
    await_upkeep(cluster, "the repair", lambda s: s["repaired_shards"] and s["protected"])
    await_no_waste(cluster)

    cluster.kill("node3")
    redfs("remove-node", cluster.config, "node3")
    state = await_upkeep(cluster, "repair to give up", lambda s: s["stuck_groups"])
    assert "bring a node back, or add one" in state["stuck_reason"]
    check_files(mount, files)


@pytest.mark.full
def test_files_that_are_deleted_and_rewritten_during_repair_leak_nothing(cluster, mount):
    files = write_files(mount, sizes=[3 * MIB, 70 * MIB], copies=3)
    cluster.configure("meta", upkeep_share=100)
    chance = random.Random(2)
    for node in cluster.nodes[:4]:
        wipe(cluster, node)
        cluster.up()
        for name in chance.sample(sorted(files), 2):
            files[name] = data(len(files[name]), node)
            (mount / name).write_bytes(files[name])
        await_protected(cluster)
    await_no_waste(cluster)
    cluster.kill("node5", "node6")
    check_files(mount.remount(), files)
