import re

import numpy as np
import pytest

from nbdist.traffic import Traffic
from nbdist.traffic.table import ROW, History, Table, group_by

WORDS = ("gradient", "a", "b")


def rows_for(steps):
    """Tensor a moves as many bytes as the step's number, and b moves one."""
    rows = np.zeros(2 * len(steps), ROW)
    rows["step"] = rows["last_step"] = np.repeat(steps, 2)
    rows["tensor"] = np.tile([1, 2], len(steps))
    rows["bytes"] = np.where(rows["tensor"] == 1, rows["step"], 1)
    return rows


@pytest.fixture(scope="module")
def million():
    history, most = History(limit=20_000), 0
    for start in range(0, 10**6, 5000):
        history.add(rows_for(np.arange(start, start + 5000)))
        most = max(most, len(history.rows()))
    return Traffic(Table(WORDS, history.rows())), most


def test_a_million_steps_take_constant_memory_and_keep_exact_totals(million):
    traffic, most = million
    assert most <= 40_000
    assert traffic.by("tensor") == {"a": sum(range(10**6)), "b": 10**6}
    assert traffic.total(tensor="a", step=999_990) == 999_990
    assert traffic.steps == range(10**6)


def test_a_step_in_aggregated_history_says_so_and_what_to_ask(million):
    traffic, _ = million
    with pytest.raises(ValueError, match="aggregated") as caught:
        traffic.total(step=1234)
    offered = range(*map(int, re.search(r"range\((\d+), (\d+)\)", str(caught.value)).groups()))
    assert 1234 in offered
    assert traffic.total(tensor="a", step=offered) == sum(offered)
    with pytest.raises(ValueError, match="aggregated"):
        traffic.by("step")


def test_means_per_step_span_aggregated_history(million):
    edges, means = million[0].select(tensor="b").per_step(bins=50)
    assert (edges[0], edges[-1]) == (0, 10**6)
    np.testing.assert_allclose(means["gradient"], np.ones(50))


def test_endless_traffic_within_one_step_is_bounded_too():
    history = History(limit=100)
    for _ in range(50):
        history.add(rows_for(np.full(40, 7)))
    assert len(history.rows()) <= 200
    assert Traffic(Table(WORDS, history.rows())).total(tensor="a", step=7) == 7 * 2000


def test_news_are_given_until_they_have_been_aggregated():
    history = History(limit=100)
    history.add(rows_for(np.arange(10)))
    history.add(rows_for(np.arange(10, 12)))
    assert history.since(18)["step"].tolist() == [9, 9, 10, 10, 11, 11]
    assert len(history.since(24)) == 0
    history.add(rows_for(np.arange(12, 100)))
    assert history.since(24) is None


def test_grouping_survives_keys_too_wide_to_pack():
    keys = np.random.default_rng(0).choice([0, 1, 2**30], (5, 400))
    _, starts = group_by(list(keys))
    assert len(starts) == len(set(map(tuple, keys.T)))
