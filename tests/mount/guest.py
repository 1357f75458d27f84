"""Runs commands and tests in an emulated machine that has Soft-RoCE, NVMe and Debian's own kernel.

Files named guest_*.py hold tests that run only there; `scripts/test guest` runs them all in one
boot. As a program, this module runs any tests there: guest.py tests/mount/test_fio.py -k mmap
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import cluster
import rings

SOFTROCE_RUN = cluster.ROOT / "scripts" / "softroce-run"

# Marks a test that calls run(). Emulation is too slow to repeat it under the sanitizers.
boots = pytest.mark.skipif("sanitize" in cluster.BUILD.name, reason="runs on the optimised build")

# Clusters need O_DIRECT, which the guest's tmpfs refuses.
ON_DRIVE = """mkdir /run/drive && mkfs.ext4 -q -E nodiscard,assume_storage_prezeroed=1 \
"$SOFTROCE_NVME" && mount "$SOFTROCE_NVME" /run/drive && TMPDIR=/run/drive exec "$@" """


def run(*command, options=(), seconds=240):
    """Boots a guest for one command, which must succeed, and returns its captured text.

    `options` are those of scripts/softroce-run, such as "--nvme=ms=64,pi=1".
    """
    return cluster.run(SOFTROCE_RUN, "--timeout", seconds, *options, "--", *command)


def run_pytest(*arguments, seconds=900):
    """Boots a guest for one run of pytest, with $TMPDIR on its drive. Returns the exit status."""
    options = ["--nvme", "--nvme-size", "16G", "--timeout", str(seconds)]
    for name, _, value in (argument.partition("=") for argument in arguments):
        if name == "--junitxml":
            options += ["--share", Path(value).parent]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    # Compiling would take minutes in the guest, so the Python packages are built here.
    with tempfile.TemporaryDirectory(dir=cluster.BUILD) as packages:
        rings.install_for(sys.executable, packages, os.environ)
        return subprocess.call(
            [SOFTROCE_RUN, *options, "--", "sh", "-c", ON_DRIVE, "sh", *command],
            env=os.environ | {"PYTHONPATH": packages, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


if __name__ == "__main__":
    sys.exit(run_pytest(*sys.argv[1:]))
