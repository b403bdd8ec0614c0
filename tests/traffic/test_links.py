import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.traffic import Flow, Label, flows, format_bytes
from nbdist.traffic.links import apportion

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def moved(op, count, size, root=0):
    return flows(op, [f"w{i}" for i in range(count)], Label("other", "other", (("x", size),)), root)


def test_two_members_by_hand():
    assert set(moved("all_reduce", 2, 100)) == {
        Flow("x", "w0", "w1", 100, 100),
        Flow("x", "w1", "w0", 100, 100),
    }
    assert moved("all_gather", 2, (30, 0)) == [Flow("x", "w0", "w1", 30, 30)]
    assert moved("reduce_scatter", 2, (30, 0)) == [Flow("x", "w1", "w0", 30, 30)]


@quick
@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=9))
def test_totals_are_the_ideal_ones(pieces):
    count, whole = len(pieces), sum(pieces)
    for op, size, copies in [
        ("all_reduce", whole, 2),
        ("broadcast", whole, 1),
        ("all_gather", tuple(pieces), 1),
        ("reduce_scatter", tuple(pieces), 1),
    ]:
        assert sum(flow.bytes for flow in moved(op, count, size)) == copies * (count - 1) * whole


@pytest.mark.parametrize("root", range(7))
def test_a_broadcast_reaches_everyone_from_the_root(root):
    reached, remaining = {f"w{root}"}, moved("broadcast", 7, 1, root)
    for _ in range(3):
        reached |= {flow.dst for flow in remaining if flow.src in reached}
    assert len(reached) == 7


@quick
@given(st.integers(0, 10**9), st.lists(st.integers(0, 1000), min_size=1, max_size=6))
def test_shares_add_up(total, weights):
    assert sum(apportion(total, weights)) == total
    assert not any(weights) or apportion(sum(weights), weights) == weights


def test_an_unknown_op_is_refused():
    with pytest.raises(ValueError, match="no byte model for 'shuffle'"):
        moved("shuffle", 2, 1)


def test_units():
    sizes = [0, 999, 1536, 1023.9 * 1024, 7 * 2**30]
    assert list(map(format_bytes, sizes)) == ["0 B", "999 B", "1.5 KiB", "1 MiB", "7 GiB"]
