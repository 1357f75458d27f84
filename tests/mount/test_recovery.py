"""fsck, backups, restores, and the guard against wrong metadata, on real clusters."""

import errno
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import threading
from contextlib import contextmanager

import pytest

from cluster import REDFS, await_exit, redfs, redfs_json, wait_until
from drives import equip
from helpers import KIB, MIB, data, fails, opened, same

# Every path that deletes shards runs as soon and as often as it can.
EAGER = dict(sweep_period="200ms", compaction_delay="100ms", repair_delay="100ms", lease=1)


def fsck(cluster, *flags):
    result = redfs("fsck", cluster.config, "--json", *flags, check=False)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report


def paths(report, kind):
    return {each["path"] for each in report["problems"] if each["kind"] == kind and "path" in each}


def refused(*arguments):
    result = redfs(*arguments, check=False)
    assert result.returncode == 1, result.stdout
    return result.stderr


def await_clean(cluster):
    def clean():
        report = fsck(cluster)
        return report["ok"] and report["orphan_shards"] + report["deleting_shards"] == 0
    wait_until(clean, "a sound cluster with no orphans")


def write(mount, files):
    for name, contents in files.items():
        (mount / name).parent.mkdir(exist_ok=True)
        (mount / name).write_bytes(contents)
    return files


def check(mount, files):
    for name, contents in files.items():
        same((mount / name).read_bytes(), contents, name)


def stop_meta(cluster):
    await_exit(cluster.pid("meta"), signal.SIGTERM)


def shards_by_device(cluster):
    return {device["id"]: device["shards"] for device in cluster.status()["devices"]}


def await_heartbeats(cluster, mount, rounds):
    """Writes a shard to every node and waits until all have reported it, so many times."""
    for number in range(rounds):
        before = shards_by_device(cluster)
        write(mount, {f"round{number}": data(MIB)})
        wait_until(lambda: all(count > before[device]
                               for device, count in shards_by_device(cluster).items()))


@contextmanager
def meta_by_hand(cluster):
    """As on a cluster of several machines, where nothing checks the folder first."""
    with open(cluster.directory / "meta/log", "a") as log:
        server = subprocess.Popen([REDFS, "meta", cluster.directory / "meta/config.toml"],
                                  stderr=log)
    try:
        wait_until(lambda: redfs("status", cluster.config, check=False).returncode == 0)
        yield
    finally:
        server.terminate()
        server.wait()


@contextmanager
def churn(mount, workers=2):
    """Creates, appends to, overwrites, truncates, renames and deletes files meanwhile."""
    stop, errors, steps = threading.Event(), [], [0]

    def work(seed):
        rng = random.Random(seed)
        home = mount / f"churn{seed}"
        try:
            while not stop.is_set():
                path = home / f"d{rng.randrange(2)}" / f"f{rng.randrange(4)}"
                path.parent.mkdir(parents=True, exist_ok=True)
                with opened(path, os.O_RDWR | os.O_CREAT) as fd:
                    for _ in range(rng.randrange(1, 4)):
                        os.pwrite(fd, rng.randbytes(rng.randrange(1, 400 * KIB)),
                                  rng.randrange(200 * KIB))
                        os.fsync(fd)
                    if rng.random() < 0.3:
                        os.ftruncate(fd, rng.randrange(100 * KIB))
                rng.choice([path.unlink, path.stat, lambda: path.rename(home / "kept"),
                            lambda: shutil.rmtree(path.parent)])()
                steps[0] += 1
        except OSError as error:
            errors.append(error)

    def progress():
        assert not errors
        return steps[0]

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(workers)]
    for thread in threads:
        thread.start()
    try:
        yield progress
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not errors


def test_fsck_names_files_whatever_their_names(cluster, mount):
    names = ["plain", 'a "quoted" \\ name', "two\nlines\x1b[2J\x7f", "é漢😀\u0085\u2028",
             os.fsdecode(b"not\xff\xc0utf8")]
    write(mount, {f"d/{name}": data(MIB) for name in names} | {"inline": b"small"})
    assert fsck(cluster, "--data")["verified_bytes"] == len(names) * MIB * 3 // 2

    cluster.kill("node1")
    report = fsck(cluster)
    assert report["problem_counts"] == {"node_down": 1, "unreachable_shard": len(names)}
    assert (report["degraded_files"], report["damaged_files"]) == (len(names), 0)
    exact = {os.fsdecode(bytes.fromhex(each["path_hex"])) if "path_hex" in each else each["path"]
             for each in report["problems"][1:]}
    assert exact == {f"/d/{name}" for name in names}

    text = redfs("fsck", cluster.config, check=False).stdout
    assert all(line.isprintable() for line in text.split("\n"))
    for shown in [r"/d/two\x0alines\x1b[2J\x7f: ", r"/d/not\xff\xc0utf8: ", "/d/é漢😀"]:
        assert shown in text

    cluster.kill("node2", "node3")
    assert fsck(cluster)["damaged_files"] == len(names)
    assert fsck(cluster.up(), "--data")["ok"]


