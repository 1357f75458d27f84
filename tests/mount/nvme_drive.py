"""Tests of NVMe passthrough. They erase the drive, so test_devices.py runs them in a guest.

One node of three has the drive, and the others have files. The tests look at the drive with
commands of their own.
"""

import ctypes
import fcntl
import os
import struct
from pathlib import Path

import pytest

from cluster import Cluster, redfs, run, wait_until
from drives import equip
from helpers import KIB, MIB, counting, data, same

DRIVE = os.environ["SOFTROCE_NVME_CHAR"]
PAGE = 4 * KIB
METADATA = 64
READ, WRITE, MANAGEMENT_RECEIVE = 0x02, 0x01, 0x12
LIFETIMES = ["unknown", "3d", "6h", "5min"]  # In the order of the drive's handles.


def command(opcode, contents, metadata=b"", dwords=()):
    """Sends one IO command, and returns what its two buffers hold afterwards."""
    buffers = [ctypes.create_string_buffer(part, len(part)) for part in (contents, metadata)]
    entry = struct.pack("B3xI8xQQII6I8x", opcode, 1, metadata and ctypes.addressof(buffers[1]) or 0,
                        ctypes.addressof(buffers[0]), len(metadata), len(contents),
                        *(*dwords, 0, 0, 0, 0, 0, 0)[:6])
    with open(DRIVE, "rb+", buffering=0) as drive:
        assert fcntl.ioctl(drive, 0xC0484E43, bytearray(entry)) == 0  # NVME_IOCTL_IO_CMD
    return [buffer.raw for buffer in buffers]


def read_pages(first, count):
    return command(READ, bytes(count * PAGE), bytes(count * METADATA), (first, 0, count - 1))


