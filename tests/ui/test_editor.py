"""The editor without a browser: on a live job, and on a bare model."""

import base64
import contextlib
import json
import random
import threading

import pytest
import torch

import nbdist
from nbdist import Plan, PlanError
from nbdist.traffic import format_bytes
from nbdist.ui.editor.process import PlannerProcess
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
def unaware(editor, monkeypatch):
    """An editor whose next poll is yet to come."""
    monkeypatch.setattr(editor, "_poll", lambda: 0)
    with editor._session._one_sync:
        return editor


@pytest.fixture
def bare(open_editor):
    with torch.device("meta"):
        model = training.Net()
    optimizer = torch.optim.Adam(model.parameters())
    return open_editor(model, (torch.zeros(4, 8),), optimizer=optimizer, workers=4, ps=2)


def click(editor, event, *args, buffers=(), job=None):
    message = {"event": event, "args": list(args), "job": job or editor.state["uid"]}
    editor._handle_custom_msg(message, list(buffers))


def shown(editor):
    """Its state as the browser gets it, once the predictions are in."""
    editor._session.await_review()
    return json.loads(json.dumps(editor.state, allow_nan=False))


def figures(editor):
    return {figure["label"]: figure for figure in shown(editor)["summary"]}


def click_apply(editor, **named):
    click(editor, "apply", **named)
    until(lambda: not editor._session.pending, "the apply")


def test_a_draft_changes_nothing_until_it_is_applied(cluster, editor):
    editor.place("fc1.weight", "ps0/cpu")
    assert editor.plan == Plan(place={"fc1.weight": "ps0/cpu"})
    assert cluster.plan() == Plan() and editor.state["dirty"]
    predicted = figures(editor)["Traffic per step"]["value"]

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
    parts = {kind: size for kind, _, size in shown(bare)["fullest"]["parts"]}
    assert parts["parameter"] == parts["gradient"] == format_bytes(elements * 4)
    assert parts["optimizer"] == format_bytes(elements * 4 * 2 + 11 * 4)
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
    assert shown(bare)["summary"][-1] == {"label": "The move itself", "value": "1.5 KiB"}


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


def test_an_apply_goes_on_top_of_a_change_that_the_editor_has_not_seen(cluster, unaware):
    cluster.apply(Plan(place={"fc1.bias": "ps0"}))
    click(unaware, "_choose", "fc2.bias", "ps0")
    assert unaware.state["rows"]["fc1.bias"]["origin"] == "inferred"
    click_apply(unaware)
    assert cluster.plan() == Plan(place={"fc1.bias": "ps0", "fc2.bias": "ps0"})
    assert not unaware.state["dirty"] and "changed elsewhere" in unaware.state["notice"]
    unaware.undo()
    assert cluster.plan() == Plan(place={"fc1.bias": "ps0"})


def test_an_apply_never_reaches_a_job_that_was_not_shown(cluster, unaware):
    unaware.place("fc1.weight", "ps0")
    unaware.apply()
    old = unaware.state["uid"]
    click(unaware, "_choose", "fc2.bias", "ps0")
    cluster.call(training.start)
    for _ in "before", "and after the kernel has noticed":
        click_apply(unaware, job=old)
        assert cluster.plan() == Plan() and "has started a new job" in unaware.state["notice"]
    click_apply(unaware)
    assert cluster.plan() == Plan(place={"fc2.bias": "ps0"})


def test_drawing_the_picture_does_not_hold_up_following(cluster, editor, monkeypatch):
    drawing, done = threading.Event(), threading.Event()
    monkeypatch.setattr(editor, "_paint", lambda: (drawing.set(), done.wait()))
    editor._painter.start()
    try:
        assert drawing.wait(60)
        cluster.apply(Plan(place={"fc1.bias": "ps0"}))
        until(lambda: editor.state["rows"]["fc1.bias"]["text"] == "ps0/cpu", "the editor to follow")
        assert editor._poll() == 0, "it never rests for more than its usual second"
    finally:
        done.set()


