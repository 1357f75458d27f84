"""redfs init and join, and clusters of more than one machine."""

import json
import stat
import tomllib

import pytest

from cluster import REDFS, SANITIZER_REPORT, redfs, wait_until
from helpers import KIB, needs_root
from hosts import two_hosts

NAME = "a-telling-file-name"
BYTES = b"the file's own bytes "


def refusal(*arguments, run=redfs):
    result = run(*arguments, check=False)
    assert result.returncode == 1, result
    return result.stderr


@pytest.fixture
def config(scratch):
    """The folder of a cluster whose metadata server is on loopback, and not running."""
    redfs("init", scratch / "etc", "--metadata", "127.0.0.1:1")
    return scratch / "etc"


def test_init_takes_names_and_addresses_and_replaces_nothing(scratch):
    output = redfs("init", scratch, "--metadata", "meta1, 10.0.0.2:7,fd00::3,[fd00::4]:8").stdout
    assert tomllib.loads((scratch / "cluster.toml").read_text())["metadata"] == [
        "meta1:7400", "10.0.0.2:7", "[fd00::3]:7400", "[fd00::4]:8"]
    key = (scratch / "cluster.key").read_text()
    assert stat.S_IMODE((scratch / "cluster.key").stat().st_mode) == 0o600
    assert key.strip() not in output
    assert "left alone" in refusal("init", scratch, "--metadata", "other")
    assert (scratch / "cluster.key").read_text() == key


@pytest.mark.parametrize("servers, message", [
    ("a,a:7400", "twice"), ("0.0.0.0", "machine's"), ("a:0", "port"),
    ("a:99999", "not an address")])
def test_init_makes_nothing_of_bad_servers(scratch, servers, message):
    assert message in refusal("init", scratch / "etc", "--metadata", servers)
    assert not (scratch / "etc").exists()


def test_join_quotes_its_values_and_never_replaces_a_file(config, scratch):
    device = scratch / 'a "disk" \\ é'
    join = ["join", "store", config, "--state", scratch / "state", "--size", "1 GiB"]
    for _ in range(2):
        redfs(*join, device, "--name", 'x"y')
    written = (config / "store.toml").read_text()
    assert tomllib.loads(written)["device"] == [{"path": str(device), "size": "1 GiB"}]
    assert tomllib.loads(written)["name"] == 'x"y'
    assert "left alone" in refusal(*join, scratch / "other")
    assert (config / "store.toml").read_text() == written


def test_join_leaves_nothing_of_bad_input(config, scratch):
    join = ["join", "store", config, "--state", scratch / "state"]
    disk = scratch / "disk"
    assert "--size" in refusal(*join, disk)
    assert "does not exist" in refusal(*join, "/dev/no-such-disk", "--size=1G")
    assert "twice" in refusal(*join, disk, f"{scratch}/./disk", "--size=1G")
    assert "--metrics" in refusal(*join, disk, "--size=1G", "--metrics=a:b")
    assert "name: it is empty" in refusal(*join, disk, "--size=1G", "--name", "")
    assert "redfs init" in refusal("join", "meta", scratch)
    assert sorted(path.name for path in scratch.rglob("*")) == [
        "cluster.key", "cluster.toml", "etc"]


def test_several_metadata_servers_need_a_database(scratch):
    redfs("init", scratch, "--metadata", "127.0.0.1:1,127.0.0.1:2")
    join = ["join", "meta", scratch, "--listen", "127.0.0.1:1", "--state", scratch / "state"]
    assert "--database" in refusal(*join)
    assert not (scratch / "meta.toml").exists()
    redfs(*join, "--database", "postgresql:///a")


def test_a_secret_in_the_wrong_place_is_refused_and_not_repeated(config):
    for url in ("postgresql://redfs:hunter2@localhost/a", "postgresql:///a?password=hunter2",
                "postgresql:///a?sslpassword=hunter2"):
        message = refusal("join", "meta", config, "--database", url)
        assert "passfile" in message and "hunter2" not in message
    key = (config / "cluster.key").read_text().strip()
    file = config / "cluster.toml"
    file.write_text(file.read_text().replace("cluster.key", key))
    for message in (refusal("status", config), refusal("status", config / "cluster.key")):
        assert "cluster." in message and key[:16] not in message


