"""The editor without a browser: on a live job, and on a bare model."""

import base64
import contextlib
import threading

import pytest
import torch

import nbdist
from nbdist import Plan, PlanError
from nbdist.traffic import format_bytes
from tests.ui import training
from tests.ui.lab import until


@pytest.fixture
def open_editor():
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(
            contextlib.closing(nbdist.PlacementEditor(*a, **k))
        )


@pytest.fixture
def editor(cluster, open_editor):
    cluster.call(training.start)
    return open_editor(cluster=cluster)


@pytest.fixture
def bare(open_editor):
    with torch.device("meta"):
        model = training.Net()
    optimizer = torch.optim.Adam(model.parameters())
    return open_editor(model, (torch.zeros(4, 8),), optimizer=optimizer, workers=4, ps=2)


def click(editor, event, *args, buffers=()):
    editor._handle_custom_msg({"event": event, "args": list(args)}, list(buffers))


def test_a_draft_changes_nothing_until_it_is_applied(cluster, editor):
    editor.place("fc1.weight", "ps0/cpu")
    assert editor.plan == Plan(place={"fc1.weight": "ps0/cpu"})
    assert cluster.plan() == Plan() and editor.state["dirty"]
    predicted = editor.state["summary"][0]["value"]

    editor.apply()
    assert cluster.plan() == editor.plan != Plan() and not editor.state["dirty"]
    assert editor.status["text"] == "in force since step 2"
    cluster.reset_traffic()
    cluster.call(training.train, 3)
    assert predicted == format_bytes(cluster.traffic().total(step=3))

    editor.undo()
    assert cluster.plan() == editor.plan == Plan()
    assert editor.state["undoes"] is None


def test_an_invalid_draft_says_why_and_cannot_be_applied(cluster, editor):
    for name, pin, message in [
        ("fc1.weight", "ps7", "no worker ps7"),
        ("fc1.weight", ("tp", None), 'no axis "tp"'),
        ("fc1.weight", 3.5, "not a placement"),
        ("fc1.wieght", "ps0", 'Did you mean "fc1.weight"'),
    ]:
        editor.place(name, pin)
        assert message in editor.error and editor.state["error"]["key"] == name
        with pytest.raises(PlanError, match=message):
            editor.apply()
        editor.undo()
        assert editor.error is None
    assert cluster.plan() == editor.plan == Plan()


def test_it_follows_code_and_a_second_editor_and_keeps_its_own_edits(cluster, editor, open_editor):
    other = open_editor(cluster=cluster, immediate=True)
    editor.place("fc2", "ps0")
    other.place("fc1.weight", ("dp", None))
    assert cluster.plan() == Plan(place={"fc1.weight": ("dp", None)})
    until(lambda: editor.state["notice"], "the first editor to notice")
    assert editor.plan == Plan(place={"fc1.weight": ("dp", None), "fc2.*": "ps0"})
    editor.discard()
    cluster.apply(Plan(place={"fc1.bias": "ps0"}))
    until(lambda: editor.state["rows"]["fc1.bias"]["text"] == "ps0/cpu", "the editor to follow")
    assert not editor.state["dirty"]


def test_quick_clicks_are_applied_in_order(cluster, editor):
    editor.immediate = True
    with editor._session.lock:  # so that none is in force before the last is made
        for name in "fc1.weight", "fc1.bias", "fc2.bias":
            click(editor, "_choose", name, "ps0")
    until(lambda: editor.status["tone"] == "live", "the edits")
    assert list(cluster.plan().place) == ["fc1.weight", "fc1.bias", "fc2.bias"]
    assert editor.state["notice"] is None and not editor.state["dirty"]


def test_it_waits_for_a_boundary_and_keeps_the_draft_if_none_comes(cluster, editor):
    editor.place("fc1.weight", "ps0")
    seen = []
    editor.observe(lambda change: seen.append(change.new["text"]), "status")
    cluster.run("import time; time.sleep(300)", background=True)
    with pytest.raises(TimeoutError):
        editor.apply(timeout=0.5)
    assert seen == ["waiting for a step boundary", "in force since step 0"]
    assert editor.state["notice"].startswith("Not applied") and editor.state["dirty"]
    assert cluster.plan() == Plan()


