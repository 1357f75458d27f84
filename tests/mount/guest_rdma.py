"""RDMA on Soft-RoCE, and mounts on Debian's own kernel. These run in the guest: see guest.py."""

import contextlib
import os
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redfs as rings

from cluster import BUILD, REDFS, ROOT, redfs, redfs_json, run, wait_until
from conftest import RUN, cluster_maker
from helpers import KIB, MIB, counting, data, fio, same

ADDRESS = os.environ["SOFTROCE_ADDR"]
DEVICE = os.environ["SOFTROCE_DEVICE"]
PACKET_BYTES = 4096  # The most that one carries.
SMALL = "memory=160M"


def nic_counter(name, device=DEVICE):
    folder = Path("/sys/class/infiniband", device, "ports/1/hw_counters")
    (folder / "lifespan").write_text("0")  # Or the kernel answers from a cache.
    return int((folder / name).read_text())


def tcp_bytes():
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def node_total(cluster, name):
    total = 0
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for node in cluster.nodes:
        address = (cluster.directory / node / "metrics").read_text().strip()
        with opener.open(f"http://{address}/metrics") as page:
            lines = page.read().decode().splitlines()
        [value] = [line.split()[1] for line in lines if line.startswith(f"redfs_{name} ")]
        total += int(float(value))
    return total


def gauges(mount):
    return redfs_json("stats", mount)["gauges"]


@pytest.fixture(autouse=True)
def no_receiver_was_ever_not_ready():
    yield
    assert nic_counter("rcvd_rnr_err") == nic_counter("send_rnr_err") == 0


def test_the_transport_suite():
    result = run(BUILD / "tests/rpc/rpc_test", "[any],[rdma]",
                 env=os.environ | {"REDFS_RDMA_HOST": ADDRESS})
    assert "All tests passed" in result.stdout
    assert nic_counter("rdma_sends") > 0


@pytest.fixture(scope="module")
def shared_cluster(pytestconfig):
    with cluster_maker(pytestconfig.stash[RUN]) as make:
        yield make(size="1G", flags=["--transport", "rdma", "--listen", ADDRESS])


@pytest.fixture(scope="module")
def _shared_mount(shared_cluster):
    return shared_cluster.mount(SMALL)


def test_fio_verifies_and_its_bytes_cross_the_device(shared_cluster, shared_mount):
    assert {device["transport"] for device in shared_cluster.status()["devices"]} == {"rdma"}
    assert redfs("status", shared_cluster.config).stdout.count(" rdma\n") == 6
    jobs = [dict(name="psync", rw="write", bs=MIB, size=8 * MIB, ioengine="psync"),
            dict(name="odd", rw="randwrite", bs=1000, size=100_000, ioengine="psync"),
            dict(name="aio", rw="randwrite", bs=64 * KIB, size=4 * MIB, ioengine="libaio",
                 direct=1, iodepth=16),
            dict(name="mmap", rw="randwrite", bs=4 * KIB, size=MIB, ioengine="mmap")]
    size = sum(job["size"] for job in jobs)
    packets, by_tcp = nic_counter("rcvd_pkts"), tcp_bytes()
    for job in jobs:
        fio(shared_mount, **job, end_fsync=1, do_verify=0)
    shared_mount.remount()
    for job in jobs:
        fio(shared_mount, **job, verify_only=1)
    packets, by_tcp = nic_counter("rcvd_pkts") - packets, tcp_bytes() - by_tcp
    print(f"{size} bytes written and read: {packets} RDMA packets, {by_tcp} bytes by TCP")
    assert packets * PACKET_BYTES >= 2.5 * size  # Written with parity, and read.
    assert by_tcp < size / 10
    assert node_total(shared_cluster, "rdma_pulled_bytes_total") >= 1.5 * size
    assert node_total(shared_cluster, "rdma_pushed_bytes_total") >= size
    assert gauges(shared_mount)["rpc_rdma_connections"] >= 4


