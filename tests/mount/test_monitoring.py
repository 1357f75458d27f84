"""Metrics, health checks, the dashboard, the alert rules and redfs top."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from cluster import REDFS, ROOT, redfs, redfs_json, run, wait_until
from helpers import KIB, MIB, data, needs_root, opened
from rings import installed

ALERTS = ROOT / "packaging/alerts.yml"
PANELS = json.loads((ROOT / "packaging/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
METRIC_NAME = re.compile(r"\b(?:redfs|process)_[a-z_]+")
USER = 4321


def port_of(cluster, server):
    host, port = (cluster.directory / server / "metrics").read_text().split(":")
    assert host == "127.0.0.1"
    return int(port)


def port_of_mount(mount):
    return redfs_json("stats", mount)["gauges"]["metrics_port"]


def ports_of(mount):
    return [port_of(mount.cluster, "meta"), port_of(mount.cluster, "node1"), port_of_mount(mount)]


def fetch(port, path, method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as web:
        web.request(method, path)
        response = web.getresponse()
        return response.status, response.read().decode()


def samples(port):
    status, text = fetch(port, "/metrics")
    assert status == 200
    pairs = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    assert len(dict(pairs)) == len(pairs), "a series is there twice"
    return {series: float(value) for series, value in pairs}


def test_metrics_count_the_work_and_name_no_file(shared_mount, folder):
    meta, node, mount = ports = ports_of(shared_mount)
    before = samples(mount)
    (folder / "telling-name").write_bytes(b"telling bytes" * 100_000)
    assert len((folder / "telling-name").read_bytes()) == 1_300_000
    after = samples(mount)
    assert after["redfs_fuse_written_bytes_total"] - before["redfs_fuse_written_bytes_total"] == (
        1_300_000)
    buckets = [value for series, value in after.items() if "fuse_write_seconds_bucket" in series]
    assert buckets == sorted(buckets) and buckets[0] == 0
    assert buckets[-1] == after["redfs_fuse_write_seconds_count"] > 0
    assert samples(node)["redfs_store_append_seconds_count"] > 0
    assert samples(meta)["redfs_meta_request_seconds_count"] > 0
    assert samples(meta)["redfs_cluster_failure_domains_up"] == 6
    for port in ports:
        assert fetch(port, "/health") == (200, "OK\n")
        text = fetch(port, "/metrics")[1]
        assert "telling" not in text and folder.name not in text


def test_every_metric_that_is_named_exists(shared_mount):
    served = {series.split("{")[0] for port in ports_of(shared_mount) for series in samples(port)}
    for text in (ALERTS.read_text(), " ".join(QUERIES), (ROOT / "docs/monitoring.md").read_text()):
        named = set(METRIC_NAME.findall(text))
        assert named and not {name for name in named if not {name, name + "_count"} & served}


def test_the_endpoint_serves_nothing_else_and_drops_bad_requests(shared_cluster):
    port = port_of(shared_cluster, "node1")
    for path in ("/", "/config.toml", "/../cluster.key"):
        assert fetch(port, path)[0] == 404
    assert fetch(port, "/metrics", "PUT")[0] == 405
    for request in (b"", b"GET /metrics HTTP/1.1\r\n", b"GET /" + b"a" * 64 * KIB):
        with socket.create_connection(("127.0.0.1", port), timeout=30) as peer:
            with contextlib.suppress(ConnectionError):
                peer.sendall(request)
                assert b"redfs_" not in peer.makefile("rb").read()
    assert fetch(port, "/health")[0] == 200


def test_health_and_device_metrics_follow_faults(make_cluster):
    cluster = make_cluster(nodes=3)
    mount = cluster.mount()
    meta, *others = ports_of(mount)
    (mount / "file").write_bytes(data(MIB))
    assert samples(meta)["redfs_cluster_degraded_groups"] == 0
    cluster.kill("node2")
    wait_until(lambda: samples(meta)["redfs_cluster_degraded_groups"] > 0, "a degraded group")
    wait_until(lambda: any(value == 0 for series, value in samples(meta).items()
                           if re.match(r'redfs_device_up.*node="node2"', series)), "node2 down")
    cluster.kill("meta")
    for port in others:
        wait_until(lambda: fetch(port, "/health")[0] == 503, "ill health")
        assert "metadata server" in fetch(port, "/health")[1]
    cluster.up()
    for port in others:
        wait_until(lambda: fetch(port, "/health")[0] == 200, "good health")


def test_the_endpoint_can_be_off_and_a_taken_port_is_explained(shared_cluster, scratch):
    assert port_of_mount(shared_cluster.mount("metrics=off")) == 0
    taken = port_of(shared_cluster, "meta")
    result = redfs("mount", shared_cluster.config, scratch, "-o", f"metrics={taken}", check=False)
    assert f"cannot serve metrics on 127.0.0.1:{taken}: Address already in use" in result.stderr


@pytest.fixture(scope="module")
def promtool():
    """Unpacked, because installing Debian's package would start a server."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "redfs/prometheus"
    program = shutil.which("promtool") or cache / "usr/bin/promtool"
    if not os.path.exists(program):
        cache.mkdir(parents=True, exist_ok=True)
        run("apt-get", "download", "prometheus", cwd=cache)
        run("dpkg-deb", "--extract", max(cache.glob("*.deb")), cache)
    return program


