"""Gives the nodes of a one-machine cluster other devices and settings."""

import contextlib
import json
import signal

from cluster import await_exit, run, wait_until


def equip(cluster, nodes):
    """Restarts nodes with other devices: {"node1": (settings, [{"path": ...}, ...])}."""
    def lines(keys):
        return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in keys.items())

    for node, (settings, devices) in nodes.items():
        config = cluster.directory / node / "config.toml"
        head = config.read_text().partition("[[device]]")[0]
        tables = "".join(f"[[device]]\n{lines(device)}" for device in devices)
        config.write_text(head + lines(settings) + tables)
        if pid := cluster.pid(node):
            await_exit(pid, signal.SIGTERM)
    cluster.up()


def devices_of(cluster, node):
    return [device for device in cluster.status()["devices"] if device["node"] == node]


def await_shards(cluster, node):
    """Waits until each of the node's devices says that it holds some."""
    wait_until(lambda: all(device["shards"] for device in devices_of(cluster, node)),
               f"shards on every device of {node}")


@contextlib.contextmanager
def loop_device(backing, size):
    with open(backing, "wb") as file:
        file.truncate(size)
    path = run("losetup", "--find", "--show", backing).stdout.strip()
    try:
        yield path
    finally:
        run("losetup", "--detach", path)  # It goes when its last user does.
