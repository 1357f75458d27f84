"""A directory's policy chooses the code and the devices of the files that are made in it."""

import errno
import os
import signal

import pytest

from cluster import await_exit, redfs, redfs_json
from helpers import MIB, as_user, data, errno_of, needs_root, same

XATTR = "system.redfs.policy"
DEFAULT = {"k": 0, "m": 0, "class": "", "lifetime_seconds": 0}


def set_class(cluster, node, name):
    config = cluster.directory / node / "config.toml"
    config.write_text(config.read_text().replace("[[device]]", f'[[device]]\nclass = "{name}"'))
    await_exit(cluster.pid(node), signal.SIGTERM)


def codes_and_nodes(mount, name):
    groups = mount.layout(name)["groups"]
    return ({(group["k"], group["m"]) for group in groups},
            {shard["node"] for group in groups for shard in group["shards"]})


def test_two_codes_and_a_device_class_in_one_cluster(make_cluster):
    cluster = make_cluster(nodes=11, size="1G")
    fast = cluster.nodes[3:9]
    for node in fast:
        set_class(cluster, node, "tlc")
    mount = cluster.up().mount()
    for name in ("wide", "fast"):
        (mount / name).mkdir()
    redfs("policy", mount / "wide", "--code", "8+3")
    redfs("policy", mount / "fast", "--class", "TLC", "--lifetime", "6h")
    (mount / "wide/below").mkdir()

    other = cluster.mount()
    names = ["plain", "wide/below/f", *(f"fast/{number}" for number in range(8))]
    for name in names:
        (other / name).write_bytes(data(3 * MIB + 5, name))
    (other / "wide/below/f").rename(other / "moved")
    with open(mount / "moved", "ab") as file:
        file.write(data(MIB))
    assert codes_and_nodes(mount, "moved") == ({(8, 3)}, set(cluster.nodes))
    assert codes_and_nodes(mount, "plain")[0] == {(4, 2)}
    for name in names[2:]:
        assert codes_and_nodes(mount, name) == ({(4, 2)}, set(fast))
    assert redfs_json("policy", other / "fast/0") == DEFAULT | {"class": "TLC",
                                                                "lifetime_seconds": 6 * 3600}

    cluster.kill(*cluster.nodes[:3])
    same((mount.remount() / "moved").read_bytes(), data(3 * MIB + 5, "wide/below/f") + data(MIB))


def test_a_policy_is_changed_in_parts_and_undone(folder):
    redfs("policy", folder, "--code", " 3 + 3 ")
    redfs("policy", folder, "--lifetime", "2d")
    assert redfs_json("policy", folder) == DEFAULT | {"k": 3, "m": 3, "lifetime_seconds": 172800}
    assert os.listxattr(folder) == []
    redfs("policy", folder, "--code", "Default", "--class", "any", "--lifetime", "unknown")
    assert redfs_json("policy", folder) == DEFAULT


@pytest.mark.parametrize("option, value, message", [
    ("--code", "8+3", "too few failure domains"),
    ("--code", "4+1", "from 2 to 4"),
    ("--code", "4", "K+M"),
    ("--class", "tape", "class tape"),
    ("--class", "a\nb", "printable"),
    ("--lifetime", "soon", "not a duration"),
])
def test_a_bad_policy_is_refused(folder, option, value, message):
    result = redfs("policy", folder, option, value, check=False)
    assert result.returncode == 1 and message in result.stderr
    assert redfs_json("policy", folder) == DEFAULT


def test_only_a_mount_has_policies(scratch):
    assert "not on a RedFS mount" in redfs("policy", scratch, check=False).stderr


@needs_root
def test_only_the_owner_sets_a_policy(folder):
    redfs("policy", folder, "--code", "2+2")
    value = os.getxattr(folder, XATTR)
    folder.chmod(0o777)
    assert as_user(1000, errno_of, os.setxattr, folder, XATTR, b"") == errno.EPERM
    assert os.getxattr(folder, XATTR) == value
    os.chown(folder, 1000, 1000)
    assert as_user(1000, errno_of, os.setxattr, folder, XATTR, b"\xff") == errno.EINVAL
    assert as_user(1000, errno_of, os.setxattr, folder, XATTR, b"") == 0
    assert redfs_json("policy", folder) == DEFAULT
