"""The redfs program as an operator uses it: starting, stopping, and getting things wrong."""

import ctypes
import errno
import os
import resource
import shutil
import signal
import socket
import stat
import struct
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster import REDFS, await_exit, mounts_under, redfs, redfs_json, run, wait_until

DATA = bytes(range(256)) * 4001
COMMANDS = ["up", "down", "mount", "status", "layout", "stats", "meta", "store"]
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs a mount namespace")


def refused(*arguments, **options):
    """Runs a command that must fail in good order, and returns its message."""
    result = redfs(*arguments, check=False, **options)
    assert result.returncode in (1, 2), result
    return result.stderr


def metadata_address(cluster):
    return tomllib.loads(cluster.config.read_text())["metadata"][0]


def pids(cluster):
    return {server: cluster.pid(server) for server in cluster.servers}


def in_private_mounts(script, *arguments, check=True):
    """Runs a shell script whose mounts the rest of the machine never sees. $0 is redfs."""
    return run("unshare", "--mount", "--propagation=private", "sh", "-ec", script, REDFS,
               *arguments, check=check)


def block_io_uring():
    """Makes io_uring_setup fail in this process, as a container's seccomp profile does."""
    load, jump_if_equal, give, io_uring_setup = 0x20, 0x15, 0x06, 425
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, io_uring_setup),
             (give, 0, 0, 0x50000 | errno.EPERM), (give, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(set_seccomp, filter_mode, program) == 0


@pytest.fixture
def small(make_cluster):
    return make_cluster(nodes=3)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_gives_an_example(command):
    assert command in redfs("--help").stdout
    assert "Example" in redfs(command, "--help").stdout
    assert "required" in refused(command)


def test_an_unknown_command_or_flag_points_to_the_help(scratch):
    assert "--help" in refused("sideways")
    assert "--colour" in refused("up", scratch, "--colour")
    assert "Usage" in refused()


@pytest.mark.parametrize("flag, value, message", [
    ("--nodes", "2", "from 3 to 64"),
    ("--nodes", "100000", "from 3 to 64"),
    ("--size", "64", "counts bytes"),
    ("--size", "lots", "write one like"),
    ("--listen", "127.0.0.1:7400", "without a port"),
])
def test_up_makes_nothing_of_a_bad_flag(scratch, flag, value, message):
    assert message in refused("up", scratch / "new", flag, value)
    assert not os.listdir(scratch)


def test_up_and_down_leave_other_folders_alone(scratch):
    (scratch / "thesis.tex").write_text("mine")
    assert "holds other data (thesis.tex)" in refused("up", scratch)
    assert "Not a directory" in refused("up", scratch / "thesis.tex")
    assert "holds no cluster" in refused("down", scratch)
    assert "No such file" in refused("down", scratch / "missing")
    assert os.listdir(scratch) == ["thesis.tex"]


def test_up_says_how_to_unblock_io_uring(scratch):
    assert "seccomp" in refused("up", scratch, preexec_fn=block_io_uring)
    assert not os.listdir(scratch)


def test_two_ups_at_once_make_one_cluster_whatever_its_path(scratch):
    directory = scratch / "it's a, \"clüster\\"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: redfs("up", directory.name, "--nodes", 3, cwd=scratch),
                                range(2)))
    assert sorted("already running" in result.stdout for result in results) == [False, True]
    assert [device["up"] for device in redfs_json("status", directory)["devices"]] == [True] * 3

    point = scratch / "mount point"
    point.mkdir()
    redfs("mount", directory.name, point.name, cwd=scratch)
    assert f"still mounted on {point}" in refused("down", directory)
    run("fusermount3", "-u", point)
    redfs("down", directory)


