"""Nodes with several devices and threads, block devices, and NVMe drives in an emulated machine."""

import os
import sys
from pathlib import Path

import pytest

import guest
from cluster import redfs, run, wait_until
from drives import await_shards, devices_of, equip, loop_device
from helpers import KIB, MIB, data, same

needs_loop_devices = pytest.mark.skipif(not os.access("/dev/loop-control", os.W_OK),
                                        reason="needs root and loop devices")


def write_files(mount, prefix, count, size=300 * KIB):
    files = {f"{prefix}{number}": data(size + number, prefix) for number in range(count)}
    for name, contents in files.items():
        (mount / name).write_bytes(contents)
    return files


def check_files(mount, files):
    mount.remount()
    for name, contents in files.items():
        same((mount / name).read_bytes(), contents, name)


def threads_of(pid):
    return {(task / "comm").read_text().strip(): int(task.name)
            for task in Path(f"/proc/{pid}/task").iterdir()}


def test_nodes_with_many_devices_in_both_threading_modes(make_cluster):
    cluster = make_cluster(nodes=3)
    cpu = max(os.sched_getaffinity(0))
    numa_node = int(next(Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")).name[4:])
    devices = [{"path": path, "size": "8G"} for path in ("device", "b", "c")]
    placed = [device | {"numa_node": numa_node} for device in devices]
    equip(cluster, {"node1": ({"threads": 3, "cpus": str(cpu)}, placed),
                    "node2": ({"threads": 2, "threading": "Split"}, devices)})
    assert len({device["address"] for device in devices_of(cluster, "node1")}) == 3
    assert len({device["address"] for device in devices_of(cluster, "node2")}) == 2

    threads = threads_of(cluster.pid("node1"))
    for number in range(3):
        thread = threads[f"store-net-{number}"]
        assert os.sched_getaffinity(thread) == {cpu}
        assert f" prefer:{numa_node} " in Path(f"/proc/{thread}/numa_maps").read_text()
    assert "store-dev-0" not in threads and "store-dev-2" in threads_of(cluster.pid("node2"))

    mount = cluster.mount()
    files = write_files(mount, "file", 60, 100 * KIB)
    for node in ("node1", "node2"):
        await_shards(cluster, node)
    cluster.kill(*cluster.nodes)
    cluster.up()
    for alone in ("node1", "node2"):  # With 1+2, one node is enough.
        cluster.up().kill(*set(cluster.nodes) - {alone})
        check_files(mount, files)


@pytest.mark.parametrize("line, complaint", [
    ('threading = "fast"', "neither run_to_completion nor split"),
    ('deferred_limit = "2M"', "more than 1M"),
    ('cpus = "0-99999"', "not a list of this machine's processors"),
    ('threads = 2\nmemory = "128M"', "at least 256 MiB"),
])
def test_bad_settings_are_refused(scratch, line, complaint):
    (scratch / "key").write_text("1" * 64)
    (scratch / "key").chmod(0o600)
    (scratch / "cluster.toml").write_text(
        'id = "0123456789abcdef"\nmetadata = "127.0.0.1:1"\nkey_file = "key"\n')
    (scratch / "node.toml").write_text(
        f'cluster = "cluster.toml"\nname = "n"\nstate = "state"\nlisten = "127.0.0.1:0"\n{line}\n'
        'device = [{path = "a", size = "1G"}, {path = "b", size = "1G"}]\n')
    result = redfs("store", scratch / "node.toml", check=False, timeout=60)
    assert result.returncode != 0 and complaint in result.stderr


@needs_loop_devices
def test_deletes_reach_a_block_device_as_a_few_large_discards(scratch, make_cluster):
    def discards():
        fields = Path(f"/sys/block/{Path(path).name}/stat").read_text().split()
        return int(fields[11]), int(fields[13]) * 512

    def held_bytes():
        return (scratch / "backing").stat().st_blocks * 512

    with loop_device(scratch / "backing", 128 * MIB) as path:
        cluster = make_cluster(nodes=3)
        count_before, bytes_before = discards()
        equip(cluster, {"node1": ({}, [{"path": path}])})
        mount = cluster.mount()
        files = write_files(mount, "file", 200, 128 * KIB)
        assert held_bytes() >= 200 * 128 * KIB
        for name in files:
            (mount / name).unlink()
        wait_until(lambda: held_bytes() < MIB, "the space to be discarded")
        # The kernel counts a discard when it ends, which is after the space has gone.
        wait_until(lambda: discards()[1] - bytes_before >= 200 * 128 * KIB - MIB,
                   "the discards to be counted")
        count, size = discards()
        count -= count_before
        assert 0 < count <= 10 and (size - bytes_before) / count >= 8 * MIB
        mount.unmount()
        cluster.down()


@needs_loop_devices
def test_a_drive_that_dies_leaves_its_node_serving(scratch, make_cluster):
    def failures():
        return [device["failure"] for device in devices_of(cluster, "node1") if device["failure"]]

    with loop_device(scratch / "backing", 1024 * MIB) as path:
        cluster = make_cluster(nodes=3, size="1G")
        equip(cluster, {"node1": ({}, [{"path": "device", "size": "1G"}, {"path": path}])})
        mount = cluster.mount()
        files = write_files(mount, "before", 30, 8 * KIB)
        await_shards(cluster, "node1")
        pid = cluster.pid("node1")

        os.truncate(scratch / "backing", 0)  # The kernel does the same to a drive that has died.
        run("losetup", "--set-capacity", path)
        wait_until(lambda: files.update(write_files(mount, f"{len(files)}-", 1, 8 * KIB))
                   or failures(), "the failure to be reported")
        assert cluster.pid("node1") == pid
        ids = {device["id"] for device in devices_of(cluster, "node1")}

        cluster.kill("node1")
        cluster.up()
        assert {device["id"] for device in devices_of(cluster, "node1")} == ids
        assert len(failures()) == 1 and path in failures()[0]
        after = write_files(mount.remount(), "after", 5)
        check_files(mount, files)
        cluster.kill("node2", "node3")
        check_files(mount, after)
        mount.unmount()
        cluster.down()


def run_with_drive(*options, only="test_"):
    tests = Path(__file__).with_name("nvme_drive.py")
    result = guest.run("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest",
                       "-p", "no:cacheprovider", "-q", "-x", tests, "-k", only,
                       options=options, seconds=880)
    print(result.stdout)


@guest.boots
@pytest.mark.full
def test_an_nvme_drive_with_placement_and_protection():
    if "fdp" not in run("qemu-system-x86_64", "-device", "nvme-subsys,help").stdout:
        pytest.skip("needs QEMU 8 or later, which scripts/test installs")
    run_with_drive("--fdp", "--nvme=ms=64,pi=1")


@guest.boots
@pytest.mark.full
def test_an_nvme_drive_with_64_bit_guards_and_no_placement():
    run_with_drive("--nvme=ms=64,pi=1,pif=2", only="test_damage")