def test_it_says_when_there_is_no_job_and_picks_one_up(cluster, open_editor):
    editor = open_editor(cluster=cluster)
    assert "no job named 'model'" in editor.status["text"]
    with pytest.raises(PlanError, match="no job named"):
        editor.place("fc1.weight", "ps0")
    cluster.call(training.start)
    until(lambda: editor.status["tone"] == "live", "the editor to find the job")
    editor.close()
    editor._poller.join(30)
    assert editor._poller not in threading.enumerate()


def test_a_bare_model_is_completed_and_predicted(bare):
    elements = sum(param.numel() for param in training.Net().parameters())
    assert bare.state["devices"][0]["total"] == format_bytes(elements * 4 * 4 + 11 * 4)
    assert bare.state["summary"][0]["value"] == format_bytes(2 * 3 * elements * 4)
    bare.set_mesh({"dp": 32, "tp": 2})
    bare.place("fc1.weight", ("tp", None))
    assert bare.placements["fc2.weight"] == (None, "tp")
    partner = bare.state["rows"]["fc2.weight"]
    assert (partner["origin"], partner["changed"]) == ("inferred", True)
    assert partner["follows"] == "fc1.weight" and "fc1.weight" in partner["why"]
    assert bare.state["hidden"] == "56 more trainers"


def test_the_cost_of_a_move_counts_optimizer_state(bare):
    bare.place("fc1.weight", "ps0")
    assert bare.state["summary"][-1] == {"label": "The move itself", "value": "1.5 KiB"}


def test_every_control_reaches_the_plan(bare):
    click(bare, "_set_axis", None, "add", None)
    click(bare, "_choose", "blocks.[0-2].fc.weight", {"axis": "dp", "dim": 1})
    click(bare, "_type", "fc1.bias", "ps", False)
    click(bare, "_set_module", "fc1", "output", "dp, tp")
    click(bare, "_set_module", "fc2", "run", "ps2")
    assert "no worker ps2" in bare.error
    click(bare, "set_servers", 3)
    click(bare, "configure", {"ps_balance": "hash"})
    assert bare.error is None and bare.state["notice"] is None
    expected = Plan(
        {"dp": 2, "tp": 2},
        place={"blocks.*.fc.weight": (None, "dp"), "fc1.bias": "ps", "fc1:output": ("dp", "tp")},
        run={"fc2": "ps2"},
        ps_balance="hash",
    )
    assert eval(bare.state["code"], {"nbdist": nbdist}) == bare.plan == expected


def test_presets_and_suggestions(bare):
    bare.preset("zero3")
    assert bare.placements["fc1.weight"] == ("dp", None)
    bare.preset("two_d")
    assert bare.plan.mesh == {"dp": 2, "tp": 2} and bare.error is None
    bare.discard()
    bare.place("fc2.weight", "ps1")
    bare.suggest(memory="6KiB")
    assert bare.placements["fc2.weight"] == "ps1/cpu" and len(bare.plan.place) > 1
    click(bare, "suggest", "1B")
    assert bare.state["notice"] and bare.placements["fc2.weight"] == "ps1/cpu"


def test_files_round_trip_and_a_bad_one_loses_nothing(bare, tmp_path):
    bare.place("fc1", "ps")
    bare.save(tmp_path / "plan.json")
    bare.discard()
    bare.load(tmp_path / "plan.json")
    click(bare, "_upload", "bad.json", buffers=[memoryview(b"{\n  oops")])
    assert bare.state["notice"].startswith("bad.json: Not valid JSON at line 2")
    assert dict(bare.plan.place) == {"fc1.*": "ps"}


def test_the_picture_takes_names_as_text(open_editor):
    model = torch.nn.ParameterDict({r"$\nosuch$": torch.zeros(2)})
    editor = open_editor(model)
    assert base64.b64decode(editor._repr_mimebundle_()[0]["image/png"]).startswith(b"\x89PNG")
    assert r"$\nosuch$" in [text.get_text() for text in editor.figure().axes[0].texts]