def test_daemons_keep_nothing_of_their_caller(scratch):
    def lower_the_file_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard_limit))

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    (scratch / "mnt").mkdir()
    reader, writer = os.pipe()
    caller = dict(cwd=scratch, pass_fds=[writer], preexec_fn=lower_the_file_limit)
    redfs("up", "cluster", "--nodes", 3, **caller)
    redfs("mount", "cluster", "mnt", **caller)
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""

    server = int((scratch / "cluster/node1/pid").read_text())
    for pid in (server, redfs_json("stats", scratch / "mnt")["pid"]):
        assert os.readlink(f"/proc/{pid}/cwd") == "/"
        assert os.getsid(pid) == pid
        assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (hard_limit, hard_limit)
        ignored = Path(f"/proc/{pid}/status").read_text().split("SigIgn:")[1].split()[0]
        assert int(ignored, 16) >> (signal.SIGPIPE - 1) & 1


def test_up_restarts_only_the_dead_and_live_mounts_carry_on(cluster, mount):
    (mount / "before").write_bytes(DATA)
    before = pids(cluster)
    for server in ("meta", "node2"):
        os.kill(before[server], signal.SIGKILL)
    cluster.up()
    after = pids(cluster)
    assert all(after.values())
    assert [server for server in before if before[server] != after[server]] == ["meta", "node2"]
    assert cluster.status()["problems"] == []
    (mount / "after").write_bytes(DATA)
    mount.remount()
    assert (mount / "before").read_bytes() == (mount / "after").read_bytes() == DATA


def test_a_stale_pid_is_not_trusted(small):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        small.kill("node1", "node2")
        for node in ("node1", "node2"):
            (small.directory / node / "pid").write_text(f"{bystander.pid}\n")
        small.down()
        assert bystander.poll() is None
        assert all(pids(small.up()).values())


def test_down_waits_for_mounts_and_keeps_the_files(small):
    mount = small.mount()
    (mount / "file").write_bytes(DATA)
    assert f"still mounted on {mount}" in refused("down", small.directory)
    assert all(pids(small).values())

    mount.unmount(wait=False)
    small.down()
    assert not any(pids(small).values())
    assert all(log.endswith("stopped\n") for path, log in small.logs().items() if path != mount.log)
    assert "was not running" in redfs("down", small.directory).stdout
    for command in (["status", small.config], ["mount", small.config, mount]):
        assert f"redfs up {small.directory}" in refused(*command)

    small.up()
    assert (mount.mount() / "file").read_bytes() == DATA
    redfs("down", small.directory, "--force")
    assert not any(pids(small).values())
    small.up()


def test_a_node_whose_folder_is_deleted_stops_and_comes_back_empty(cluster, mount):
    (mount / "file").write_bytes(DATA)
    old, old_devices = cluster.pid("node3"), {each["id"] for each in cluster.status()["devices"]}
    shutil.rmtree(cluster.directory / "node3")
    await_exit(old)
    devices = cluster.up().status()["devices"]
    # Repair may already have begun to fill it.
    assert [each["node"] for each in devices if each["id"] not in old_devices] == ["node3"]
    assert (mount.remount() / "file").read_bytes() == DATA


def test_up_refuses_what_would_harm_an_existing_cluster(small):
    directory = small.directory
    assert "made with --size 8 GiB" in refused("up", directory, "--nodes", 6, "--size", "9G")
    assert "made with --listen 127.0.0.1" in refused("up", directory, "--listen", "127.0.0.2")
    redfs("up", directory, "--size", "8192 mb")
    assert "already running" in refused("store", directory / "node1/config.toml")
    small.down()

    assert stat.S_IMODE(small.key.stat().st_mode) == 0o600
    aside = small.key.rename(small.home / "aside")
    assert "Restore it" in refused("up", directory)
    assert not small.key.exists()
    aside.rename(small.key)

    aside = (directory / "meta").rename(aside)
    assert "metadata" in refused("up", directory)
    assert not (directory / "meta").exists()
    aside.rename(directory / "meta")

    shutil.rmtree(directory / "node2")
    (directory / "node2").mkdir()
    foreign = directory / "node2/photo"
    foreign.write_bytes(DATA * 70)
    assert "holds other data (photo)" in refused("up", directory)
    foreign = foreign.rename(directory / "node2/device")
    assert str(foreign) in refused("up", directory)
    assert foreign.read_bytes() == DATA * 70


