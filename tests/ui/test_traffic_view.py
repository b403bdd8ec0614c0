"""The traffic view's figures, without a browser."""

import contextlib
import json

import pytest

import nbdist
from nbdist import Plan
from nbdist.ui.traffic_view import panels
from tests.ui import training
from tests.ui.lab import until

WEIGHT = 16 * 8 * 8
MODEL = 8 * (16 * 8 + 16 + 8 * 16 + 8 + 3 * 72 + 8)


def test_it_follows_training_marks_edits_and_filters(cluster):
    cluster.call(training.start)
    cluster.reset_traffic()
    with contextlib.closing(nbdist.TrafficView(cluster=cluster)) as view:
        assert view.state["total"] == 0
        cluster.call(training.train, 4, 0.02)
        until(lambda: view.state["total"] == 4 * 2 * MODEL, "the view to poll")
        assert view.state["sent"] == [{"gradient": 4 * MODEL}] * 2 + [{}]
        assert set(view.state["timeline"]["gradient"]["y"]) == {2 * MODEL}

        cluster.apply(Plan(place={"fc1.weight": "ps0"}))
        cluster.call(training.train, 3)
        view.refresh()
        assert [step for step, _ in view.state["marks"]] == [6]
        [(name, curve)] = view.state["curves"]
        assert (name, curve["y"]) == ("loss", pytest.approx(training.unedited_losses(9)))
        assert view.state["step_time"]["x"][0] == 2 and view.state["step_time"]["y"][0] > 20

        view.kind, view.tensor, view.since_edit = "gradient", "fc1.w", True
        assert view.state["devices"] == ["trainer0/cpu", "trainer1/cpu", "ps0/cpu"]
        assert view.state["matrix"] == [[0, 0, 3 * WEIGHT], [0, 0, 3 * WEIGHT], [0, 0, 0]]
        assert view._repr_mimebundle_()[0]["image/png"]
    view._poller.join(30)
    assert not view._poller.is_alive()


def test_it_rests_while_nobody_is_looking(cluster, monkeypatch):
    with contextlib.closing(nbdist.TrafficView(cluster=cluster)) as view:
        polls = []
        for event in "shown", "removed":
            view._handle_custom_msg({"event": event, "args": ["a"]}, [])
        monkeypatch.setattr(view, "_poll", lambda: polls.append(1))
        view._poller.join(1.5)
        assert not polls
        view._handle_custom_msg({"event": "shown", "args": ["b"]}, [])
        until(lambda: polls, "polling to resume")


def test_long_curves_are_thinned_and_stay_valid_json():
    values = [1.0] * 10_000
    values[0], values[-1] = float("nan"), float("inf")
    curve = json.loads(json.dumps(panels.thin(range(10_000), values), allow_nan=False))
    assert len(curve["x"]) == len(curve["y"]) <= panels.POINTS
    assert curve["y"] == [None, *[1.0] * (len(curve["y"]) - 2), None]