@pytest.mark.full
def test_prometheus_accepts_the_metrics_the_rules_and_the_queries(promtool, shared_mount, scratch):
    for port in ports_of(shared_mount):
        result = run(promtool, "check", "metrics", input=fetch(port, "/metrics")[1], check=False)
        assert not [line for line in result.stderr.splitlines() if "no help text" not in line]
    rules = [{"record": f"query{number}", "expr": query.replace("$__rate_interval", "1m")}
             for number, query in enumerate(QUERIES)]
    (scratch / "queries.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    run(promtool, "check", "rules", ALERTS, scratch / "queries.yml")
    run(promtool, "test", "rules", Path(__file__).with_name("alerts_test.yml"))


@contextlib.contextmanager
def repeating(action):
    """Repeats the action on a thread until the block ends."""
    done = threading.Event()

    def repeat():
        while not done.wait(0.01):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def top(path):
    return redfs_json("top", path, "--interval", "200ms")


def await_frame(path, wanted):
    return wait_until(lambda: wanted(frame := top(path)) and frame, "top to show the load")


def test_top_shows_the_busiest_files_and_their_process(shared_mount, folder):
    (folder / "sub").mkdir()

    def load():  # The files are closed, and named all the same.
        (folder / "sub/large").write_bytes(data(256 * KIB))
        (folder / "sm\x1b[2Jall\n").write_bytes(b"x")

    with repeating(load):
        frame = await_frame(folder, lambda frame: [file.get("path") for file in frame["files"]] == [
            "sub/large", "sm\\x1b[2Jall\\x0a"] and frame["requests"]["write"]["count"])
        text = wait_until(lambda: "all\\x0a" in (
            text := redfs("top", shared_mount, "-d", "0.2").stdout) and text, "the text")
    [process] = frame["processes"]
    assert process["pid"] == os.getpid()
    assert process["written_bytes"] == sum(file["written_bytes"] for file in frame["files"])
    assert process["written_bytes"] == frame["requests"]["write"]["bytes"]
    assert 0 < frame["requests"]["write"]["mean_seconds"] and "hits" in frame["caches"]["metadata"]
    assert f"{folder.name}/sm" in text and "\x1b" not in text and "Cache hits" in text
    assert top(folder)["files"] == []
    assert "not on a RedFS mount" in redfs("top", ROOT, check=False).stderr


def test_top_shows_rings(pytestconfig, folder):
    (folder / "sample").write_bytes(data(MIB))
    ring = installed(pytestconfig).Ring(folder)
    with repeating(lambda: ring.read_files([folder / "sample"])):
        frame = await_frame(folder, lambda frame: frame["files"])
    assert frame["files"][0]["path"] == "sample" and frame["processes"][0]["pid"] == os.getpid()
    assert frame["files"][0]["read_bytes"] == frame["requests"]["ring read"]["bytes"] > 0
    assert frame["requests"]["read"]["bytes"] == 0


@needs_root
def test_top_shows_a_user_no_name_that_they_may_not_list(folder):
    (folder / "private").mkdir(0o700)
    (folder / "own").touch()
    os.chown(folder / "own", USER, USER)
    # With the trap, the shell outlives its `sleep`, which would keep the mount busy.
    writes = "trap exit TERM; while :; do echo >own; echo >&0; sleep 0.01; done"
    # The user is handed a file whose folder is closed to them.
    with opened(folder / "private/handed-over", os.O_WRONLY | os.O_CREAT) as handed, \
            opened(REDFS) as program, \
            repeating(lambda: (folder / "roots-own").write_bytes(b"x")), \
            subprocess.Popen(["sh", "-c", writes], cwd=folder, stdin=handed, user=USER) as job:
        def look():
            return run(f"/proc/self/fd/{program}", "top", folder, "-d", "0.2", "--json",
                       pass_fds=[program], user=USER, group=USER, extra_groups=[]).stdout

        try:
            await_frame(folder, lambda frame: {file.get("path") for file in frame["files"]} == {
                "own", "private/handed-over", "roots-own"})
            seen = wait_until(lambda: len((frame := json.loads(look()))["files"]) > 1 and frame)
        finally:
            job.terminate()
    assert sorted(file.get("path", "") for file in seen["files"]) == ["", "own"]
    assert {process["uid"] for process in seen["processes"]} == {USER}
