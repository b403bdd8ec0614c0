"""Schedules as plain data."""

from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.plan import Layout, Mesh, ParamInfo
from nbdist.plan.layout import Split
from nbdist.sharding import schedule
from nbdist.sharding.buckets import MIB, WINDOW, Buckets
from nbdist.sharding.schedule import Action, PassHistory

NAMES = "abcde"


def buckets():
    """Five tensors, each of which fills a bucket."""
    infos = [
        ParamInfo(name=name, aliases=(name,), shape=(MIB,), dtype="float32", itemsize=4)
        for name in NAMES
    ]
    rows = Layout((Split(("dp",)),))
    return {"job": Buckets(Mesh((("dp", 2),), ("dp",)), {i.name: (i, rows) for i in infos})}


def uses(order, phase="forward"):
    return tuple(Action("use", "job", bucket, phase) for bucket in order)


def grad(name):
    return Action("grad", "job", name)


def test_a_step_of_three_layers():
    backward = [(*uses([i], "backward"), grad(NAMES[i])) for i in (2, 1, 0)]
    actions = schedule.build([*uses([0, 1, 2]), *sum(backward, ())], buckets())
    assert [(action.op, action.target) for action in actions] == [
        *(("gather", 0), ("use", 0), ("gather", 1), ("use", 1), ("gather", 2)),
        *(("free", 0), ("use", 2), ("gather", 0)),
        *(("use", 2), ("reduce", ("c",)), ("use", 1), ("reduce", ("b",))),
        *(("free", 2), ("use", 0), ("reduce", ("a",))),
    ]
    assert [a.phase for a in actions if a.op == "gather"] == ["forward"] * 3 + ["backward"]


def test_a_gradient_that_comes_twice_is_reduced_once_it_is_whole():
    actions = schedule.build([grad("a"), grad("b"), grad("a")], buckets())
    assert [action.target for action in actions] == [("b",), ("a",)]


orders = st.lists(st.integers(0, 4), max_size=20)


@settings(derandomize=True, deadline=None)
@given(orders, st.lists(st.integers(0, 4), max_size=WINDOW, unique=True))
def test_each_use_finds_its_bucket_within_the_window(order, resident):
    window, coming = set(resident), set()
    actions = schedule.build(uses(order), buckets(), {"job": resident})
    for op, _, bucket, _ in actions:
        if op == "gather":
            assert bucket not in window and not coming
            coming.add(bucket)
        elif op == "use":
            assert bucket in window | coming
            window.add(bucket)
            coming.discard(bucket)
        else:
            window.remove(bucket)
        assert len(window) <= WINDOW
    assert not coming and [action.target for action in actions if action.op == "use"] == order


@settings(derandomize=True, deadline=None)
@given(st.lists(orders, min_size=1, max_size=4))
def test_merging_loses_no_event_and_keeps_the_first_order(sequences):
    merged = [action.target for action in schedule.merge(map(uses, sequences))]
    rest = iter(merged)
    assert all(bucket in rest for bucket in sequences[0])
    assert all(merged.count(b) == max(one.count(b) for one in sequences) for b in range(5))


def test_a_branch_is_remembered_for_a_while():
    history = PassHistory()
    history.add([uses([0, 2]), uses([0, 1, 2])])
    for _ in range(7):
        history.add([uses([0, 2])] * 2)
        assert history.events == uses([0, 1, 2]) and history.predictable
    history.add([uses([0, 2])] * 2)
    assert history.events == uses([0, 2])


def test_an_order_that_keeps_changing_is_not_replayed():
    history = PassHistory()
    for order in [0, 1, 2], [2, 1, 0], [1, 0, 2]:
        history.add([uses(order)])
    assert not history.predictable
    history.add([uses([1, 0, 2])])
    assert history.predictable