def test_clients_on_tcp_and_on_rdma_share_the_files(shared_cluster, shared_mount):
    plain = shared_cluster.mount(SMALL, "transport=tcp")
    contents = data(MIB + 12345)
    for writer, reader in [(plain, shared_mount), (shared_mount, plain)]:
        name = f"from-{writer.path.name}"
        (writer / name).write_bytes(contents)
        same((reader / name).read_bytes(), contents)
    assert gauges(plain)["rpc_rdma_connections"] == 0
    plain.unmount()


def test_the_c_example(shared_mount, folder):
    path, output, contents = folder / "file", folder / "output", data(300_000)
    path.write_bytes(contents)
    with counting(shared_mount) as grown:
        run("sh", "-c", '"$0" "$1" > "$2"', BUILD / "tests/usrbio/read_file", path, output)
    same(output.read_bytes(), contents)
    assert min(grown["usrbio_read_bytes_total"], grown["rdma_lent_bytes_total"]) >= len(contents)


@pytest.mark.full
def test_the_dataset_example(shared_mount, folder):
    files = {folder / f"file{number}": data(300_000, number) for number in range(6)}
    for path, contents in files.items():
        path.write_bytes(contents)
    with counting(shared_mount) as grown:
        result = run(sys.executable, ROOT / "examples/dataset.py", folder, "--start-method", "fork")
    assert result.stdout == f"6 files, whose bytes add up to {sum(map(sum, files.values()))}\n"
    assert min(grown["usrbio_read_bytes_total"], grown["rdma_lent_bytes_total"]) >= 6 * 300_000


@pytest.mark.full
def test_the_checkpoint_example(shared_mount, folder):
    with counting(shared_mount) as grown:
        run(sys.executable, ROOT / "examples/checkpoint.py", folder / "model.pt")
    assert min(grown["usrbio_written_bytes_total"], grown["usrbio_read_bytes_total"]) > 16 * MIB


def test_aligned_ring_reads_copy_and_register_nothing(shared_cluster, shared_mount, folder):
    contents = data(8 * MIB)
    (folder / "file").write_bytes(contents)
    node_counters = ["rdma_copied_bytes_total", "rdma_pushed_bytes_total"]
    with rings.Ring(folder) as ring:
        buffer = ring.allocate(len(contents))
        ring.read([(folder / "file", 0, buffer[:4 * KIB])])
        cuts = [0, 4 * KIB, 68 * KIB, MIB, 8 * MIB]
        # Under emulation a node can be so late that the read is hedged, which is not healthy.
        for _ in range(10):
            before = [node_total(shared_cluster, name) for name in node_counters]
            with counting(shared_mount) as grown:
                ring.read([(folder / "file", start, buffer[start:end])
                           for start, end in zip(cuts, cuts[1:])])
            copied, pushed = (node_total(shared_cluster, name) - old
                              for name, old in zip(node_counters, before))
            same(bytes(buffer), contents)
            if grown["rdma_lent_bytes_total"] == len(contents):
                break
        print(f"nodes pushed {pushed} bytes and copied {copied}")
        assert grown["rdma_lent_bytes_total"] == len(contents) <= pushed
        assert copied == grown["rdma_copied_bytes_total"] == grown["client_copied_bytes_total"] == 0
        assert grown["rdma_region_registrations_total"] == 0

        with counting(shared_mount) as grown:
            ring.read([(folder / "file", 1, buffer[:5000])])
        same(bytes(buffer[:5000]), contents[1:5001])
        assert grown["rdma_copied_bytes_total"] >= 8 * KIB - 5000  # The ends of its two pages.
        del buffer