def test_fsck_accepts_narrow_groups(make_cluster):
    cluster = make_cluster(nodes=3)
    write(cluster.mount(), {"file": data(MIB)})
    assert fsck(cluster, "--data")["verified_bytes"] == 3 * MIB


@pytest.mark.parametrize("steps", [20, pytest.param(300, marks=pytest.mark.full)])
def test_fsck_raises_no_false_alarm_while_files_change_and_move(make_cluster, steps):
    cluster = make_cluster(nodes=7)
    cluster.configure("meta", **EAGER | dict(lease=10, upkeep_share=100, backup_interval="300ms"))
    mount = cluster.mount()
    files = write(mount, {f"still/{number}": data(300 * KIB, number) for number in range(20)})
    with churn(mount) as progress:
        redfs("drain", cluster.config, "node7")
        checks = 0
        while checks < 4 or progress() < steps:
            report = fsck(cluster, *["--data"] * (checks % 2))
            assert report["problems"] == []
            checks += 1
    check(mount, files)


@pytest.mark.parametrize("wrong", [
    "empty", "old", pytest.param("copied while running", marks=pytest.mark.full)])
def test_wrong_metadata_deletes_no_shard(cluster, wrong):
    cluster.configure("meta", **EAGER)
    state, copy, right = (cluster.directory / "meta/state", cluster.home / "copy",
                          cluster.home / "right")
    mount = cluster.mount()
    files = write(mount, {"doomed": data(MIB, 1), "sparse": data(4 * MIB, 2)})
    if wrong == "old":
        mount.unmount()
        cluster.down()
        shutil.copytree(state, copy)
        cluster.up()
        mount.mount()
    elif wrong == "copied while running":
        cluster.pause("meta")
        shutil.copytree(state, copy)
        cluster.resume("meta")
    else:
        copy.mkdir()
    files |= write(mount, {"later": data(6 * MIB, 3)})
    await_heartbeats(cluster, mount, rounds=1)
    mount.unmount()
    # The counts may have risen for the earlier files, and not yet for that round's.
    wait_until(lambda: set(shards_by_device(cluster).values()) == {len(files) + 1})
    before = shards_by_device(cluster)
    cluster.kill(*cluster.servers)
    state.rename(right)
    copy.rename(state)

    with meta_by_hand(cluster):
        assert "redfs confirm" in redfs("up", cluster.directory).stdout
        status = cluster.status()
        assert status["deletions_held"] and "redfs confirm" in status["problems"][0]
        report = fsck(cluster)
        assert report["problem_counts"] == {"deletions_held": 1}
        assert report["leaked_bytes"] + report["uncommitted_bytes"] >= 9 * MIB
        assert "redfs confirm" in refused("backup", cluster.config)
        assert "--force" in refused("confirm", cluster.config)

        mount.mount()
        if wrong != "empty":  # Work for the queue and for compaction.
            (mount / "doomed").unlink()
            os.truncate(mount / "sparse", 100 * KIB)
            wait_until(lambda: cluster.status()["pending_shard_deletions"] >= 6)
        await_heartbeats(cluster, mount, rounds=2)
        assert shards_by_device(cluster) == {device: count + 2 for device, count in before.items()}
        if wrong == "empty":
            for name in os.listdir(mount):
                (mount / name).unlink()
            wait_until(lambda: cluster.status()["pending_file_deletions"] == 0)
            cluster.kill("node1")
            assert "might delete everything" in refused("confirm", cluster.config)
        mount.unmount()

    # With the right metadata back, every byte is still there.
    shutil.rmtree(state)
    right.rename(state)
    assert fsck(cluster.up(), "--data")["problem_counts"] == {"deletions_held": 1}
    redfs("confirm", cluster.config)
    await_clean(cluster)
    check(mount.mount(), files)


