"""Clusters whose metadata is in PostgreSQL. The many-mount tests on it are in
test_postgres_mounts.py, and failover between machines is in test_deploy.py."""

import contextlib
import os
import select
import shutil
import stat
from pathlib import Path

import pytest

from cluster import redfs, wait_until
from helpers import MIB, Job, data
from postgres import Postgres


@pytest.fixture
def own_postgres(scratch):
    """Starts servers that the test may break."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            contextlib.closing(Postgres(scratch, **options)))


def refusal(*arguments):
    result = redfs(*arguments, check=False)
    assert result.returncode == 1, result
    return result.stderr


def save(mount, names):
    for name in names:
        (mount / name).write_bytes(data(MIB // 3, name))


def holds(mount, names):
    assert sorted(os.listdir(mount.remount())) == sorted(names)
    for name in names:
        assert (mount / name).read_bytes() == data(MIB // 3, name)


def test_up_keeps_the_password_to_itself_and_the_files_in_the_database(postgres, make_cluster):
    url = postgres.url(postgres.new_database())
    cluster = make_cluster(nodes=3, flags=["--metadata", url])
    mount = cluster.mount()
    save(mount, "ab")
    report = redfs("status", cluster.config).stdout
    assert "one copy, in PostgreSQL" in report
    config = cluster.directory / "meta/config.toml"
    assert stat.S_IMODE(config.stat().st_mode) == 0o600
    shown = [report, Path(f"/proc/{cluster.pid('meta')}/cmdline").read_text()]

    mount.unmount()
    cluster.kill("meta")
    other = postgres.url(postgres.new_database())
    shown.append(refusal("up", cluster.directory, "--metadata", other))
    assert "another URL" in shown[-1]
    config.chmod(0o644)
    shown.append(refusal("meta", config))
    assert "chmod" in shown[-1]

    shutil.rmtree(cluster.directory / "meta")
    shown.append(refusal("up", cluster.directory, "--metadata", other))
    assert "is empty" in shown[-1]
    shown += cluster.logs().values()
    shutil.rmtree(cluster.directory / "meta")
    cluster.up()
    holds(mount, "ab")
    assert postgres.password not in "".join(shown)


def test_up_names_what_is_wrong_with_the_database(own_postgres, scratch):
    server = own_postgres(fsync="off")
    url = server.url(server.new_database())
    up = ["up", scratch / "cluster", "--metadata"]
    assert "not a PostgreSQL connection string" in refusal(*up, "postgres:/oops")
    assert not (scratch / "cluster").exists()
    assert "password authentication failed" in refusal(*up, url.replace(server.password, "wrong"))
    assert "fsync = off" in refusal(*up, url)


@pytest.mark.full
def test_a_cluster_moves_from_rocksdb_to_three_databases(postgres, make_cluster):
    cluster = make_cluster(nodes=3)
    mount = cluster.mount()
    names = [f"f{number}" for number in range(3)]
    for name in names:
        save(mount, [name])
        (mount / "d").mkdir()
        for filler in range(130):  # So that the files fall into different databases.
            (mount / "d" / str(filler)).touch()
        shutil.rmtree(mount / "d")
    mount.unmount()
    redfs("backup", cluster.config, "--to", cluster.home / "backup")
    cluster.down()

    databases = [postgres.new_database() for _ in range(3)]
    urls = [postgres.url(database) for database in databases]
    assert "in RocksDB" in refusal("up", cluster.directory, "--metadata", urls[0])
    config = cluster.directory / "meta/config.toml"
    config.chmod(0o600)
    config.write_text(f"database = {urls[0]!r}\nfile_databases = {urls[1:]}\n{config.read_text()}")
    assert "redfs restore" in refusal("meta", config)
    redfs("restore", cluster.directory, "--from", cluster.home / "backup")
    cluster.up()
    redfs("confirm", cluster.config)
    holds(mount, names)
    redfs("fsck", cluster.config, "--data")
    for database in databases:
        assert postgres.sql("SELECT count(*) > 0 FROM redfs_records", database=database) == "t"


def test_a_commit_waits_for_the_standby_and_outlives_the_primary(own_postgres, make_cluster):
    primary = own_postgres()
    database = primary.new_database()
    standby = own_postgres(primary=primary)
    cluster = make_cluster(nodes=3, flags=["--metadata", primary.url(database, standby)])
    mount = cluster.mount()

    def await_redundancy(words):
        wait_until(lambda: words in cluster.status()["metadata_redundancy"], words)

    await_redundancy("1 asynchronous standby may lack")
    primary.set("synchronous_standby_names", "ANY 1 (*)")
    await_redundancy("2 copies")
    save(mount, "ab")

    # A wait that is cancelled leaves a commit that only the primary has, which must not count.
    standby.crash()
    making = Job(os.mkdir, mount / "made")
    cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    for _ in range(3):
        wait_until(lambda: primary.sql(cancel), "a commit that waits")
    assert not select.select([making], [], [], 0)[0]
    standby.start()
    making.result()

    primary.crash()
    standby.promote()
    (mount / "made").rmdir()
    save(mount, "c")
    holds(mount, "abc")
    await_redundancy("has no standby")