@contextlib.contextmanager
def traffic(folder):
    """Writes files and reads them back through a ring. Yields a call that awaits progress."""
    stop = threading.Event()
    rounds = []
    base = data(3 * MIB)

    def work():
        with rings.Ring(folder) as ring:
            buffer = ring.allocate(2 * MIB)
            while not stop.is_set():
                rounds.append((folder / f"file{len(rounds)}", base[len(rounds):][:2 * MIB]))
                rounds[-1][0].write_bytes(rounds[-1][1])
                for path, contents in (rounds[0], rounds[-1]):
                    ring.read([(path, 0, buffer)])
                    same(bytes(buffer), contents)

    with ThreadPoolExecutor() as pool:
        worker = pool.submit(work)

        def progress():
            wanted = len(rounds) + 2
            wait_until(lambda: len(rounds) >= wanted or worker.done(), "more transfers", 120)

        try:
            progress()
            yield progress
        finally:
            stop.set()
        worker.result()
    for path, contents in rounds:
        same(path.read_bytes(), contents)


def test_transfers_outlive_a_killed_and_a_frozen_node(shared_cluster, shared_mount, folder):
    with traffic(folder) as progress:
        shared_cluster.kill("node1")
        progress()
        shared_cluster.pause("node2")
        try:
            wait_until(lambda: "node2 is out of reach" in shared_mount.log.read_text())
            progress()
        finally:
            shared_cluster.resume("node2")
        shared_cluster.up()
        wait_until(lambda: gauges(shared_mount)["rpc_rdma_connections"] == 6, "reconnection")
        progress()


def test_a_frozen_node_cannot_write_to_a_ring_when_it_wakes(shared_cluster, folder):
    contents = data(2 * MIB)
    (folder / "file").write_bytes(contents)
    # Any three nodes hold a data column.
    for node in shared_cluster.nodes[:3]:
        with rings.Ring(folder) as ring:
            buffer = ring.allocate(len(contents))
            shared_cluster.pause(node)
            try:
                ring.read([(folder / "file", 0, buffer)])
                same(bytes(buffer), contents)
                buffer[:] = bytes(len(contents))
            finally:
                shared_cluster.resume(node)
            (folder / node).write_bytes(contents)
            same(bytes(buffer), bytes(len(contents)))
            del buffer


def test_mistakes_get_a_remedy(shared_cluster, scratch):
    limited = ["prlimit", f"--memlock={8 * MIB}", "setpriv", "--bounding-set=-ipc_lock"]
    result = run(*limited, REDFS, "mount", shared_cluster.config, scratch, check=False)
    assert result.returncode != 0 and "ulimit -l unlimited" in result.stderr
    for flags, remedy in [([], "needs --listen"), (["--listen", "127.0.0.1"], "`rdma link`")]:
        result = redfs("up", scratch / "new", "--transport", "rdma", *flags, check=False)
        assert result.returncode != 0 and remedy in result.stderr
    assert not (scratch / "new").exists()


def test_a_second_nic_shares_the_load_and_takes_over(shared_cluster, shared_mount, folder):
    second = "198.51.100.1"
    run("ip", "-batch", "-", input=f"""link add roce1 mtu 9000 type dummy
        address add {second}/24 dev roce1
        link set roce1 up""")
    run("rdma", "link", "add", "rxe1", "type", "rxe", "netdev", "roce1")
    shared_mount.unmount()
    shared_cluster.down()
    for node in shared_cluster.nodes:
        config = shared_cluster.directory / node / "config.toml"
        config.write_text(f'rdma_listen = ["{ADDRESS}", "{second}"]\n' + config.read_text())
    shared_cluster.up()
    shared_mount.mount()
    assert shared_cluster.status()["devices"][0]["rdma_addresses"] == [ADDRESS, second]

    # Each connection picks either at random, so take away one that is in use.
    before = nic_counter("rcvd_pkts")
    with traffic(folder) as progress:
        lost, kept = ("roce0", "rxe1") if nic_counter("rcvd_pkts") > before else ("roce1", "rxe0")
        run("ip", "link", "set", lost, "down")
        try:
            progress()
            before = nic_counter("rcvd_pkts", kept)
            wait_until(lambda: gauges(shared_mount)["rpc_rdma_connections"] == 6, "reconnection")
            progress()
            assert (nic_counter("rcvd_pkts", kept) - before) * PACKET_BYTES > 4 * MIB
            assert "is out of reach" in shared_mount.log.read_text()
        finally:
            run("ip", "link", "set", lost, "up")