def test_up_shows_why_a_server_did_not_start(small):
    small.down()
    host, port = metadata_address(small).split(":")
    with socket.create_server((host, int(port))):
        assert "Address already in use" in refused("up", small.directory)

    config = small.directory / "node2/config.toml"
    config.write_text("\nmemroy = '1G'\n" + config.read_text())
    message = refused("up", small.directory)
    assert message.count(f"{config}:2: unknown key 'memroy'") == 1


def test_up_reports_a_server_that_hangs_and_down_ends_it(small):
    os.kill(small.pid("node2"), signal.SIGSTOP)
    assert "node2 is running but does not serve" in refused("up", small.directory)
    small.down()
    assert not any(pids(small).values())


def test_status_is_frank_about_protection(cluster):
    text = redfs("status", cluster.config).stdout
    for fact in ("4+2", "6 of 6 devices up", "one copy", "share one machine and its disk"):
        assert fact in text
    cluster.kill("node4")
    problems = wait_until(lambda: cluster.status()["problems"], "the death to be noticed")
    assert "node4" in problems[0] and "3+2" in problems[1]


def test_a_mount_that_cannot_work_says_why(shared_cluster, shared_mount, scratch):
    config, address = shared_cluster.config, metadata_address(shared_cluster)
    point = scratch / "mnt"
    assert "mkdir" in refused("mount", config, point)
    point.mkdir()
    assert "not a directory" in refused("mount", config, config)
    assert "already mounted" in refused("mount", config, shared_mount)
    assert "hide the cluster" in refused("mount", config, shared_cluster.directory)
    assert "does not exist" in refused("mount", scratch / "cluster.toml", point)
    assert "'fast'" in refused("mount", config, point, "-o", "ro,fast")
    assert "128 MiB" in refused("mount", config, point, "-o", "memory=1M")
    assert "/nowhere" in refused("mount", config, point, "-o", "subdir=/nowhere")
    assert "No such file" in refused("mount", config, point, "-o", f"log={scratch}/no/log")
    assert "seccomp" in refused("mount", config, point, preexec_fn=block_io_uring)

    key = scratch / "key"
    assert "keyfile=" in refused("mount", address, point)
    assert f"{key}: No such file" in refused("mount", address, point, "-o", f"keyfile={key}")
    key.write_text("hello")
    assert "not a cluster key" in refused("mount", address, point, "-o", f"keyfile={key}")
    key.write_text("ab" * 32)
    assert "not this cluster's" in refused("mount", address, point, "-o", f"keyfile={key}")
    assert not mounts_under(scratch)


def test_a_mount_by_address_takes_options(shared_cluster, folder, scratch):
    (folder / "file").write_bytes(DATA)
    address = metadata_address(shared_cluster)
    redfs("mount", f"{address},{address}", scratch, "-o", f"keyfile={shared_cluster.key},ro",
          "-o", f"subdir=/{folder.name},memory=256M,threads=2,io_timeout=1min,noexec")
    assert (scratch / "file").read_bytes() == DATA
    flags = os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
    assert os.statvfs(scratch).f_flag & flags == flags
    daemon = redfs_json("stats", scratch)["pid"]
    await_exit(daemon, signal.SIGTERM)
    assert not mounts_under(scratch)


def test_a_mount_may_follow_an_unmount_at_once(shared_cluster):
    mount = shared_cluster.mount()
    for number in range(5):
        (mount / "again").write_bytes(DATA[number:])
        mount.unmount(wait=False)
        assert (mount.mount() / "again").read_bytes() == DATA[number:]


def test_sigterm_commits_open_files_before_it_unmounts(shared_cluster, folder, scratch):
    command = [REDFS, "mount", "-f", shared_cluster.config, scratch]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        assert any("mounted" in line for line in daemon.stderr)
        descriptor = os.open(scratch / folder.name / "open", os.O_WRONLY | os.O_CREAT)
        assert os.write(descriptor, DATA) == len(DATA)
        daemon.terminate()
        assert daemon.wait() == 0, daemon.stderr.read()
    with pytest.raises(OSError):
        os.close(descriptor)
    assert not mounts_under(scratch)
    assert (folder / "open").read_bytes() == DATA


