"""fio writes and verifies in every way that it can, and again after the cluster was killed."""

import itertools

import pytest

from helpers import KIB, MIB, fio

PATTERNS = ["write", "randwrite"]
BLOCKS = [1000, 4 * KIB, 64 * KIB, 300 * KIB, MIB, 16 * MIB]
ENGINES = ["psync", "libaio", "io_uring", "mmap"]

# Every engine with each pattern, each mode and each job count; every block size.
SAMPLE = [
    ("write", 1000, "psync", 0, 1),
    ("randwrite", 1000, "io_uring", 0, 8),
    ("randwrite", 4 * KIB, "mmap", 0, 1),
    ("randwrite", 4 * KIB, "libaio", 1, 8),
    ("write", 64 * KIB, "mmap", 1, 8),
    ("randwrite", 300 * KIB, "psync", 1, 8),
    ("write", MIB, "libaio", 0, 1),
    ("write", 16 * MIB, "io_uring", 1, 1),
]


def job(pattern, block, engine, direct, jobs):
    size = min(256 * block, max(2 * block, 16 * MIB // jobs))
    return dict(name=f"{pattern}-{block}-{engine}-{direct}-{jobs}", rw=pattern, bs=block,
                size=size // block * block, ioengine=engine, direct=direct, numjobs=jobs,
                iodepth=8 if engine in ("libaio", "io_uring") else 1, end_fsync=1)


def verify_across_a_crash(cluster, cases):
    mount = cluster.mount()
    for case in cases:
        fio(mount, **job(*case))
    cluster.kill(*cluster.servers)
    mount.kill()
    cluster.up()
    mount = cluster.mount()
    for case in cases:
        fio(mount, **job(*case), verify_only=1)

    # The second pass must be reading what the first wrote, and not writing it again.
    with open(mount / f"{job(*cases[0])['name']}.0.0", "r+b") as file:
        file.seek(500)
        file.write(b"damage")
    with pytest.raises(AssertionError, match="verify failed"):
        fio(mount, **job(*cases[0]), verify_only=1)


def test_sample(cluster):
    verify_across_a_crash(cluster, SAMPLE)


@pytest.mark.full
@pytest.mark.parametrize("engine", ENGINES)
def test_matrix(cluster, engine):
    cases = itertools.product(PATTERNS, BLOCKS, [engine], [0, 1], [1, 8])
    # fio refuses direct IO through a mapping unless its blocks are whole pages.
    verify_across_a_crash(cluster, [c for c in cases if c[1:4] != (1000, "mmap", 1)])
