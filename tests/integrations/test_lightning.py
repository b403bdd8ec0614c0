"""Lightning in a cell matches its own DDP. The checks are in `lit`."""

from contextlib import closing

import pytest

import nbdist
from tests.support.cases import mostly_slow

PLANS = ["replicated", "zero3", "tensor parallel", "servers"]


@pytest.mark.parametrize(
    ("kind", "state_dict_type"),
    mostly_slow(
        [(kind, files) for kind in PLANS for files in ("full", "sharded")],
        lambda case: case[1] == "full" or case[0] == "zero3",
    ),
)
def test_it_matches_ddp_with_an_edit_and_a_resume(on_trainers, kind, state_dict_type):
    on_trainers("lit.edits_and_resumes", kind, state_dict_type)


@pytest.mark.parametrize(
    "check",
    [
        "stock_strategies",
        "distributed_first",
        "manual_optimization",
        "starts_from_pretrained_weights",
        "mixed_precision",
        "fits_again",
    ],
)
def test_lightning(on_trainers, check):
    on_trainers(f"lit.{check}")


@pytest.mark.slow
def test_the_editor_changes_the_mesh_during_fit(cluster, on_trainers):
    run = on_trainers("lit.trains_until_edited", background=True)
    with closing(nbdist.PlacementEditor(cluster=cluster)) as editor:
        editor.load(nbdist.Plan(mesh={"tp": 2}, place={"net.0.weight": ("tp", None)}))
        assert editor.placements["net.3.weight"] == (None, "tp")
        editor.apply()
    run.wait()


def test_the_stop_button_ends_fit_and_the_next_one_goes_on(cluster, on_trainers):
    run = on_trainers("lit.trains_for_ever", background=True)
    run.interrupt()
    assert run.wait().interrupted
    on_trainers("lit.goes_on")
    first, second = cluster.gather("result").values()
    assert first == second