def test_wrong_metadata_repairs_nothing_until_confirmed(make_cluster):
    cluster = make_cluster(nodes=4)
    cluster.configure("meta", **EAGER)
    state, copy = cluster.directory / "meta/state", cluster.home / "copy"
    mount = cluster.mount()
    files = write(mount, {"file": data(4 * MIB)})
    mount.unmount()
    cluster.down()
    shutil.copytree(state, copy)
    cluster.up().down()
    shutil.rmtree(state)
    copy.rename(state)
    shutil.rmtree(cluster.directory / "node1")

    cluster.up()
    await_heartbeats(cluster, mount.mount(), rounds=2)
    assert fsck(cluster)["problem_counts"] == {"deletions_held": 1, "missing_shard": 1}

    cluster.kill(*cluster.nodes)  # Now nobody can tell what confirming would delete.
    assert "nodes are down" in refused("confirm", cluster.config)
    cluster.up()
    wait_until(lambda: "node_down" not in fsck(cluster)["problem_counts"])
    redfs("confirm", cluster.config)
    await_clean(cluster)
    check(mount, files)


def test_up_without_its_metadata_starts_nothing_and_leads_to_the_restore(make_cluster):
    cluster, other = make_cluster(nodes=3), make_cluster(nodes=3)
    meta = cluster.directory / "meta"
    mount = cluster.mount()
    files = write(mount, {"file": data(MIB)})
    redfs("backup", cluster.config)
    mount.unmount()
    cluster.down()
    other.down()

    shutil.rmtree(meta / "state")
    shutil.copytree(other.directory / "meta/state", meta / "state")
    assert "belongs to cluster" in refused("up", cluster.directory)
    shutil.rmtree(meta)
    assert f"redfs restore {cluster.directory}" in refused("up", cluster.directory)
    (meta / "state").mkdir(parents=True)
    assert f"redfs restore {cluster.directory}" in refused("up", cluster.directory)
    assert not any(cluster.pid(server) for server in cluster.servers)

    redfs("restore", cluster.directory)
    assert fsck(cluster.up(), "--data")["problem_counts"] == {"deletions_held": 1}
    check(mount.mount(), files)


def test_restore_from_the_data_nodes_alone_with_two_of_them_dead(cluster, mount):
    kept = write(mount, {"d/big": data(9 * MIB), "d/small": data(30 * KIB), "d/inline": b"inline"})
    os.setxattr(mount / "d/big", "user.step", b"1000")
    os.link(mount / "d/big", mount / "link")
    os.symlink("d/big", mount / "latest")
    changed = write(mount, {"deleted": data(MIB, 1), "replaced": data(MIB, 2)})
    redfs("backup", cluster.config)
    (mount / "deleted").unlink()
    write(mount, {"replaced": data(MIB, 3), "new": data(MIB, 4)})
    last_inode = (mount / "new").stat().st_ino
    wait_until(lambda: cluster.status()["pending_file_deletions"] == 0)
    await_clean(cluster)

    cluster.kill("meta", "node2", "node5")
    for server in ["meta", "node2", "node5"]:
        shutil.rmtree(cluster.directory / server)
    assert "Data nodes that answer: 4" in redfs("restore", cluster.config).stdout
    cluster.up().configure("meta", **EAGER)

    report = fsck(cluster, "--data")
    assert report["deletions_held"] and report["orphan_shards"] == 2 * 4
    assert paths(report, "unreadable") == {"/deleted", "/replaced"}
    assert set(report["problem_counts"]) == {"deletions_held", "missing_shard", "unreadable"}
    mount.kill()
    mount.mount()
    assert sorted(os.listdir(mount)) == ["d", "deleted", "latest", "link", "replaced"]
    check(mount, kept | {"latest": kept["d/big"]})
    assert os.getxattr(mount / "link", "user.step") == b"1000"
    assert (mount / "link").stat().st_nlink == 2
    for name in changed:
        fails(errno.EIO, (mount / name).read_bytes)
        (mount / name).unlink()
    kept |= write(mount, {"after": data(MIB, 5)})
    assert (mount / "after").stat().st_ino > last_inode

    redfs("confirm", cluster.config)
    await_clean(cluster)
    assert not cluster.status()["deletions_held"]
    cluster.kill("node1", "node3")
    check(mount.remount(), kept)


