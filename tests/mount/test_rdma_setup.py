"""Asking for RDMA where there is none. What needs a device is in guest_rdma.py."""

from pathlib import Path

import pytest

from cluster import redfs

no_device = pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")),
                               reason="this host has an RDMA device")


def refusal(*arguments):
    result = redfs(*arguments, check=False)
    assert result.returncode != 0
    return result.stderr


@no_device
def test_up_names_the_remedy_and_makes_nothing(scratch):
    said = refusal("up", scratch / "c", "--transport", "RDMA", "--listen", "127.0.0.1")
    assert "no usable RDMA device" in said and "modprobe rdma_ucm" in said
    assert "write tcp or rdma" in refusal("up", scratch / "c", "--transport", "roce")
    assert not (scratch / "c").exists()


@no_device
def test_a_mount_and_a_node_refuse_to_start(make_cluster, scratch):
    cluster = make_cluster(nodes=3)
    assert {device["transport"] for device in cluster.status()["devices"]} == {"tcp"}
    said = refusal("mount", cluster.config, scratch, "-o", "transport=rdma")
    assert "no usable RDMA device" in said

    # The cluster file gives the default, and the option overrides it.
    cluster.config.write_text(cluster.config.read_text().replace('"tcp"', '"rdma"'))
    assert "no usable RDMA device" in refusal("mount", cluster.config, scratch)
    (cluster.mount("transport=tcp") / "file").write_text("text")

    cluster.kill("node1")
    config = cluster.directory / "node1" / "config.toml"
    assert "no usable RDMA device" in refusal("store", config)
    config.write_text('rdma_listen = "127.0.0.1:7000"\n' + config.read_text())
    assert "without a port" in refusal("store", config)
