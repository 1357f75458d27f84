"""The many-mount tests again, with the metadata in PostgreSQL."""

import functools
import importlib

import pytest

from conftest import RUN, cluster_maker

MODULES = ["test_shared_names", "test_shared_writing", "test_locks", "test_takeover",
           "test_history"]
QUICK = {"test_names_visible_at_once", "test_open_file_outlives_its_name",
         "test_append_from_two_mounts", "test_fcntl_locks_carry_data"}


@pytest.fixture
def make_cluster(pytestconfig, postgres):
    with cluster_maker(pytestconfig.stash[RUN]) as make:
        yield lambda **options: make(
            flags=["--metadata", postgres.url(postgres.new_database())], **options)


@pytest.fixture(scope="module")
def shared_cluster(pytestconfig, postgres):
    with cluster_maker(pytestconfig.stash[RUN]) as make:
        cluster = make(flags=["--metadata", postgres.url(postgres.new_database())])
        assert "in PostgreSQL" in cluster.status()["metadata_redundancy"]
        yield cluster


def copy_of(test):
    """Marks are kept in the function, which the other module shares."""
    return functools.wraps(test)(lambda **fixtures: test(**fixtures))


for module in MODULES:
    for name, test in vars(importlib.import_module(module)).items():
        if name.startswith("test_"):
            globals()[name] = copy_of(test) if name in QUICK else pytest.mark.full(copy_of(test))
del test
assert QUICK <= set(globals())
globals()["test_history_of_three_mounts"].pytestmark = [
    pytest.mark.full.mark, pytest.mark.parametrize("steps", [300]).mark]