def test_layout_and_stats_print_text_and_json(shared_mount, folder, scratch):
    (folder / "tiny").write_bytes(b"tiny")
    (folder / "file").write_bytes(DATA)
    assert "Inline  4 B" in redfs("layout", folder / "tiny").stdout
    assert "4+2" in redfs("layout", folder / "file").stdout
    layout = redfs_json("layout", folder / "file")
    assert sum(extent["length"] for extent in layout["extents"]) == layout["size"] == len(DATA)
    assert len({shard["node"] for shard in layout["groups"][0]["shards"]}) == 6
    assert 1.5 <= layout["stored_bytes"] / len(DATA) < 2

    assert str(shared_mount.pid) in redfs("stats", folder).stdout
    assert any(shared_mount.counters().values())
    assert "regular file" in refused("layout", folder)
    assert "RedFS" in refused("layout", REDFS)
    assert "RedFS" in refused("stats", scratch)


@needs_root
def test_mount_8_finds_the_helper_and_reads_fstab(shared_cluster, folder, scratch):
    for name in ("sbin", "mnt"):
        (scratch / name).mkdir()
    for helper in ("mount.redfuse", "mount.fuse.redfuse"):
        (scratch / "sbin" / helper).symlink_to(REDFS)
    (scratch / "fstab").write_text(
        f"{shared_cluster.config} {scratch}/mnt redfuse "
        f"defaults,_netdev,nofail,x-systemd.automount,noatime,subdir={folder.name} 0 0\n")
    result = in_private_mounts("""
        mount --bind "$1/sbin" /sbin
        trap 'umount -ql "$1/mnt" || true' EXIT
        mount -t redfuse -o bogus "$2" "$1/mnt" || echo "refused $?"
        mount -t redfuse -sfnv -o bogus "$2" "$1/mnt" >/dev/null
        mount -t fuse.redfuse -o ro "$2" "$1/mnt"
        mount -o remount,rw "$1/mnt" || echo "refused $?"
        findmnt -nro FSTYPE,VFS-OPTIONS "$1/mnt"
        umount "$1/mnt"
        mount -a -T "$1/fstab"
        mount -a -T "$1/fstab"
        echo hello > "$1/mnt/greeting"
        """, scratch, shared_cluster.config)
    assert result.stdout.startswith("refused 32\nrefused 32\nfuse.redfuse ro,nosuid,nodev")
    assert "unmount, then mount" in result.stderr
    assert (folder / "greeting").read_text() == "hello\n"


@needs_root
def test_a_missing_fuse_device_is_explained(shared_cluster, scratch):
    result = in_private_mounts('mount -t tmpfs none /dev; "$0" mount "$1" "$2"',
                               shared_cluster.config, scratch, check=False)
    assert "/dev/fuse" in result.stderr and "modprobe" in result.stderr


@needs_root
def test_an_ordinary_user_runs_and_mounts_a_cluster(scratch):
    home = scratch / "home"
    (home / "mnt").mkdir(parents=True)
    (scratch / "dev").mkdir()
    shutil.copy(REDFS, scratch)  # The checkout may be closed to other users.
    for path in (home, home / "mnt"):
        os.chown(path, NOBODY, NOBODY)
    result = in_private_mounts("""
        mount -t tmpfs none "$1/dev"
        mknod -m 666 "$1/dev/fuse" c 10 229
        mount --bind "$1/dev/fuse" /dev/fuse
        cd "$1/home"
        setpriv --reuid="$2" --regid="$2" --clear-groups sh -ec '
            ../redfs up cluster --nodes 3
            ../redfs mount cluster mnt
            echo "written by a user" > mnt/file
            fusermount3 -u mnt
            ../redfs mount cluster mnt
            cat mnt/file
            fusermount3 -u mnt
            ../redfs down cluster'
        """, scratch, NOBODY)
    assert "written by a user" in result.stdout
    assert f"belongs to user {NOBODY}" in refused("up", home / "cluster")