def find_pages(shard, count):
    """Where the shard's first pages are, going by the tags that docs/formats.md describes."""
    def search():
        found = {}
        for first in range(256, 256 + 64 * MIB // PAGE, 64):
            metadata = read_pages(first, 64)[1]
            for number in range(64):
                *owner, page = struct.unpack_from(">QQQ", metadata, number * METADATA)
                if owner == [origin, serial] and page < count:
                    found[page] = first + number
            if len(found) == count:
                return [found[page] for page in range(count)]
        return None

    origin, serial = (int(part, 16) for part in shard.split("-"))
    # Deferred pages reach the drive later.
    return wait_until(search, f"pages tagged with shard {shard}")


def pages_left_by_handle():
    """From the drive's own reclaim unit handle status."""
    status = command(MANAGEMENT_RECEIVE, bytes(PAGE), dwords=(1, PAGE // 4 - 1))[0]
    count, = struct.unpack_from("<H", status, 14)
    return [struct.unpack_from("<Q", status, 16 + 32 * number + 8)[0] for number in range(count)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    home = tmp_path_factory.mktemp("disk")
    run("modprobe", "brd", "rd_nr=1", f"rd_size={1 << 20}")  # The guest's tmpfs has no O_DIRECT.
    run("mkfs.ext4", "-q", "-O", "^has_journal", "/dev/ram0")
    run("mount", "/dev/ram0", home)
    cluster = Cluster(home, nodes=3, size="1G").up()
    try:
        equip(cluster, {"node1": ({}, [{"path": DRIVE}])})
        yield cluster, cluster.mount("io_timeout=60")
    finally:
        cluster.close()


def test_buffers_are_registered_since_the_guest_does_not_limit_locked_memory(mixed):
    cluster, _ = mixed
    for node in cluster.nodes:
        status = Path(f"/proc/{cluster.pid(node)}/status").read_text()
        assert int(status.split("VmPin:")[1].split()[0]) * KIB >= 64 * MIB


def test_deleted_pages_are_deallocated(mixed):
    """Comes while the drive is empty: gaps of under 1 MiB between shards are never trimmed."""
    _, mount = mixed
    (mount / "large").write_bytes(data(4 * MIB))
    shard = next(shard for shard in mount.layout("large")["groups"][0]["shards"]
                 if shard["node"] == "node1")
    place = find_pages(shard["id"], 513)[512]
    assert read_pages(place, 1)[0] != bytes(PAGE)
    (mount / "large").unlink()
    wait_until(lambda: read_pages(place, 1)[0] == bytes(PAGE), "the trim")


def test_writes_carry_their_lifetimes_placement_identifier(mixed):
    def await_written(before, handle, pages):
        want = [left - (pages if number == handle else 0) for number, left in enumerate(before)]
        wait_until(lambda: pages_left_by_handle() == want, f"{pages} pages in handle {handle}")

    _, mount = mixed
    for handle, lifetime in enumerate(LIFETIMES):
        (mount / lifetime).mkdir()
        redfs("policy", mount / lifetime, "--code", "1+2", "--lifetime", lifetime)
        before = pages_left_by_handle()
        assert len(before) == len(LIFETIMES)
        (mount / lifetime / "direct").write_bytes(data(MIB, handle))
        (mount / lifetime / "deferred").write_bytes(data(2 * PAGE, handle))
        await_written(before, handle, MIB // PAGE + 2)

    before = pages_left_by_handle()
    with open(mount / "unknown" / "redo", "wb", buffering=0) as file:
        file.write(data(3 * PAGE))
        os.fsync(file.fileno())
        wait_until(lambda: pages_left_by_handle()[3] == before[3] - 3, "the redo's pages")


def new_file_read_from_the_drive(mount, prefix):
    """A file whose data shard is on the drive. Returns its name, bytes and that shard."""
    for number in range(60):
        name = f"{prefix}{number}"
        (mount / name).write_bytes(contents := data(128 * KIB, name))
        shard = mount.layout(name)["groups"][0]["shards"][0]
        if shard["node"] == "node1":
            return name, contents, shard["id"]
    pytest.fail("no data shard went to the drive")


@pytest.mark.parametrize("damage, complaint", [("guard", "Guard Check Error"),
                                               ("owner", "holds another page")])
def test_damage_that_only_the_metadata_shows_is_caught_and_rebuilt(mixed, damage, complaint):
    cluster, mount = mixed
    name, contents, shard = new_file_read_from_the_drive(mount, damage)
    place = find_pages(shard, 3)[2]
    page, metadata = read_pages(place, 1)
    same(page, contents[2 * PAGE:3 * PAGE])
    wide = metadata[48:56] != bytes(8)  # The guard takes the last 8 or 16 bytes.
    if damage == "guard":
        at = 48 if wide else 56
        changed = metadata[:at] + bytes([metadata[at] ^ 1]) + metadata[at + 1:]
        command(WRITE, page, changed, (place,))
    else:
        # Another shard's page, with protection that the drive makes right for this place.
        other = new_file_read_from_the_drive(mount, "other")[2]
        page, metadata = read_pages(find_pages(other, 3)[2], 1)
        command(WRITE, page, metadata, (place, 0, 1 << 29, 0, place))

    def caught():
        with counting(mount.remount()) as counts:
            same((mount / name).read_bytes(), contents)
        return counts["client_damaged_shard_reads_total"]

    wait_until(caught, "a read that is not hedged, and so asks the drive", seconds=120)
    assert complaint in mount.log.read_text()
    wait_until(lambda: mount.layout(name)["groups"][0]["shards"][0]["id"] != shard,
               "the shard to be rebuilt", seconds=120)


# QEMU's formats 0 to 3 have blocks of 512 bytes, and 4 to 7 of 4 KiB, with 0, 8, 16 and 64 more.
@pytest.mark.parametrize("options", [
    "--lbaf=4 --pi=0",
    pytest.param("--lbaf=0 --pi=0", marks=pytest.mark.full),
    pytest.param("--lbaf=1 --pi=1", marks=pytest.mark.full),
    pytest.param("--lbaf=5 --pi=3", marks=pytest.mark.full),
    pytest.param("--lbaf=7 --pi=0", marks=pytest.mark.full),
    pytest.param("--lbaf=7 --pi=2 --pil=1", marks=pytest.mark.full),
])
def test_other_formats(mixed, options):
    cluster, mount = mixed
    cluster.kill("node1")
    wait_until(lambda: run("nvme", "format", os.environ["SOFTROCE_NVME"], "--force",
                           *options.split(), check=False).returncode == 0, "the format")
    cluster.up()
    with open(mount.remount() / "formats", "wb", buffering=0) as file:
        for part in (contents := [data(5000, options), data(MIB + 1), data(7)]):
            file.write(part)
            os.fsync(file.fileno())
    cluster.kill(*cluster.nodes)
    cluster.up().kill("node2", "node3")
    same((mount.remount() / "formats").read_bytes(), b"".join(contents))
    cluster.up()
