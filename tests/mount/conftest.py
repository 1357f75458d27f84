"""Fixtures that make real clusters and mounts, under $TMPDIR or /var/tmp.

Tests marked `full` run only with REDFS_FULL=1 or `-m full`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cluster import REDFS, Cluster, destroy
from postgres import Postgres

TIME_LIMIT_SECONDS = 300
FULL_TIME_LIMIT_SECONDS = 3600
TIMED_OUT = "the test exceeded its time limit"


class Run:
    """The scratch folder and the watchdog of one pytest run."""

    def __init__(self):
        parent = os.environ.get("TMPDIR", "/var/tmp")
        self.scratch = Path(tempfile.mkdtemp(prefix="redfs-test-", dir=parent)).resolve()
        self.scratch.chmod(0o755)  # Some tests act as other users.
        self._reports = self.scratch / "sanitizer"
        self._reports.mkdir()
        self._reports.chmod(0o1777)
        log_path = f"log_path={self._reports}/report"
        os.environ["ASAN_OPTIONS"] = f"{log_path}:{os.environ.get('ASAN_OPTIONS', '')}"
        os.environ["UBSAN_OPTIONS"] = f"{log_path}:print_stacktrace=1:halt_on_error=1"
        self.timed_out = False
        signal.signal(signal.SIGALRM, self._time_out)
        self._watchdog = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("watchdog.py"), self.scratch],
            stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def _time_out(self, *_):
        self.timed_out = True
        pytest.fail(TIMED_OUT)

    def new_directory(self):
        path = Path(tempfile.mkdtemp(prefix="", dir=self.scratch))
        path.chmod(0o755)
        return path

    @contextlib.contextmanager
    def time_limit(self, seconds):
        self._watchdog.stdin.write(b"%f\n" % seconds)
        try:
            yield
        finally:
            self._watchdog.stdin.write(b"0\n")

    def check_sanitizers(self):
        reports = []
        for path in self._reports.iterdir():
            reports.append(path.read_text(errors="replace"))
            path.unlink()
        if reports:
            pytest.fail("\n".join(reports), pytrace=False)

    def close(self):
        self._watchdog.stdin.close()
        self._watchdog.wait()


RUN = pytest.StashKey[Run]()


def pytest_configure(config):
    if not REDFS.exists():
        raise pytest.UsageError(f"{REDFS} is missing: run scripts/build, or set REDFS_BUILD")
    config.stash[RUN] = Run()
    config.add_cleanup(config.stash[RUN].close)


def pytest_collection_modifyitems(config, items):
    if os.environ.get("REDFS_FULL") != "1" and "full" not in config.option.markexpr:
        for item in items:
            if item.get_closest_marker("full"):
                item.add_marker(pytest.mark.skip(reason="runs with scripts/test --full"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item):
    seconds = FULL_TIME_LIMIT_SECONDS if item.get_closest_marker("full") else TIME_LIMIT_SECONDS
    if marker := item.get_closest_marker("time_limit"):
        seconds = marker.args[0]
    with item.config.stash[RUN].time_limit(seconds):
        yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_setup(item):
    with item.config.stash[RUN].time_limit(TIME_LIMIT_SECONDS):
        yield


pytest_runtest_teardown = pytest_runtest_setup


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """The alarm's exception is lost if it strikes while pluggy handles the aborted call's error."""
    report = (yield).get_result()
    run = item.config.stash[RUN]
    if run.timed_out and not report.failed:
        report.outcome, report.longrepr = "failed", TIMED_OUT
    run.timed_out = False


@pytest.fixture(autouse=True)
def no_sanitizer_reports(pytestconfig):
    yield
    pytestconfig.stash[RUN].check_sanitizers()


@pytest.fixture
def scratch(pytestconfig):
    """An empty local folder. Clusters and mounts that are left in it are destroyed."""
    path = pytestconfig.stash[RUN].new_directory()
    yield path
    destroy(path)


@pytest.fixture(scope="session")
def postgres(pytestconfig):
    """One PostgreSQL server for all tests, which must leave it running."""
    with contextlib.closing(Postgres(pytestconfig.stash[RUN].scratch)) as server:
        yield server


@contextlib.contextmanager
def cluster_maker(run):
    with contextlib.ExitStack() as stack:
        stack.callback(run.check_sanitizers)

        def make(**options):
            cluster = Cluster(run.new_directory(), **options)
            stack.callback(cluster.close)
            return cluster.up()

        yield make


@pytest.fixture
def make_cluster(pytestconfig):
    """Starts clusters of other shapes: make_cluster(nodes=3, size="256M")."""
    with cluster_maker(pytestconfig.stash[RUN]) as make:
        yield make


@pytest.fixture
def cluster(make_cluster):
    """A running 4+2 cluster of the test's own."""
    return make_cluster()


@pytest.fixture
def mount(cluster):
    return cluster.mount()


@pytest.fixture(scope="module")
def shared_cluster(pytestconfig):
    """One cluster for all the tests of a file that leave its servers alone."""
    with cluster_maker(pytestconfig.stash[RUN]) as make:
        yield make()


@pytest.fixture(scope="module")
def _shared_mount(shared_cluster):
    return shared_cluster.mount()


@pytest.fixture
def shared_mount(_shared_mount):
    """A mount of `shared_cluster`. It is mounted again if an earlier test's time limit ended it."""
    return _shared_mount if _shared_mount.mounted else _shared_mount.mount()


@pytest.fixture
def folder(shared_mount):
    """A new, empty directory on `shared_mount`."""
    path = Path(tempfile.mkdtemp(prefix="", dir=shared_mount.path))
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def _second_mount(shared_cluster):
    return shared_cluster.mount()


@pytest.fixture
def mount_pair(shared_mount, _second_mount):
    """`shared_mount`, and another mount of the same cluster."""
    return shared_mount, _second_mount if _second_mount.mounted else _second_mount.mount()
