"""The traffic view's figures, without a browser."""

import contextlib
import json

import numpy as np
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

        assert dict(view.state["times"]["rows"]) == cluster.recent_profile().seconds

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
        monkeypatch.setattr(view, "_poll", lambda: polls.append(1) or 0)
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
    assert curve["faults"] == [[0, 0, "NaN"], [9_999, 9_999, "inf"]] and curve["now"] == "inf"


def test_now_is_the_last_value_and_redone_steps_count_once():
    def curve(*trainers):
        logs = [{"loss": (np.array(steps), np.array(values, float))} for steps, values in trainers]
        return panels.logged_curves(logs, 8)["loss"]

    steps = np.arange(1000)
    assert curve((steps, steps), (steps, steps + 2))["now"] == 1000
    assert curve(([0, 0, 1, 1], [8, 6, 4, 2])) == {"x": [0, 1], "y": [7, 3], "faults": [], "now": 2}
    resumed = curve(([0, 1, 2, 3, 1, 2], [9, 8, 7, np.nan, 5, 4]))
    assert resumed == {"x": [0, 1, 2], "y": [9, 5, 4], "faults": [], "now": 4}
    diverged = curve(([0, 1, 2], [1, np.nan, np.nan]), ([0, 1, 2], [1, 1, 1]))
    assert (diverged["now"], diverged["faults"]) == ("NaN", [[1, 2, "NaN"]])


def test_it_shows_only_the_latest_run(cluster):
    def first_run():
        cluster.call(training.start)
        cluster.apply(Plan(place={"fc1.weight": "ps0"}))
        cluster.call(training.train, 5)

    cluster.reset_traffic()
    first_run()
    earlier = cluster.traffic().total()
    with contextlib.closing(nbdist.TrafficView(cluster=cluster)) as view:
        assert view.state["total"] == earlier and len(view.state["marks"]) == 1
        cluster.call(training.start)
        view.refresh()
        with contextlib.closing(nbdist.TrafficView(cluster=cluster)) as late:
            for state in view.state, late.state:
                assert state["total"] == cluster.traffic().total() - earlier
                assert state["sent"][0]["gradient"] == 2 * MODEL and not state["marks"]
                assert state["curves"][0][1]["x"] == [0, 1]
                assert state["last_step_bytes"] == 2 * MODEL
        assert len(cluster.traffic().marks) == 1

        cluster.run("import nbdist; nbdist.job.close_all()")
        view.refresh()
        assert "has ended" in view.state["ended"] and view.state["curves"]


@pytest.mark.slow
def test_it_forgets_a_run_that_a_restart_has_lost():
    with nbdist.Cluster(1, device="cpu", namespace={}) as cluster:
        cluster.call(training.start)
        with contextlib.closing(nbdist.TrafficView(cluster=cluster)) as view:
            assert view.state["curves"]
            cluster.restart(all=True)
            view.refresh()
            assert not (view.state["curves"] or view.state["ended"] or view.state["times"])


def test_the_picture_has_every_panel(cluster):
    cluster.call(training.start)
    cluster.run("from tests.ui.training import job; job.log(a=1, b=2, c=3, d=float('nan'))")
    with contextlib.closing(nbdist.TrafficView(cluster=cluster)) as view:
        titles = {ax.get_title("left") for ax in view.figure().axes}
    assert {"a, now 1", "b, now 2", "c, now 3", "d, now NaN"} <= titles
    assert any(title.startswith("traffic per step") for title in titles)


def test_a_failure_of_its_own_is_shown_and_polling_goes_on(cluster, monkeypatch):
    with contextlib.closing(nbdist.TrafficView(cluster=cluster)) as view:
        with monkeypatch.context() as patch:
            patch.setattr(panels, "totals", lambda traffic: 1 / 0)
            assert "ZeroDivisionError" in until(lambda: view.faults, "the fault")["Updating"]
        until(lambda: not view.faults, "it to recover")