def test_restore_from_a_file_finds_shards_that_repair_has_moved(make_cluster):
    cluster = make_cluster(nodes=3)
    cluster.configure("meta", lease=1, compaction_delay="1h")
    backup = cluster.home / "backup"
    mount = cluster.mount()
    files = write(mount, {"big": data(3 * MIB), "small": data(20 * KIB)})
    files["log"] = data(10 * KIB)
    fd = os.open(mount / "log", os.O_WRONLY | os.O_CREAT)
    os.write(fd, files["log"])
    os.fsync(fd)
    mount.kill()  # The tail stays in a redo.
    fails(errno.ENOTCONN, os.close, fd)
    redfs("backup", cluster.config, "--to", backup)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600

    for node in cluster.nodes:  # In the end no shard is where the backup says.
        cluster.kill(node)
        shutil.rmtree(cluster.directory / node)
        await_clean(cluster.up())

    assert "metadata server's host" in refused("restore", cluster.directory, "--from", backup)
    stop_meta(cluster)
    assert "left alone" in refused("restore", cluster.directory, "--from", backup)
    shutil.rmtree(cluster.directory / "meta/state")
    config = cluster.directory / "meta/config.toml"
    assert "found 9 shards" in redfs("restore", config, "--from", backup, "--wait", 3).stdout
    assert fsck(cluster.up(), "--data")["problem_counts"] == {"deletions_held": 1}
    redfs("confirm", cluster.config)
    await_clean(cluster)
    check(mount.mount(), files)


def test_confirm_spares_moved_shards_on_nodes_that_missed_the_restore(make_cluster):
    cluster = make_cluster(nodes=3)
    backup = cluster.home / "backup"
    mount = cluster.mount()
    files = write(mount, {"moved": data(MIB)})
    mount.unmount()
    redfs("backup", cluster.config, "--to", backup)
    for node in cluster.nodes:
        cluster.kill(node)
        shutil.rmtree(cluster.directory / node)
        await_clean(cluster.up())

    def restore(*arguments):
        stop_meta(cluster)
        shutil.rmtree(cluster.directory / "meta/state")
        redfs("restore", *arguments, "--from", backup)
        cluster.up()
        wait_until(lambda: "node_down" not in fsck(cluster)["problem_counts"])

    cluster.kill(*cluster.nodes)
    restore(cluster.directory / "meta/config.toml", "--wait", 2)  # This starts no node.
    assert paths(fsck(cluster), "unreadable") == {"/moved"}
    assert "A restore finds them" in refused("confirm", cluster.config)
    cluster.kill(*cluster.nodes)
    assert "may hold the shards" in refused("confirm", cluster.config)

    restore(cluster.directory)
    redfs("confirm", cluster.config)
    await_clean(cluster)
    check(mount.mount(), files)


def test_a_shard_that_is_missing_after_a_restore_is_kept_or_repaired(make_cluster):
    cluster = make_cluster(nodes=3)
    cluster.configure("meta", compaction_delay="1h")  # It would widen the group.
    backup = cluster.home / "backup"
    mount = cluster.mount()
    files = write(mount, {"moved": data(MIB)})
    mount.unmount()
    redfs("backup", cluster.config, "--to", backup)
    cluster.nodes.append("node4")
    cluster.servers.append("node4")
    cluster.up()
    redfs("drain", cluster.config, "node1")
    await_clean(cluster)

    cluster.kill("node4")
    stop_meta(cluster)
    shutil.rmtree(cluster.directory / "meta/state")
    redfs("restore", cluster.directory / "meta/config.toml", "--from", backup, "--wait", 2)
    assert fsck(cluster.up())["problem_counts"] == {"deletions_held": 1, "missing_shard": 1}
    assert "A restore finds them" in refused("confirm", cluster.config)

    cluster.kill("node4")
    shutil.rmtree(cluster.directory / "node4")
    cluster.up()
    assert "scrub has begun" in redfs("confirm", cluster.config).stdout
    await_clean(cluster)
    cluster.kill("node2", "node3")
    check(mount.mount(), files)