def test_edits_and_applies_do_not_wait_for_the_trace(cluster, open_editor):
    cluster.call(training.start)
    with nbdist.runtime.state(PlannerProcess)._lock:  # as if the trace took for ever
        editor = open_editor(cluster=cluster)
        editor.set_mesh({"tp": 2})
        editor.place("fc1.weight", ("tp", None))
        assert editor.state["tracing"] and not editor.state["summary"]
        assert editor.state["rows"]["fc1.weight"]["text"] == "(tp, None)"
        editor.apply()
        assert cluster.job_info().placements["fc2.weight"].spec == (None, "tp")
    assert not shown(editor)["tracing"] and "Peak memory" in figures(editor)


def test_the_trace_leaves_the_kernels_generators_alone(open_editor, monkeypatch):
    seeds = []
    monkeypatch.setattr(random, "seed", seeds.append)
    editor = open_editor(training.Net(), (torch.zeros(4, 8),))
    editor.preset("tensor_parallel")
    assert editor.placements["fc2.weight"] == (None, "tp") and not seeds
    nbdist.explain(training.Net(), None, (torch.zeros(4, 8),))
    assert seeds, "a trace in this process would have been noticed"


@pytest.mark.slow
def test_the_planners_process_is_replaced_after_its_death_or_a_change_of_source(
    bare, open_editor, tmp_path, monkeypatch
):
    traffic = figures(bare)["Traffic per step"]["value"]
    nbdist.runtime.state(PlannerProcess)._running[0].kill()
    bare.place("fc1.weight", "ps0")
    assert figures(bare)["Traffic per step"]["was"] == traffic

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    source = "import torch\nclass M(torch.nn.Linear):\n def forward(self, x): return {}"
    for body, fails in ("super().forward(x)", False), ("super().forward(x[:, :1])", True):
        (tmp_path / "edited_model.py").write_text(source.format(body))
        editor = open_editor(__import__("edited_model").M(2, 2), (torch.zeros(1, 2),))
        assert any("does not run" in note for note in shown(editor)["notes"]) == fails


def test_the_peak_and_the_step_time_are_the_planners(open_editor):
    with torch.device("meta"):
        model = training.Net()
    example, optimizer = (torch.zeros(4096, 8),), torch.optim.AdamW
    editor = open_editor(model, example, optimizer=optimizer, workers=4)
    editor.preset("two_d")
    for hardware, memory in ("a100", "80 GiB"), ("t4", "15 GiB"):
        click(editor, "set_hardware", hardware)
        found = nbdist.explain(model, editor.plan, example, optimizer, hardware=hardware)
        peak, step = figures(editor)["Peak memory"], figures(editor)["Step time"]
        assert (peak["value"], peak["verdict"]) == (format_bytes(found.peak), f"fits in {memory}")
        assert (step["value"], step["hardware"]) == (str(found.time).split(" on ")[0], hardware)
    parts = {kind: size for kind, _, size in editor.state["fullest"]["parts"]}
    assert parts["activation"] == format_bytes(found.activations)
    assert found.activations > 0.9 * found.peak
    assert editor.state["devices"][0]["total"] == peak["value"]

    for limit, fits in (found.peak, True), (found.peak - 1, False):
        editor.set_memory(limit)
        assert figures(editor)["Peak memory"]["fits"] == fits != editor.state["devices"][0]["over"]
    click(editor, "set_memory", "lots")
    assert "2GiB" in editor.state["notice"]
    with pytest.raises(ValueError, match="no hardware preset"):
        editor.set_hardware("a1000")

    state = editor.state
    assert [(row["label"], row["traffic"]) for row in state["totals"]] == [
        ("activations", format_bytes(found.traffic.total(kind="activation"))),
        ("total", format_bytes(found.traffic.total())),
    ]
    rest = found.traffic.total() - found.traffic.total(kind="activation")
    assert state["rows"][""]["traffic"] == format_bytes(rest)


