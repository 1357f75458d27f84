"""The short form of scripts/chaos: each kind of fault strikes at least once."""

import pytest

from chaos import NODES, Chaos
from chaos_load import State
from rings import installed


@pytest.mark.parametrize("seed, seconds", [(1, 0), pytest.param(2, 30, marks=pytest.mark.full)])
@pytest.mark.time_limit(900)
def test_chaos(pytestconfig, make_cluster, seed, seconds):
    installed(pytestconfig)
    Chaos(make_cluster(nodes=NODES, size="2G"), seed, pace=30, rest=0.5).run(seconds)


def test_the_model_excuses_only_a_prefix_of_an_unacknowledged_write():
    state = State({"a": b"0123"}, write=("a", 2, b"wxyz"))
    for contents in (b"0123", b"01w3", b"01wxy", b"01wxyz"):
        assert state.explains({"a": contents})
    for found in ({}, {"a": b"012"}, {"a": b"012x"}, {"a": b"01wx\0"}, {"a": b"0123", "b": b""}):
        assert not state.explains(found)