def test_confirm_waits_for_a_failed_device_while_files_are_unreadable(make_cluster):
    cluster = make_cluster(nodes=3)
    equip(cluster, {"node1": ({}, [{"path": "device", "size": "8G"},
                                   {"path": "second", "size": "8G"}])})
    backup = cluster.home / "backup"
    mount = cluster.mount()
    write(mount, {"deleted": data(MIB)})
    redfs("backup", cluster.config, "--to", backup)
    (mount / "deleted").unlink()
    mount.unmount()
    wait_until(lambda: cluster.status()["pending_file_deletions"] == 0)
    await_clean(cluster)

    cluster.down()
    with open(cluster.directory / "node1/second", "r+b") as device:
        device.seek(20)
        device.write(b"a damaged label")
    shutil.rmtree(cluster.directory / "meta/state")
    redfs("restore", cluster.directory, "--from", backup)
    problems = set(fsck(cluster.up())["problem_counts"])
    assert {"device_failed", "unreadable"} <= problems and "node_down" not in problems
    assert "may hold the shards" in refused("confirm", cluster.config)
    (mount.mount() / "deleted").unlink()
    wait_until(lambda: "unreadable" not in fsck(cluster)["problem_counts"])
    redfs("confirm", cluster.config)
    assert not cluster.status()["deletions_held"]


def test_bad_backup_files_are_refused_and_harm_nothing(make_cluster):
    cluster = make_cluster(nodes=3)
    backup, precious = cluster.home / "backup", cluster.home / "precious"
    precious.write_text("not a backup")
    assert "left alone" in refused("backup", cluster.config, "--to", precious)
    assert "No such file" in refused("backup", cluster.config, "--to", cluster.home / "no/file")
    for _ in range(2):
        redfs("backup", cluster.config, "--to", backup)
    stop_meta(cluster)
    shutil.rmtree(cluster.directory / "meta")

    assert "no usable backup" in refused("restore", cluster.directory)
    assert "no RedFS backup" in refused("restore", cluster.directory, "--from", precious)
    backup.write_bytes(backup.read_bytes()[:-1])
    assert "cut short" in refused("restore", cluster.directory, "--from", backup)
    assert "redfs restore" in refused("up", cluster.directory)
    assert precious.read_text() == "not a backup"


@pytest.mark.full
def test_a_backup_taken_under_load_is_consistent(make_cluster):
    cluster = make_cluster(nodes=3)
    backup = cluster.home / "backup"
    mount = cluster.mount()
    for number in range(600):  # Several pages of keys, between which the files change.
        (mount / f"empty{number}").touch()
    files = write(mount, {"still": data(MIB)})
    with churn(mount) as progress:
        wait_until(lambda: progress() >= 10)
        redfs("backup", cluster.config, "--to", backup)
    mount.unmount()
    stop_meta(cluster)
    shutil.rmtree(cluster.directory / "meta")
    redfs("restore", cluster.directory, "--from", backup)
    report = fsck(cluster.up(), "--data")
    assert set(report["problem_counts"]) <= {"deletions_held", "missing_shard", "unreadable"}
    assert all(path.startswith("/churn") for path in paths(report, "unreadable"))
    check(mount.mount(), files)


@pytest.mark.full
def test_scheduled_backups_are_rotated_and_not_swept(make_cluster):
    cluster = make_cluster(nodes=3)
    cluster.configure("meta", **EAGER, backup_interval="100ms", backups_kept=3)
    mount = cluster.mount()
    seen = {0}
    for number in range(5):
        (mount / str(number)).touch()
        wait_until(lambda: cluster.status()["backup_id"] not in seen, "a scheduled backup")
        seen.add(cluster.status()["backup_id"])
    mount.unmount()
    sweeps = cluster.status()["reclaim"]["sweeps"]
    wait_until(lambda: cluster.status()["reclaim"]["sweeps"] > sweeps + 1)
    await_clean(cluster)

    stop_meta(cluster)
    listed = redfs("restore", cluster.directory, "--list").stdout.splitlines()[1:]
    ids = [line.split()[0] for line in listed if "cannot be used" not in line]
    assert len(ids) in (3, 4)  # The stop may have come between a backup and its rotation.
    assert int(ids[0]) > min(seen - {0})
    shutil.rmtree(cluster.directory / "meta/state")
    assert f"backup {ids[0]}" in redfs("restore", cluster.directory, "--backup", ids[0]).stdout
    cluster.up()
    assert "0" in os.listdir(mount.mount())


def test_a_backup_that_loses_a_device_is_replaced(make_cluster):
    cluster = make_cluster(nodes=3)
    first = redfs_json("backup", cluster.config)["id"]
    assert cluster.status()["backup_id"] == first
    cluster.kill("node1")
    shutil.rmtree(cluster.directory / "node1")
    cluster.up()
    wait_until(lambda: cluster.status()["backup_id"] > first, "a new backup")
