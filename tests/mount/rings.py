"""What the tests of USRBIO share: the Python packages, installed as a user would, and probes."""

import contextlib
import functools
import importlib
import os
import select
import subprocess
import sys
import textwrap
from pathlib import Path

from cluster import ROOT, run, wait_until
from conftest import RUN

MIB = 1 << 20


def install_for(python, target, environment, source=ROOT / "usrbio/python"):
    """Builds the packages for an interpreter, into the folder `target`."""
    # Optimising the bindings would take longer than all of these tests.
    settings = {"CFLAGS": "-O0", "CXXFLAGS": "-O0", "PATH": "/usr/lib/ccache:" + os.environ["PATH"]}
    run(python, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--target", target,
        source, env=environment | settings)


@functools.cache
def _install(config):
    if "SOFTROCE_ADDR" in os.environ:
        return  # guest.py has done it.
    target = config.stash[RUN].new_directory()
    install_for(sys.executable, target, os.environ)
    sys.path.insert(0, str(target))
    os.environ["PYTHONPATH"] = str(target)


def installed(config, name="redfs"):
    """Imports one of the packages. Child processes can import them from then on."""
    _install(config)
    return importlib.import_module(name)


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


@contextlib.contextmanager
def job(code, *arguments):
    """Runs Python code until the block ends, then kills it. The block starts once it prints."""
    with subprocess.Popen(python_command(code, *arguments), stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            assert next_line(process)
            yield process
        finally:
            process.kill()


def next_line(process):
    assert select.select([process.stdout], [], [], 60)[0], "the job printed nothing"
    return process.stdout.readline().decode().strip()


def shared_mappings(mount):
    """How many rings and buffers the daemon has mapped."""
    lines = Path(f"/proc/{mount.pid}/maps").read_text().splitlines()
    return sum("/memfd:redfs-" in line or "/dev/shm/" in line for line in lines)


def await_no_mappings(mount):
    wait_until(lambda: shared_mappings(mount) == 0, "the daemon to unmap everything")


@contextlib.contextmanager
def counting(mount):
    """Yields a dict that holds, after the block, how much each counter grew."""
    growth = {}
    before = mount.counters()
    yield growth
    growth.update({name: value - before[name] for name, value in mount.counters().items()})
