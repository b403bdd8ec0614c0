"""transformers' Trainer, TRL and Accelerate match their own DDP. The checks are in `hf`."""

from contextlib import closing

import pytest

import nbdist
from tests.support.cases import mostly_slow

PLANS = ["replicated", "zero3", "tensor parallel", "servers"]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "adapted"),
    mostly_slow([(k, a) for k in PLANS for a in (False, True)], lambda case: not case[1]),
)
def test_it_matches_ddp_with_an_edit_and_a_resume(on_trainers, kind, adapted):
    on_trainers("hf.edits_and_resumes", kind, adapted)


def test_the_editor_moves_a_tensor_during_train(cluster, on_trainers):
    run = on_trainers("hf.trains_until_edited", background=True)
    with closing(nbdist.PlacementEditor(cluster=cluster)) as editor:
        editor.place("model.norm.weight", "ps0")
        editor.apply()
    run.wait()


def test_the_stop_button_ends_train_and_the_next_one_goes_on(on_trainers):
    run = on_trainers("hf.trains_for_ever", background=True)
    run.interrupt()
    assert run.wait().interrupted
    on_trainers("hf.goes_on")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", mostly_slow(PLANS, lambda kind: kind == "zero3"))
def test_mixed_precision_with_activation_checkpointing(on_trainers, pytestconfig, kind, precision):
    if precision == "fp16" and pytestconfig.getoption("--backend") != "nccl":
        pytest.skip("Accelerate runs float16 only on GPUs.")
    on_trainers("hf.mixed_precision", kind, precision)


@pytest.mark.parametrize("kind", mostly_slow(PLANS[1:], lambda kind: kind == "zero3"))
def test_predictions_with_generate(on_trainers, kind):
    on_trainers("hf.generates", kind)


@slow
@pytest.mark.parametrize("kind", ["zero3", "tensor parallel"])
def test_trl(on_trainers, kind):
    on_trainers("hf.supervised_fine_tuning", kind)


@pytest.mark.parametrize(
    "check",
    [
        "resumes_from_ddp",
        "loads_the_best_model",
        "starts_from_pretrained_weights",
        "goes_between_ddp_and_a_job",
        "saves_a_plain_module",
        pytest.param("compiles", marks=slow),
        "refuses",
    ],
)
def test_trainer(on_trainers, check):
    on_trainers(f"hf.{check}")


def test_a_distributed_model_trains_and_saves_under_trainer(on_trainers):
    on_trainers("hf.distributed_first", "zero3")


def test_gradients_are_reduced_once_a_step(cluster, on_trainers):
    cluster.reset_traffic()
    on_trainers("hf.trains")
    assert cluster.traffic().total(kind="gradient", src="trainer0") == cluster.pull("result")


@pytest.mark.parametrize("kind", mostly_slow(PLANS, lambda kind: kind == "zero3"))
def test_accelerate_prepares_and_saves_a_distributed_model(on_trainers, kind):
    on_trainers("hf.accelerates", kind)
