"""Training workloads on RedFS, four other file systems and the local disk. Needs root.

scripts/peer runs the others, and scripts/fsbench the workloads.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peer_report
from benchmark_common import (GIB, REDFS, ROOT, build_python_package, daemon_of, new_cluster,
                              peak_mib, positive, progress, require_space, run, shell_function)

PEER = ROOT / "scripts/peer"
PEERS = ["gluster", "ceph", "moosefs", "seaweedfs"]
STREAMS = "checkpoint-write,checkpoint-write-4,checkpoint-read,checkpoint-read-4"
ENCRYPTED = "checkpoint-write,checkpoint-read,random-4k,small-read"
TENFOLD = ("checkpoint-write,checkpoint-read,small-create,small-read,empty-create,cold-stat,"
           "open-files-write,open-files-read")
ROWS = {"disk": None, "tmpfs": STREAMS, "encrypted": ENCRYPTED, "tenfold": TENFOLD}
PLACES = list(ROWS)
SERVER, CLIENT = "198.19.0.1", "198.19.0.2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--peers-places", nargs="+", choices=PLACES, default=PLACES,
                        help="default: all")
    parser.add_argument("--peers-rows", metavar="a,b", help="only these workloads")
    parser.add_argument("--peers-scale", type=positive, default=1, metavar="F",
                        help="multiplies sizes and times")
    parser.add_argument("--peers-chart", type=Path, metavar="FILE", help="draw the ratios, as SVG")


@contextlib.contextmanager
def _peer(name: str, folder: Path) -> Iterator[list[Path]]:
    progress(run(PEER, "up", name, folder / name).strip())
    try:
        yield [folder / name / "mnt", folder / name / "mnt2"]
    finally:
        run(PEER, "down", name, folder / name)


@contextlib.contextmanager
def _mounted(config: Path, path: Path, *prefix: str) -> Iterator[Path]:
    path.mkdir()
    run(*prefix, REDFS, "mount", config, path)
    try:
        yield path
    finally:
        run("fusermount3", "-uz", path)


@contextlib.contextmanager
def _between_hosts(folder: Path) -> Iterator[Path]:
    """A mount in a network namespace of its own, whose traffic is therefore encrypted."""
    with contextlib.ExitStack() as stack:
        for side in ("server", "client"):
            (folder / side).touch()
            run("unshare", f"--net={folder / side}", "ip", "link", "set", "lo", "up")
            stack.callback(run, "umount", folder / side)
        server, client = (["nsenter", f"--net={folder / side}"] for side in ("server", "client"))
        run(*server, "ip", "link", "add", "wire", "mtu", "9000", "type", "veth", "peer", "name",
            "wire", "mtu", "9000", "netns", folder / "client")
        for inside, address in (server, SERVER), (client, CLIENT):
            run(*inside, "ip", "address", "add", f"{address}/24", "dev", "wire")
            run(*inside, "ip", "link", "set", "wire", "up")
        run(*server, REDFS, "up", folder / "far", "--listen", SERVER)
        stack.callback(run, *server, REDFS, "down", folder / "far", "--force")
        yield stack.enter_context(_mounted(folder / "far/cluster.toml", folder / "mnt", *client))


def _compare(place: str, folder: Path, command: list[str], peers: list[str]) -> Any:
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(new_cluster(folder))
        second = stack.enter_context(_mounted(cluster.folder / "cluster.toml", folder / "second"))
        mounts = {"redfs": [cluster.path, second]}
        if place == "encrypted":
            mounts["encrypted"] = [stack.enter_context(_between_hosts(folder))]
        elif place == "tenfold":
            command = [*command, "--tenfold"]
        else:
            mounts |= {name: stack.enter_context(_peer(name, folder)) for name in peers}
            (folder / "local").mkdir()
            mounts["local"] = [folder / "local"]
        for label, paths in mounts.items():
            command = [*command, "--on", label, *map(str, paths)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as fsbench:
            stack.callback(fsbench.terminate)
            output = fsbench.communicate()[0]
        if fsbench.returncode != 0:
            sys.exit("scripts/fsbench.py failed")
        peak = max(peak_mib(daemon_of(path)) for path in mounts["redfs"])
        return json.loads(output) | {"daemon_peak_mib": peak}


def measure(scratch: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    if os.geteuid() != 0:
        sys.exit("the peers need root; see --only")
    require_space(scratch, 16 * GIB * arguments.peers_scale)
    shell_function("install_packages", "python", "peers")
    python = Path(shell_function("install_pytorch").strip()) / "bin/python"
    if not python.exists():
        sys.exit("the workloads need PyTorch: install micromamba, or set REDFS_PYTORCH")
    installed = [line.split()[:2] for line in run(PEER, "list").splitlines()]
    for name in arguments.peers:
        if [name, "installed"] not in installed:
            progress(f"peers: installing {name}")
            run(PEER, "install", name)
    site = build_python_package(python, scratch)

    results = {}
    for place in arguments.peers_places:
        rows = arguments.peers_rows or ROWS[place]
        command = ["env", f"PYTHONPATH={site}", str(python), str(ROOT / "scripts/fsbench.py"),
                   f"--runs={arguments.runs}", f"--scale={arguments.peers_scale}",
                   *([f"--only={rows}"] if rows else [])]
        parent = arguments.tmpfs if place == "tmpfs" else scratch
        with tempfile.TemporaryDirectory(prefix="", dir=parent) as folder:
            results[place] = _compare(place, Path(folder), command, arguments.peers)
    if arguments.peers_chart and arguments.peers and "disk" in results:
        peer_report.draw(results["disk"], arguments.peers_chart)
    return results


def report(results: dict[str, Any]) -> None:
    for place, figures in results.items():
        print(f"\n{place}: seed {figures['seed']}, scale {figures['scale']:g}; "
              f"the daemon's peak memory was {figures['daemon_peak_mib']:.0f} MiB\n")
        print(peer_report.table(place, figures))