def start_cluster(host, scratch, encrypt):
    """A metadata server and three nodes on `host`. Returns the cluster's folder."""
    config = scratch / "etc"
    host.run(REDFS, "init", config, "--metadata", "alpha")
    if not encrypt:
        with open(config / "cluster.toml", "a") as file:
            file.write("encrypt = false\n")
    host.run(REDFS, "join", "meta", config, "--state", scratch / "meta")
    host.start(REDFS, "meta", config / "meta.toml", log=scratch / "log")
    for number in range(3):
        folder = scratch / f"node{number}"
        host.run("cp", "-r", config, folder)
        own = [f"--name=node{number}", f"--domain=rack{number}", f"--listen=alpha:750{number}",
               "--metrics=off"] if number else []
        host.run(REDFS, "join", "store", folder, folder / "disk", "--size=1G",
                 "--state", folder / "state", *own)
        host.start(REDFS, "store", folder / "store.toml", log=scratch / "log")
    return config


def await_status(host, config):
    def whole():
        result = host.run(REDFS, "status", config, "--json", check=False)
        status = json.loads(result.stdout) if result.returncode == 0 else {"devices": []}
        return sum(device["up"] for device in status["devices"]) == 3 and status

    return wait_until(whole, "three nodes")


def capture_traffic(host, config, scratch):
    """What crosses the cable while `host` writes files, and another mount there reads them."""
    capture, log = scratch / "capture", scratch / "tcpdump.log"
    host.start("tcpdump", "-i", "eth0", "-Z", "root", "-B", "65536", "-U", "--immediate-mode",
               "-w", capture, log=log)
    wait_until(lambda: "listening" in log.read_text(), "tcpdump")
    source = scratch / "source"
    source.mkdir()
    (source / NAME).write_bytes(BYTES * 16 * KIB)
    (source / "inline").write_bytes(BYTES)
    for name in ("writer", "reader"):
        (scratch / name).mkdir()
        host.run(REDFS, "mount", config, scratch / name, "-o", f"log={scratch}/log")
    host.run("cp", "-r", source, scratch / "writer")
    host.run("diff", "-r", source, scratch / "reader/source")
    for name in ("writer", "reader"):
        host.run("umount", scratch / name)
    # The capture is whole once it holds something that was sent after all that.
    host.run("bash", "-c", "echo the last packet >/dev/udp/alpha/9")
    wait_until(lambda: b"the last packet" in capture.read_bytes(), "the capture")
    return capture.read_bytes()


@needs_root
def test_hosts_join_by_name_over_ipv6_and_a_capture_shows_nothing(scratch):
    with two_hosts(scratch) as (alpha, beta):
        config = start_cluster(alpha, scratch, encrypt=True)
        status = await_status(beta, config)
        assert {(device["node"], device["failure_domain"], device["address"])
                for device in status["devices"]} == {
            ("alpha", "alpha", "alpha:7401"), ("node1", "rack1", "alpha:7501"),
            ("node2", "rack2", "alpha:7502")}
        assert any("alpha, rack1, rack2 share a disk" in note for note in status["notes"])

        join = [REDFS, "join", "store", config, scratch / "disk", "--size=1G", "--state", scratch]
        assert "already called" in refusal(*join, "--name=node1", run=beta.run)
        assert "/etc/hosts" in refusal(*join, "--listen=trap", run=beta.run)
        assert "not an address of this machine" in refusal(*join, "--listen=alpha", run=beta.run)
        assert "--listen" in refusal(REDFS, "join", "meta", config, run=beta.run)

        for port in (9740, 9741):  # Metrics are on loopback alone.
            alpha.run("bash", "-c", f": </dev/tcp/127.0.0.1/{port}")
            assert "refused" in refusal("bash", "-c", f": </dev/tcp/alpha/{port}", run=beta.run)

        traffic = capture_traffic(beta, config, scratch)
        key = (config / "cluster.key").read_text().strip()
        assert len(traffic) > 3 * len(BYTES) * 16 * KIB
        for secret in (NAME.encode(), BYTES, key.encode(), bytes.fromhex(key)):
            assert secret not in traffic
        shown = (scratch / "log").read_text() + json.dumps(status) + alpha.run(
            "sh", "-c", "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ", check=False).stdout
        assert "store.toml" in shown and key not in shown
        assert not SANITIZER_REPORT.search(shown)


@needs_root
def test_the_same_capture_shows_everything_once_encryption_is_off(scratch):
    with two_hosts(scratch) as (alpha, beta):
        config = start_cluster(alpha, scratch, encrypt=False)
        await_status(beta, config)
        traffic = capture_traffic(beta, config, scratch)
    assert NAME.encode() in traffic and BYTES in traffic
