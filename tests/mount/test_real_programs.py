"""PyTorch, safetensors, SQLite and 3FS's interface: saved on one mount, loaded at once on another.

The PyTorch tests need the environment that `scripts/test --full` makes with micromamba, or
$REDFS_PYTORCH naming another.
"""

import contextlib
import os
import sqlite3
import subprocess
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

from cluster import run
from helpers import KIB, data, opened, same
from rings import install_for, installed

JOBS = Path(__file__).with_name("pytorch_jobs.py")


@pytest.fixture
def views(mount_pair, folder):
    """One new directory, as each of two mounts sees it."""
    return [mount / folder.name for mount in mount_pair]


def connect(path, *pragmas):
    database = sqlite3.connect(path, isolation_level=None, timeout=60)
    for pragma in pragmas:
        database.execute(f"pragma {pragma}")
    return contextlib.closing(database)


def change_rows(database, rows, turn):
    """Adds, replaces and deletes rows in one transaction, and does the same to the dict."""
    new = {key: data(700 * (key % 9), (turn, key)) for key in range(turn * 30, turn * 30 + 200)}
    database.execute("begin")
    database.execute("create table if not exists rows (key integer primary key, value)")
    database.executemany("replace into rows values (?, ?)", new.items())
    database.execute("delete from rows where key % 7 = ?", [turn])
    database.execute("commit")
    return {key: value for key, value in (rows | new).items() if key % 7 != turn}


def check_rows(database, rows):
    assert dict(database.execute("select * from rows")) == rows
    assert database.execute("pragma integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("synchronous", ["full", "off"])
@pytest.mark.parametrize("journal", ["delete", "truncate", "persist"])
def test_open_sqlite_connections_see_each_others_commits(views, journal, synchronous):
    pragmas = f"journal_mode = {journal}", f"synchronous = {synchronous}"
    with connect(views[0] / "db", *pragmas) as one, connect(views[1] / "db", *pragmas) as other:
        rows = {}
        for turn in range(6):
            rows = change_rows(one, rows, turn)
            if turn % 3 == 2:
                one.execute("vacuum")
            check_rows(other, rows)
            one, other = other, one


def test_a_sqlite_database_with_a_write_ahead_log_moves_between_mounts(views):
    """One mount at a time, since the log's index is shared memory."""
    rows = {}
    for turn in range(4):
        with connect(views[turn % 2] / "db", "journal_mode = wal") as database:
            assert database.execute("pragma journal_mode").fetchone() == ("wal",)
            if rows:
                check_rows(database, rows)
            rows = change_rows(database, rows, turn)


@pytest.mark.parametrize("flags", [0, os.O_DIRECT], ids=["cached", "direct"])
def test_a_3fs_page_reaches_an_earlier_descriptor_without_fsync(pytestconfig, mount_pair, views,
                                                                flags):
    io = installed(pytestconfig, "hf3fs_fuse.io")
    page = 72 * KIB
    model = bytearray(data(4 * page))
    (views[0] / "cache").write_bytes(model)
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(opened(views[1] / "cache", os.O_RDONLY | flags))
        same(os.pread(reader, 8 * page, 0), model, "before the writes")

        memory = stack.enter_context(contextlib.closing(SharedMemory(create=True, size=page)))
        stack.callback(memory.unlink)
        iov = io.make_iovec(memory, str(mount_pair[0]))
        ring = io.make_ioring(str(mount_pair[0]), 1, for_read=False)
        stack.callback(ring.ior.destroy)
        writer = stack.enter_context(opened(views[0] / "cache", os.O_RDWR))
        io.register_fd(writer)
        stack.callback(io.deregister_fd, writer)

        for turn, place in enumerate([1, 1, 4, 0, 5, 4]):
            memory.buf[:] = model[place * page:(place + 1) * page] = data(page, turn)
            [done] = ring.prepare(iov, False, writer, place * page).submit().wait(min_results=1)
            assert done.result == page
            same(os.pread(reader, 8 * page, 0), model, f"after write {turn}")
        del iov, done


@pytest.fixture(scope="module")
def python():
    """An interpreter that has a recent PyTorch."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("REDFS_PYTORCH") or cache / "redfs/pytorch") / "bin/python"
    if not path.exists():
        pytest.skip("install micromamba and run scripts/test --full, or set REDFS_PYTORCH to an "
                    "environment with PyTorch 2.5 or later, safetensors, numpy, pip, setuptools "
                    "and pybind11")
    return path


def job_environment(**more):
    """Other tests put packages that were built for this interpreter on $PYTHONPATH."""
    return os.environ | {"PYTHONPATH": "", "GLOO_SOCKET_IFNAME": "lo"} | more


@pytest.mark.full
@pytest.mark.parametrize("job", ["torch_save", "safetensors_library"])
def test_a_saved_model_loads_on_the_other_mount(python, views, job):
    run(python, JOBS, job, *views, env=job_environment())


@pytest.mark.full
def test_the_redfs_package_serves_a_recent_pytorch(python, views, scratch):
    install_for(python, scratch, job_environment())
    run(python, JOBS, "redfs_package", *views, env=job_environment(PYTHONPATH=str(scratch)))


@pytest.mark.full
@pytest.mark.time_limit(600)
def test_a_distributed_checkpoint_loads_with_ranks_on_both_mounts(python, views):
    ranks = 4
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            process = stack.enter_context(subprocess.Popen(
                [python, JOBS, "distributed_checkpoint", views[rank % 2], views[1 - rank % 2]],
                env=job_environment(RANK=str(rank), WORLD_SIZE=str(ranks))))
            stack.callback(process.kill)
            processes.append(process)
        assert [process.wait() for process in processes] == [0] * ranks
