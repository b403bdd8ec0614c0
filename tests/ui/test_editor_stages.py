"""Stages in the editor, without a browser."""

import pytest

from nbdist import Plan, PlanError
from nbdist.traffic import format_bytes
from nbdist.ui.editor.draft import PlanDraft
from tests.ui import training
from tests.ui.test_editor import bare, click, editor, figures, open_editor, shown  # noqa: F401

# ruff: noqa: F811


def test_the_mesh_makes_room_for_stages_and_takes_it_back():
    def staged(plan, cuts, trainers):
        return PlanDraft.of(plan).staged(cuts, trainers).plan

    assert staged(Plan(), ["a"], 4) == Plan({"pp": 2, "dp": 2}, stages=["a"])
    two_d = Plan({"tp": 2, "rows": 4}, data="rows")
    deep = Plan({"pp": 2, "tp": 2, "rows": 2}, data="rows", stages=["a"])
    assert staged(two_d, ["a"], 8) == deep
    assert staged(deep.replace(microbatches=8), [], 8).mesh == {"tp": 2, "rows": 4}
    alone = Plan({"pp": 4}, stages=["a", "b", "c"])
    assert staged(alone, ["b"], 4) == Plan({"pp": 2, "dp": 2}, stages=["b"])
    assert staged(alone, [], 4) == Plan()


def test_a_cut_moves_on_a_live_job_as_predicted(cluster, editor):
    editor.set_stages(["fc2"])
    editor.apply()
    first, second = shown(editor)["bands"]
    assert (first["trainers"], second["trainers"]) == ("trainer0", "trainer1")
    assert second["slowest"] and first["share"] < second["share"] == 1

    click(editor, "cut", 1, "blocks.1")
    state = shown(editor)
    assert state["bands"][1]["path"] == ["", "blocks", "blocks.[0-2]", "blocks.1"]
    assert [state["rows"][id]["stages"] for id in ("fc2", "blocks", "blocks.1")] == [
        [0],
        [0, 1],
        [1],
    ]
    predicted = figures(editor)
    cluster.reset_traffic()
    editor.apply()
    assert predicted["The move itself"]["value"] == format_bytes(cluster.traffic().total())
    cluster.call(training.train, 3)
    assert predicted["Traffic per step"]["value"] == format_bytes(cluster.traffic().total(step=4))
    assert cluster.logs()["loss"][1] == pytest.approx(training.unedited_losses(5), abs=1e-9)
    assert "Stage 1 from blocks.1" in " ".join(t.get_text() for t in editor.figure().axes[0].texts)


def test_balancing_presets_and_refusals(bare):
    with pytest.raises(PlanError, match="no stages"):
        bare.cut(1, "fc2")
    bare.preset("pipeline")
    assert bare.plan.mesh == {"pp": 4} and bare.error is None
    bare.suggest()
    assert "no pins of yours" in bare.state["notice"]

    bare.set_mesh({"dp": 4})
    bare.configure(stages=None)
    bare.balance(2)
    assert bare.plan.mesh == {"pp": 2, "dp": 2} and bare.error is None
    bare.configure(microbatches=4)
    bare.suggest()
    assert "your stages" in bare.state["notice"] and bare.plan.microbatches == 4

    bare.set_stages(["blocks.1", "fc2", "blocks.2"])
    assert "fc2" in bare.error and "blocks.1" in bare.error
    bands = shown(bare)["bands"]
    assert sum(band["faulty"] for band in bands) == 1 and "time" not in bands[0]
    with pytest.raises(PlanError, match="1 to 3"):
        bare.cut(4, "fc2")
    with pytest.raises(PlanError, match="at most"):
        bare.balance(8)
    bare.preset("zero3")
    assert bare.error is None and not shown(bare)["bands"]