def test_a_modules_row_says_why_it_was_inferred(bare):
    bare.set_mesh({"dp": 2, "tp": 2})
    bare.place("fc1.weight", ("tp", None))
    bare.select("fc2")
    rows = shown(bare)["rows"]
    assert rows["fc2"]["follows"] == "fc1.weight" and "follows" not in rows["fc1"]
    assert rows["fc2"]["why"] == "1 of its tensors follows the pin on fc1.weight."
    assert rows["fc2"]["why"] in bare.state["selection"]["why"]
    assert rows["blocks.[0-2]"]["why"] == "replicated: no pin's split reaches it."


def test_presets_write_globs_and_keep_the_options(bare):
    bare.configure(ps_balance="hash")
    bare.preset("zero3")
    assert [key for key in bare.plan.place if "blocks" in key] == [
        "blocks.*.fc.weight",
        "blocks.*.fc.bias",
    ]
    assert bare.placements == dict(nbdist.presets.zero3(training.Net()).place)
    assert bare.plan.ps_balance == "hash"


def test_suggest_keeps_only_the_users_pins_and_says_so(bare):
    bare.suggest()
    free = bare.plan
    assert bare.state["notice"] == "Suggest had no pins of yours to keep."
    for propose in (
        lambda: bare.preset("two_d"),
        lambda: (bare.preset("servers"), bare.apply(), bare.place("fc1.bias", None)),
        lambda: bare.load(nbdist.presets.zero3(training.Net())),
        lambda: (bare.suggest("6KiB"), bare.set_memory(None)),
    ):
        propose()
        assert bare.plan != free
        bare.suggest()
        assert bare.plan == free

    bare.preset("zero3")
    bare.discard()
    bare.load(Plan(place={"fc1.weight": ("dp", None)}))  # as the preset had it
    bare.suggest()
    assert bare.state["notice"] == "Suggest kept the mesh and your pin on fc1.weight."

    bare.preset("zero3")
    bare.place("fc2.weight", "ps1")
    bare.suggest()
    assert bare.placements["fc2.weight"] == "ps1/cpu"
    assert bare.state["notice"] == "Suggest kept your pin on fc2.weight."
    with pytest.raises(PlanError, match=r"No plan fits .* kept your pin on fc2\.weight"):
        bare.suggest("1B")


def test_the_picture_has_every_row_and_the_figures(open_editor):
    model = torch.nn.ParameterDict({f"{'long' * 12}{i}": torch.zeros(i + 1) for i in range(30)})
    figure = open_editor(model).figure()
    texts = figure.axes[0].texts
    assert {*model.keys(), "total"} <= {text.get_text() for text in texts}
    assert any("peak memory" in text.get_text() for text in texts)
    for text in texts:
        assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())


def test_precision_and_recomputation_are_drafted_and_predicted(open_editor):
    example = (torch.zeros(64, 8),)
    editor = open_editor(training.Net(), example)
    click(editor, "_recompute_row", "blocks.[0-2]", True)
    editor.configure(param_dtype=torch.bfloat16)
    click(editor, "configure", {"reduce_dtype": "float16"})
    plan = Plan({"dp": 2}, param_dtype="bfloat16", reduce_dtype="float16", recompute="blocks.*")
    assert editor.plan == plan and shown(editor)["rows"]["blocks.1"]["recomputed"] == "all"
    assert figures(editor)["Traffic per step"]["change"] == "-50%"
    peak = nbdist.explain(training.Net(), plan, example).peak
    assert figures(editor)["Peak memory"]["value"] == format_bytes(peak)

    editor.recompute("blocs.*")
    assert "matches no submodule" in editor.error
    click(editor, "_remove", "recompute", "blocs.*")
    editor.recompute("blocks.1", False)
    assert editor.plan.recompute == ("blocks.0", "blocks.2")
    with pytest.raises(PlanError, match="must be one of"):
        editor.configure(param_dtype="int8")
